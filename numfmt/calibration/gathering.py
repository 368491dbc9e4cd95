"""The statistics of the inputs of a block's layers, and their errors, over all the batches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration.network import Network, Stream
from numfmt.calibration.recording import Recorded, Recorder, Runnable, by_example, summed_by_matrix
from numfmt.formats.hadamard import hadamard
from numfmt.ptq import products
from numfmt.ptq.correction import Regression
from numfmt.ptq.rotations import block_for
from numfmt.ptq.statistics import Statistics, dot
from numfmt.tracing.axes import Axes

# No token is padding, so none may be absent from the maxima, however little it counts.
LEAST_WEIGHT = np.float32(1e-20)
_SAMPLE_ROWS = 256
_USUAL_ERROR = 3  # times the median, in squared norm
_SAME_ROW = 0.25  # a routed row that is further from its reference, in squared norm, is another


class Request(NamedTuple):
    """What to gather of one weight's inputs.

    Attributes:
      weight: its name.
      axes: how it is a stack.
      matrices: for how many of its matrices.
      pooled: whether all of them count as one.
      routed: as in `Group`.
      rounded: whether its inputs count as it will round them, except for their maxima.
      errors: None; or `"inputs"` or `"outputs"`, to say on which side the errors are measured.
    """

    weight: str
    axes: Axes
    matrices: int
    pooled: bool = False
    routed: bool = False
    rounded: bool = False
    errors: str | None = None


class Extras(NamedTuple):
    """What to gather of every weight in one pass over the batches.

    Attributes:
      sample: whether to draw some rows.
      rotated_amax: whether to find the largest input in a Hadamard basis.
      size_power: a row far over the median size counts by only this power of its squared norm.
    """

    sample: bool = False
    rotated_amax: bool = False
    size_power: float = 1


class RowWeights(NamedTuple):
    """How much the rows of one group count.

    Attributes:
      by_batch: for each batch, a weight for each row.
      correlation: that of the gradients at two rows of one example.
    """

    by_batch: Sequence[Any]
    correlation: float = 0


class Reference(NamedTuple):
    """What errors are measured from: each batch's right output, or a block with right inputs."""

    streams: Sequence[Stream]
    block: Runnable | None = None


class Totals(NamedTuple):
    """What was seen of one matrix's inputs, and in how many rows."""

    statistics: Statistics
    rows: int
    rotated_amax: jax.Array | None


class _Sums(NamedTuple):
    hessian: jax.Array
    magnitude: jax.Array
    rows: jax.Array
    weight: jax.Array
    cross: jax.Array | None


class _Maxima(NamedTuple):
    amax: jax.Array
    rotated_amax: jax.Array | None


class Gathered:
    """The totals for one request, for each of its matrices."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._halves: dict[int, tuple[_Sums, _Maxima]] = {}
        self._samples: list[jax.Array] = []

    def add(self, batch: int, totals: tuple[_Sums, _Maxima], sample: jax.Array | None) -> None:
        half = batch % 2 if self._request.errors else 0
        if half in self._halves:
            totals = _added_in_place(self._halves[half], totals)
        self._halves[half] = jax.block_until_ready(totals)
        self._samples += [] if sample is None else [sample]

    @functools.cached_property
    def sample(self) -> jax.Array | None:
        """Rows of any of the matrices, drawn by their weights."""
        return jnp.concatenate(self._samples) if self._samples else None

    def totals(self, matrix: int) -> Totals:
        halves = [_of_matrix(half, matrix) for half in self._halves.values()]
        sums, maxima = functools.reduce(_added, halves)
        statistics = Statistics(sums.hessian, sums.magnitude, maxima.amax)
        return Totals(statistics, int(sums.rows), maxima.rotated_amax)

    def weight(self, matrix: int) -> float:
        """Gives the total weight of one matrix's rows."""
        return sum(float(sums.weight[matrix]) for sums, _ in self._halves.values())

    def errors(self, matrix: int, w: jax.Array) -> tuple[Regression, ...]:
        """Gives the even and the odd batches' errors at the outputs of `w`, if there are both."""
        if len(self._halves) < 2:
            return ()
        found = []
        for sums, _ in self._halves.values():
            assert sums.cross is not None
            cross = sums.cross[matrix]
            cross = dot(cross, w.T) if self._request.errors == "inputs" else cross
            found.append(Regression(sums.hessian[matrix], cross))
        return tuple(found)


