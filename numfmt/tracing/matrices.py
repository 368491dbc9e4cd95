"""Any product as `[batch, rows, inputs]` by `[batch, inputs, outputs]`.

Inputs and outputs are in the order of the weight's own axes, however the program arranged those.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.tracing.substitutes import Held, Substitute, sizes, whole
from numfmt.tracing.views import Factors, View
from numfmt.tracing.walk import Product, dot_numbers

Finish = Callable[[jax.Array], jax.Array]


class Matmul(NamedTuple):
    """`batch`, `inputs` and `outputs` are places in `factors`, which are those of `weight`."""

    x: jax.Array
    weight: Substitute
    factors: Factors
    batch: list[int]
    inputs: list[int]
    outputs: list[int]
    finish: Finish  # from `[batch, rows, outputs]` to the product's result

    def size(self, places: Sequence[int]) -> int:
        return math.prod(self.factors[place].size for place in places)

    def origins(self, places: Sequence[int]) -> set[int]:
        return {self.factors[place].origin for place in places}

    def matrices(self, w: jax.Array) -> jax.Array:
        """An array with an axis for each factor, or length 1 there; and then any of its own."""
        groups = self.batch, self.inputs, self.outputs
        shape = [math.prod(w.shape[place] for place in group) for group in groups]
        own = range(len(self.factors), w.ndim)
        return w.transpose(*itertools.chain(*groups), *own).reshape(*shape, *w.shape[own.start :])

    def dense(self) -> jax.Array:
        return self.matrices(self.weight.dense(self.factors).reshape(sizes(self.factors)))


def as_matmul(product: Product, operands: list[Any]) -> Matmul:
    eqn, side = product.eqn, product.side
    x, w = operands[1 - side], operands[side]
    if not isinstance(w, Held):
        w = _dense(w)
    if product.kind == "conv":
        return _convolution(eqn, x, w)
    if product.kind == "ragged_dot":
        return _ragged(eqn, x, w, operands[2])
    (inner, batch) = dot_numbers(eqn)
    if side == 1:
        return _dot(x, w, inner, batch, lambda y: y)
    first, free = len(batch[0]), jnp.ndim(x) - len(inner[1])
    return _dot(x, w, inner[::-1], batch[::-1], lambda y: swapped(y, first, free))


def as_matrices(
    x: jax.Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> jax.Array:
    """Put the batch axes of `x` first, and flatten `rows` and `columns` to one axis each."""
    batch_shape = [x.shape[axis] for axis in batch]
    matrix_shape = [math.prod(x.shape[axis] for axis in group) for group in (rows, columns)]
    return x.transpose([*batch, *rows, *columns]).reshape(batch_shape + matrix_shape)


def swapped(y: jax.Array, first: int, middle: int) -> jax.Array:
    """The result of a dot whose operands changed sides."""
    return y.transpose([*range(first), *range(middle, y.ndim), *range(first, middle)])


def without_explicit_sharding(run: Callable[..., Any], product: Product, *args: Any) -> Any:
    """Explicit mesh axes forbid most reshapes, so XLA partitions `run`. It gives y and a state."""
    if not (explicit := jax.sharding.get_abstract_mesh().explicit_axes):
        return run(*args)
    specs = product.eqn.outvars[0].aval.sharding.spec, jax.P()
    return jax.sharding.auto_axes(run, axes=explicit, out_sharding=specs)(*args)


def _dense(w: jax.Array) -> Held:
    return Held(whole(w), View.of(-1, "", jnp.shape(w)))


def _dot(x: jax.Array, w: Held, inner: Any, batch: Any, finish: Finish) -> Matmul:
    x, factors, axes = jnp.asarray(x), w.view.factors, w.view.axes
    if factors is None:
        raise ValueError("an operand is empty")
    rows = [axis for axis in range(x.ndim) if axis not in (*inner[0], *batch[0])]
    columns = [axis for axis in range(len(axes)) if axis not in (*inner[1], *batch[1])]
    b, k, n = ([i for axis in group for i in axes[axis]] for group in (batch[1], inner[1], columns))
    count, length = math.prod(x.shape[axis] for axis in rows), sizes(factors).__getitem__
    shape = [x.shape[axis] for axis in (*batch[0], *rows)]
    shape += [math.prod(map(length, axes[axis])) for axis in columns]

    def regrouped(a: jax.Array, last: list[int], to_sorted: bool) -> jax.Array:
        """Between the order in which the program has the factors, and the weight's own."""
        given, own = [*b, -1, *last], [*sorted(b), -1, *sorted(last)]
        old, new = (given, own) if to_sorted else (own, given)
        if old == new:
            return a
        a = a.reshape([count if i < 0 else length(i) for i in old])
        return a.transpose([old.index(i) for i in new])

    x = regrouped(x.transpose([*batch[0], *rows, *inner[0]]), k, True)
    x = x.reshape(math.prod(map(length, b)), count, math.prod(map(length, k)))
    groups = sorted(b), sorted(k), sorted(n)
    return Matmul(
        x, w.substitute, factors, *groups, lambda y: finish(regrouped(y, n, False).reshape(shape))
    )


