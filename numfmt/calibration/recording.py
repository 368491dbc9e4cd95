"""Running a block with its products rewritten, to round their inputs and to record their rows.

A product may run many times in one call: in a scan, for each tile of an expert's rows, or on each
device. Each run fills the next tiles of a buffer, so the rest of the engine sees plain arrays.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.calibration.network import Block, Stream, Tensors
from numfmt.calibration.results import BlockResult
from numfmt.formats.hadamard import hadamard
from numfmt.native.launch import in_mesh_order, varying, varying_like
from numfmt.ops.activations import rounded_inputs
from numfmt.ptq import products
from numfmt.ptq.rotations import block_for
from numfmt.quant import QArray, Scheme
from numfmt.quant.qarray import static
from numfmt.tracing.axes import Axes
from numfmt.tracing.matrices import Matmul, as_matmul
from numfmt.tracing.program import traced
from numfmt.tracing.rewriting import Rewriter, all_dense, bound
from numfmt.tracing.substitutes import Along, Held, Together, whole
from numfmt.tracing.walk import Product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InputRounding:
    """How one layer rounds its inputs.

    Attributes:
      scale: its static scale, or None.
      rotates: whether it rotates them first. It is an array, so that blocks compile only once.
      channel_scale: `[matrices, inputs]`, by which it multiplies them before that, or None.
    """

    scheme: Scheme = static()
    axes: Axes = static()
    scale: jax.Array | None = None
    rotates: jax.Array | None = None
    channel_scale: jax.Array | None = None

    def rounded(self, x: jax.Array, slots: jax.Array) -> jax.Array:
        """Gives `[tiles, rows, inputs]` as the layer will see them, in their original basis."""

        def turned(x: jax.Array) -> jax.Array:
            if self.rotates is None:
                return x
            return jnp.where(self.rotates, hadamard(x, block_for(x.shape[-1])), x)

        def in_its_basis(x: jax.Array) -> jax.Array:
            return turned(rounded_inputs(turned(x), self.scheme, self.scale))

        if self.channel_scale is None:
            return in_its_basis(x)
        factors = self.channel_scale[slots[:, 0]][:, None].astype(x.dtype)
        return in_its_basis(x * factors) / factors


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class QuickWeights:
    """The weights that `ptq.products` multiplies by, as pairs of a name and its axes."""

    axes: tuple[tuple[str, Axes], ...] = ()


class Runnable(NamedTuple):
    """A block with dense tensors, and the roundings of its layers' inputs, as one pytree."""

    apply: jax.tree_util.Partial
    tensors: Tensors
    roundings: Mapping[str, InputRounding]
    quick: QuickWeights = QuickWeights()

    @classmethod
    def of(
        cls,
        block: Block,
        tensors: Tensors | None = None,
        roundings: Mapping[str, InputRounding] | None = None,
    ) -> "Runnable":
        """Gives a block with these dense tensors; by default, with its own."""
        quick = tuple(
            (name, axes)
            for group in (block.groups if block.quick else ())
            for name, axes in zip(group.weights, group.axes, strict=True)
            if not axes.stack and min(block.tensors[name].shape) >= products.LEAST_LENGTH
        )
        tensors = block.dense(block.tensors) if tensors is None else tensors
        return cls(block.apply, tensors, roundings or {}, QuickWeights(quick))


class WithInputs(NamedTuple):
    """A stream with the inputs of some of the block's quick weights, which need not be computed."""

    stream: Stream
    inputs: dict[str, jax.Array]

    @classmethod
    def of(cls, stream: Stream) -> "WithInputs":
        return stream if isinstance(stream, cls) else cls(stream, {})


class Recorded(NamedTuple):
    """What was recorded of one product.

    Attributes:
      values: a pytree of arrays whose first axis is the tiles.
      slots: `[tiles, n]`: the matrices of the stack that each tile met, or -1 if it is unused.
      runs: how often the product ran. If that is over `capacity`, the later runs were lost.
      capacity: for how many runs there was room.
    """

    values: Any
    slots: jax.Array
    runs: jax.Array
    capacity: jax.Array


# From a weight's name, its product, and its inputs as given and as rounded, to what is recorded.
Observer = Callable[[str, Matmul, jax.Array, jax.Array], Any]


def roundings_of(
    block: Block, result: BlockResult, activations: Scheme | None
) -> dict[str, InputRounding]:
    """Gives the rounding of the inputs of each layer that is quantized in `result`."""
    if activations is None:
        return {}
    every = {n: a for group in block.groups for n, a in zip(group.weights, group.axes, strict=True)}
    weights = {n: q for n in every if isinstance(q := result.tensors[n], QArray)}
    any_rotates = any(q.rotation > 1 for q in weights.values())
    roundings = {}
    for name, q in weights.items():
        scale, channels = result.input_scales.get(name), q.channel_scale
        roundings[name] = InputRounding(
            activations,
            every[name],
            None if scale is None else jnp.float32(scale),
            jnp.asarray(q.rotation > 1) if any_rotates else None,
            None if channels is None else channels.reshape(-1, channels.shape[-1]),
        )
    return roundings