def gathered(
    network: Network,
    block: Runnable,
    streams: Sequence[Stream],
    requests: Sequence[Request],
    starts: Sequence[int],
    weights: Sequence[RowWeights | None],
    extras: Extras,
    reference: Reference | None = None,
) -> list[Gathered]:
    """Runs the block on each batch, and gives the totals for each request.

    Args:
      network: it says how batches are spread over devices.
      block: as it now stands.
      streams: its input in each batch.
      requests: what to gather.
      starts: for each request, the first matrix of its stack that is wanted.
      weights: for each request, how its rows count, or None if they count alike.
      extras: what to gather beside the statistics.
      reference: for requests with errors. Without it, the errors are those of rounding the inputs.
    """
    count = len(streams)
    rows = -(-_SAMPLE_ROWS // count) if extras.sample else 0
    correlations = [np.float32(w.correlation) if w and w.correlation else None for w in weights]
    shared = block, reference and reference.block, np.array(starts, np.int32), correlations
    batches = (
        streams,
        [[each and each.by_batch[batch] for each in weights] for batch in range(count)],
        reference.streams if reference else [None] * count,
        [*np.arange(count, dtype=np.int32)],
    )

    def attempt(loop_runs: int) -> Iterator[Any]:
        gather = _gatherer(tuple(requests), extras, rows, loop_runs, network.examples_in)
        return network.each_batch(gather, shared, *batches)

    loop_runs = 1
    while True:
        results = [Gathered(request) for request in requests]
        for batch, (found, shortfall) in enumerate(attempt(loop_runs)):
            if shortfall > 1:  # only running a `while` loop tells how long it is
                loop_runs *= 2 ** int(np.ceil(np.log2(shortfall)))
                break
            for result, (totals, sample) in zip(results, found, strict=True):
                result.add(batch, totals, sample)
        else:
            return results


@functools.lru_cache(maxsize=64)
def _gatherer(
    requests: tuple[Request, ...],
    extras: Extras,
    sample_rows: int,
    loop_runs: int,
    examples_in: Callable[..., int | None],
) -> Callable[..., Any]:
    """Gives the function of one batch: its totals, and how much larger its buffers must be."""
    watched = {request.weight: request.axes for request in requests}
    rounded = {request.weight for request in requests if request.rounded}

    def observe(name: str, _: Any, given: jax.Array, x: jax.Array) -> tuple[jax.Array, Any]:
        given = given.astype(jnp.float32)
        return given, x.astype(jnp.float32) if name in rounded else None

    @jax.jit
    def gather(shared: tuple, stream: Stream, weights: list, right: Stream, batch: Any) -> Any:
        block, reference, starts, correlations = shared
        output, recorded = Recorder(block, stream, watched, observe, loop_runs).run()
        right_inputs = None
        if reference is not None:
            right_inputs = Recorder(reference, right, watched, observe, loop_runs).run()[1]
        found = []
        for request, start, own, correlation in zip(
            requests, starts, weights, correlations, strict=True
        ):
            uses = [_rows_of(request, tiles, start) for tiles in recorded[request.weight]]
            uses = _weighted(uses, own, extras.size_power)
            if request.errors == "outputs":
                uses = [use._replace(errors=(right - output).astype(jnp.float32)) for use in uses]
            elif request.errors and right_inputs is not None:
                each = zip(uses, right_inputs[request.weight], strict=True)
                uses = [use._replace(errors=tiles.values[0] - use.x) for use, tiles in each]
            elif request.errors:
                uses = [use._replace(errors=use.given - use.x) for use in uses]
            width = request.axes.sizes(block.tensors[request.weight].shape)[2]
            sample = _sample(uses, width, sample_rows, batch) if sample_rows else None
            shared_by = None if correlation is None else (examples_in(stream), correlation)
            found.append((_totals(request, uses, width, extras, shared_by), sample))
        every = [tiles for each in recorded.values() for tiles in each]
        shortfalls = [jnp.float32(tiles.runs) / jnp.float32(tiles.capacity) for tiles in every]
        return found, jnp.max(jnp.array([0, *shortfalls], jnp.float32))

    return gather


class _Rows(NamedTuple):
    """One use of a weight. All have the axes `[tiles, rows]` first, except `slots`."""

    given: jax.Array
    x: jax.Array
    slots: jax.Array
    weights: jax.Array
    counts: jax.Array  # whether the row has any weight to speak of
    errors: jax.Array | None = None
    # `[tiles, examples, ...]`: the sums over each example's rows, where their errors add up.
    x_sums: jax.Array | None = None
    error_sums: jax.Array | None = None


def _rows_of(request: Request, tiles: Recorded, start: jax.Array) -> _Rows:
    """Gives the rows, with weight zero for padding and for matrices that are not wanted."""
    given, rounded = tiles.values
    slots = tiles.slots - start
    if request.pooled:
        slots = jnp.minimum(tiles.slots[:, :1], 0)
    is_wanted = ((slots >= 0) & (slots < request.matrices)).any(1)
    is_used = is_wanted[:, None] & (given != 0).any(-1)
    x = given if rounded is None else rounded
    return _Rows(given, x, slots, is_used.astype(jnp.float32), is_used)


def _weighted(uses: list[_Rows], weights: jax.Array | None, size_power: float) -> list[_Rows]:
    """`weights` has one entry for each row of each use, in turn."""
    weighted, start = [], 0
    for use in uses:
        if weights is not None:
            own = weights[start : start + use.weights.size].reshape(use.weights.shape)
            start += own.size
            use = use._replace(weights=use.weights * own, counts=use.counts & (own > LEAST_WEIGHT))
        if size_power != 1:
            sizes = jnp.square(use.x).sum(-1)
            excess = jnp.nan_to_num(sizes / _median(sizes, use), nan=1, posinf=1)
            use = use._replace(weights=use.weights * jnp.maximum(excess, 1) ** (size_power - 1))
        weighted.append(use)
    return weighted


def _median(sizes: jax.Array, use: _Rows) -> jax.Array:
    return jnp.nanmedian(jnp.where(use.weights > 0, sizes, jnp.nan))


def _usual_errors(request: Request, use: _Rows) -> jax.Array:
    """Gives the errors, weighted, with outliers shortened.

    An attention sink's error is vast, easy to predict and harmless, and fitting it would spoil the
    weights for every other token.
    """
    assert use.errors is not None
    sizes = jnp.square(use.errors).sum(-1)
    kept = jnp.fmin(_USUAL_ERROR * _median(sizes, use) / sizes, 1)
    if request.routed:
        kept = jnp.where(sizes <= _SAME_ROW * jnp.square(use.x).sum(-1), kept, 0)
    return use.errors * (kept * use.weights)[..., None]


def _with_sums(use: _Rows, examples: int | None, correlation: jax.Array) -> _Rows:
    """Each pair of rows in one example adds to the Hessian, by the correlation of their gradients.

    Without that, rounding would leave errors that all the rows share, such as a shifted mean.
    """
    roots = jnp.sqrt(use.weights)[..., None]
    rows = by_example(jnp.where(roots > 0, use.x * roots, 0), examples)
    if rows is None:
        return use
    use = use._replace(x_sums=rows.sum(2) * jnp.sqrt(correlation))
    if use.errors is None:
        return use
    errors = jnp.where(roots > 0, use.errors / roots, 0)  # they already bear their whole weights
    return use._replace(
        error_sums=errors.reshape(*rows.shape[:3], -1).sum(2) * jnp.sqrt(correlation)
    )


def _totals(
    request: Request,
    uses: list[_Rows],
    width: int,
    extras: Extras,
    correlated: tuple[int | None, jax.Array] | None,
) -> tuple[_Sums, _Maxima]:
    """`correlated` has the count of examples, and the correlation of the gradients within one."""

    def of_rows(rows: _Rows) -> tuple[_Sums, _Maxima]:
        weights = rows.weights[:, None]
        x, given = (jnp.where(weights > 0, each, 0) for each in (rows.x, rows.given))
        rotated = None
        if extras.rotated_amax:
            rotated = jnp.abs(hadamard(given, block_for(width))).max(0, initial=0).max()
        count = rows.counts.sum(dtype=jnp.float32)
        cross = None if rows.errors is None else products.cross(rows.x, rows.errors)
        hessian = products.gram(x * jnp.sqrt(weights))
        if rows.x_sums is not None:
            hessian += dot(rows.x_sums.T, rows.x_sums)
            if cross is not None and rows.error_sums is not None:
                cross += dot(rows.x_sums.T, rows.error_sums)
        return (
            _Sums(hessian, jnp.abs(x * weights).sum(0), count, weights.sum(), cross),
            _Maxima(jnp.abs(given).max(0, initial=0), rotated),
        )

    if not uses:  # no product takes its rows whole
        nothing, no_weights = jnp.zeros((1, 1, width), jnp.float32), jnp.zeros((1, 1), jnp.float32)
        slots, errors = jnp.full((1, 1), -1), nothing if request.errors else None
        uses = [_Rows(nothing, nothing, slots, no_weights, no_weights > 0, errors)]
    totals = None
    for use in uses:
        slots = use.slots
        use = use._replace(errors=_usual_errors(request, use) if request.errors else None)
        use = use if correlated is None else _with_sums(use, *correlated)
        if request.pooled or not request.axes.stack:
            own = of_rows(jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), use))
            own = jax.tree.map(lambda a: a[None], own)
            totals = own if totals is None else _added(totals, own)
            continue
        if totals is None:
            one = jax.eval_shape(of_rows, jax.tree.map(lambda a: a[0], use))
            totals = jax.tree.map(lambda a: jnp.zeros((request.matrices, *a.shape), a.dtype), one)
        totals = summed_by_matrix(of_rows, totals, use, slots)
    assert totals is not None
    return totals


def _sample(uses: list[_Rows], width: int, count: int, batch: jax.Array) -> jax.Array:
    if not uses:
        return jnp.zeros((count, width), jnp.float32)
    rows = jnp.concatenate([use.x.reshape(-1, width) for use in uses])
    chances = jnp.concatenate([use.weights.reshape(-1) for use in uses]) + 1e-30
    return rows[jax.random.choice(jax.random.key(batch), len(rows), (count,), p=chances)]


def _added(a: tuple[_Sums, _Maxima], b: tuple[_Sums, _Maxima]) -> tuple[_Sums, _Maxima]:
    return jax.tree.map(jnp.add, a[0], b[0]), jax.tree.map(jnp.maximum, a[1], b[1])


_added_in_place = jax.jit(_added, donate_argnums=0)


def _of_matrix(totals: tuple[_Sums, _Maxima], matrix: int) -> tuple[_Sums, _Maxima]:
    sums, maxima = totals
    return jax.tree.map(lambda a: a[matrix], (sums._replace(cross=None), maxima))