def _convolution(eqn: Any, x: jax.Array, w: Held) -> Matmul:
    """Each output position's window of inputs is one row."""
    params, kernel = eqn.params, eqn.invars[1].aval.shape
    (x_spec, w_spec, y_spec), groups = params["dimension_numbers"], params["feature_group_count"]
    outputs, channels, *window = (kernel[axis] for axis in w_spec)
    rows, _, *positions = (eqn.outvars[0].aval.shape[axis] for axis in y_spec)
    padding = [(*p, d - 1) for p, d in zip(params["padding"], params["lhs_dilation"], strict=True)]
    x = jnp.transpose(x, (x_spec[0], *x_spec[2:], x_spec[1]))
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])

    def shifted(offsets: tuple[int, ...]) -> jax.Array:
        each = zip(
            offsets, params["rhs_dilation"], params["window_strides"], positions, strict=True
        )
        return x[:, *(slice(i * d, i * d + (n - 1) * step + 1, step) for i, d, step, n in each)]

    patches = jnp.stack([*map(shifted, itertools.product(*map(range, window)))], -2)
    patches = patches.reshape(rows * math.prod(positions), math.prod(window), groups, channels)
    shape = groups, outputs // groups, channels, math.prod(window)
    view = w.view.transposed(w_spec).reshaped(shape)

    def finish(y: jax.Array) -> jax.Array:
        y = jnp.moveaxis(y.swapaxes(0, 1).reshape(rows, *positions, outputs), -1, 1)
        return y.transpose([y_spec.index(axis) for axis in range(y.ndim)])

    return _dot(patches, Held(w.substitute, view), ((1, 3), (3, 2)), ((2,), (0,)), finish)


class GroupedRows(NamedTuple):
    """`rows` is `[tiles, height, width]`. `restored` takes the padding out of a result like it."""

    rows: jax.Array
    owners: jax.Array
    used: jax.Array
    restored: Finish


def in_tiles(x: jax.Array, group_sizes: jax.Array, height: int = 0) -> GroupedRows:
    """Sorted rows, in tiles that each belong to one group. By default at most half are padding."""
    rows, groups = len(x), len(group_sizes)
    height = height or max(-(-rows // groups), 1)
    count = min(rows, (rows + groups * (height - 1)) // height)
    lengths = jnp.asarray(group_sizes, jnp.int32)
    ends, tiles = jnp.cumsum(lengths), jnp.cumsum(-(-lengths // height))
    first_row, first_tile = ends - lengths, jnp.concatenate([tiles[:1] * 0, tiles[:-1]])

    def group_of(positions: jax.Array, limits: jax.Array) -> jax.Array:
        return jnp.minimum((positions[:, None] >= limits[None]).sum(1), groups - 1)

    owner = group_of(tile := jnp.arange(count, dtype=jnp.int32), tiles)
    source = (first_row[owner] + (tile - first_tile[owner]) * height)[:, None]
    source += jnp.arange(height, dtype=jnp.int32)[None]
    tiled = jnp.where((source < ends[owner][:, None])[..., None], jnp.asarray(x)[source], 0)

    def finish(y: jax.Array) -> jax.Array:
        group = group_of(row := jnp.arange(rows, dtype=jnp.int32), ends)
        y = y.reshape(count * height, -1)[first_tile[group] * height + row - first_row[group]]
        return jnp.where((row < ends[-1])[:, None], y, 0)

    return GroupedRows(tiled, owner, tile < tiles[-1], finish)


def each_group(product: Product, w: Held) -> Matmul:
    """The axes of a ragged dot's whole weight, as those of a batched product with no rows."""
    (axis,) = product.eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
    inner, shape = dot_numbers(product.eqn)[0][1], product.eqn.invars[1].aval.shape
    x = jnp.zeros((shape[axis], 0, shape[inner[0]]))
    return _dot(x, w, ((2,), inner), ((0,), (axis,)), lambda y: y)


def _ragged(eqn: Any, x: jax.Array, w: Held, group_sizes: jax.Array) -> Matmul:
    (axis,) = eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
    tiled, owner, _, finish = in_tiles(x, group_sizes)
    groups, count = len(group_sizes), len(tiled)
    view, substitute = w.view.but(takes=()).indexed(axis, None, (count,)), w.substitute
    if groups == 1:
        view, batch = w.view, ((), ())
    else:
        batch = (0,), (axis,)  # type: ignore[assignment]
        if view.factors is None:
            raise ValueError("its groups are not one axis of the weight")
        substitute = substitute.taken(*view.takes[0][:2], owner[0] if count == 1 else owner)
    return _dot(tiled, Held(substitute, view), ((2,), dot_numbers(eqn)[0][1]), batch, finish)