@jax.jit
def run(block: Runnable, stream: Stream) -> Stream:
    """Gives the block's output."""
    if not block.roundings and not block.quick.axes:
        return block.apply(block.tensors, stream)
    return Recorder(block, stream, {}, lambda *_: None).run()[0]


class Recorder:
    """Runs a block on one batch, and records what `observe` takes from the `watched` weights.

    `loop_runs` is how often a product in a `while` loop is taken to run.
    """

    def __init__(
        self,
        block: Runnable,
        stream: Stream,
        watched: Mapping[str, Axes],
        observe: Observer,
        loop_runs: int = 1,
    ) -> None:
        self._roundings, self._observe = block.roundings, observe
        self._quick = dict(block.quick.axes)
        rounded = {name: each.axes for name, each in block.roundings.items()}
        self._axes = self._quick | rounded | dict(watched)
        stream, self._inputs = WithInputs.of(stream)
        self._program = program = traced(block.apply, (block.tensors, stream))
        self._names = {
            product: program.paths[product.weight.leaf]
            for product in program.products
            if product.flops and product.weight and program.paths[product.weight.leaf] in self._axes
        }
        # Each product has a buffer of its own, which scans carry whole.
        self._keys = {product: str(number) for number, product in enumerate(self._names)}
        self._shapes: dict[Product, Any] = {}
        self._watched = watched
        if watched:
            jax.eval_shape(lambda: self._rewritten({}, None)[0])
        self._capacities = {product: product.repeats * loop_runs for product in self._shapes}

    def probes(self) -> dict[str, list[jax.Array]]:
        """Gives zeros that `run` adds to the watched outputs, to get the gradients there."""
        return self._by_weight(lambda product: self._zeros(product, self._shapes[product][2]))

    def run(
        self, probes: dict[str, list[jax.Array]] | None = None
    ) -> tuple[Stream, dict[str, list[Recorded]]]:
        """Gives the block's output, and for each watched weight the tiles of each of its uses."""
        state = {}
        for product, (values, slots, _) in self._shapes.items():
            empty = jax.tree.map(functools.partial(self._zeros, product), (values, slots))
            capacity = jnp.int32(self._capacities[product])
            state[self._keys[product]] = Recorded(empty[0], empty[1] - 1, jnp.int32(0), capacity)
        by_product = None
        if probes is not None:
            remaining = {name: iter(each) for name, each in probes.items()}
            by_product = {p: next(remaining[self._names[p]]) for p in self._shapes}
        output, state = self._rewritten(state, by_product)
        return output, self._by_weight(lambda product: state[self._keys[product]])

    def _by_weight(self, entry: Callable[[Product], Any]) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {name: [] for name in self._watched}
        for product in self._shapes:
            found[self._names[product]].append(entry(product))
        return found

    def _zeros(self, product: Product, one_run: jax.ShapeDtypeStruct) -> jax.Array:
        tiles, *rest = one_run.shape
        return jnp.zeros((self._capacities[product] * tiles, *rest), one_run.dtype)

    def _rewritten(
        self, state: dict[str, Recorded], probes: Any
    ) -> tuple[Stream, dict[str, Recorded]]:
        program = self._program
        substitutes = {
            index: _numbered(program.leaves[index], self._axes[name])
            for index, name in enumerate(program.paths)
            if name in self._axes
        }
        handler = functools.partial(self._product, probes)
        return Rewriter(self._names, handler, self._keys).run(program, substitutes, state)

    def _product(
        self, probes: Any, product: Product, operands: list[Any], tiles: Recorded | None
    ) -> tuple[jax.Array, Recorded | None]:
        name = self._names[product]
        form = as_matmul(product, operands) if isinstance(operands[product.side], Held) else None
        shape = self._program.avals[product.weight.leaf].shape  # type: ignore[union-attr]
        if form is None or not _takes_whole_rows(form, self._axes[name], shape):
            return bound(product.eqn, all_dense(operands, product.eqn.invars))[0], tiles
        form = form._replace(x=self._inputs.get(name, form.x))
        slots, x = _slots(form), form.x
        if name in self._roundings:
            x = self._roundings[name].rounded(x, slots)
        w = form.dense().astype(x.dtype)
        if name in self._quick:
            y = products.linear(x[0], w[0].T)[None]
        else:
            y = jnp.matmul(x, w, precision=lax.Precision.HIGHEST)
        if name not in self._watched:
            return form.finish(y), tiles

        devices = _Devices(y, slots)
        values, slots = devices.gathered((self._observe(name, form, form.x, x), slots))
        if tiles is None:  # only the shapes are wanted
            outputs = jax.ShapeDtypeStruct((len(slots), *y.shape[1:]), jnp.float32)
            self._shapes[product] = *jax.eval_shape(lambda: (values, slots)), outputs
            return form.finish(y), None
        first = tiles.runs * len(slots)
        if probes is not None:
            probe = lax.dynamic_slice_in_dim(probes[product], first, len(slots))
            y += devices.own(probe).astype(y.dtype)

        def written(buffer: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(buffer, lax.stop_gradient(part), first, 0)

        values, slots = jax.tree.map(written, tiles[:2], (values, slots))
        return form.finish(y), tiles._replace(values=values, slots=slots, runs=tiles.runs + 1)


class _Devices:
    """The devices of a `shard_map` that each run a product on their own tiles."""

    def __init__(self, y: jax.Array, slots: jax.Array) -> None:
        self._like = y, slots
        self._axes = in_mesh_order(varying(y) | varying(slots))
        self._count = math.prod(lax.axis_size(axis) for axis in self._axes)

    def gathered(self, tree: Any) -> Any:
        """Gives every device's tiles, one device after another."""

        def one(tiles: jax.Array) -> jax.Array:
            every = varying_like(self._like, jnp.zeros((self._count, *tiles.shape), tiles.dtype))
            every = every.at[lax.axis_index(self._axes)].set(varying_like(self._like, tiles))
            return lax.collapse(lax.psum(every, self._axes), 0, 2)

        return jax.tree.map(one, tree) if self._axes else tree

    def own(self, tiles: jax.Array) -> jax.Array:
        """Undoes `gathered`."""
        if not self._axes:
            return tiles
        by_device = varying_like(self._like, tiles.reshape(self._count, -1, *tiles.shape[1:]))
        return by_device[lax.axis_index(self._axes)]


def _numbered(w: jax.Array, axes: Axes) -> Together:
    """Gives a substitute in which each matrix's number goes wherever the matrix does."""
    numbers = jnp.arange(axes.sizes(w.shape)[0], dtype=jnp.int32)
    return Together((whole(w), Along(numbers[:, None], frozenset(axes.stack))))


def _takes_whole_rows(form: Matmul, axes: Axes, shape: tuple[int, ...]) -> bool:
    return form.origins(form.inputs) <= {*axes.inputs} and form.x.shape[-1] == axes.sizes(shape)[2]


def _slots(form: Matmul) -> jax.Array:
    """Gives `[tiles, n]`: the numbers of the matrices that see each tile."""
    weight: Any = form.weight
    numbers = weight.parts[1].dense(form.factors)
    shape = [form.factors[i].size if i in form.batch else n for i, n in enumerate(numbers.shape)]
    return form.matrices(jnp.broadcast_to(numbers, shape))[:, 0]


def by_example(tiles: jax.Array, examples: int | None) -> jax.Array | None:
    """Gives `[tiles, examples, rows of each, ...]`, or None if the rows do not divide so."""
    count, rows, *rest = tiles.shape
    if not examples or rows <= examples or rows % examples:
        return None
    return tiles.reshape(count, examples, rows // examples, *rest)


def summed_by_matrix(
    of_tile: Callable[[Any], tuple[Any, Any]],
    totals: tuple[Any, Any],
    tiles: Any,
    slots: jax.Array,
) -> tuple[Any, Any]:
    """Adds each tile's figures to those of the matrices that it met.

    Args:
      of_tile: gives a pytree of sums and one of maxima, from one tile of `tiles`.
      totals: those two, with a first axis for the matrices.
      tiles: a pytree of arrays whose first axis is the tiles.
      slots: `[tiles, n]`. A tile whose slots are all out of range is skipped.
    """
    count = len(jax.tree.leaves(totals)[0])
    slots = jnp.where(slots < 0, count, slots)

    def added(totals: tuple[Any, Any], tile: Any, places: jax.Array) -> tuple[Any, Any]:
        sums, maxima = of_tile(tile)
        return (
            jax.tree.map(lambda a, b: a.at[places].add(b[None], mode="drop"), totals[0], sums),
            jax.tree.map(lambda a, b: a.at[places].max(b[None], mode="drop"), totals[1], maxima),
        )

    def step(totals: tuple[Any, Any], each: tuple) -> tuple[tuple[Any, Any], None]:
        is_wanted = (each[1] < count).any()
        return lax.cond(is_wanted, added, lambda totals, *_: totals, totals, *each), None

    return lax.scan(step, totals, (tiles, slots))[0]
