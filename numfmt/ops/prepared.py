"""`prepare`: rearrange a weight once for the device at hand."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.hadamard import hadamard
from numfmt.lossless import Compressed
from numfmt.lossless import decoding as lossless_decoding
from numfmt.native.partitioning import whole_units
from numfmt.ops import backends, shards
from numfmt.ops.choice import Choice, Implementation, Problem
from numfmt.ops.layouts import terms, unpacked
from numfmt.ops.layouts.unpacked import LOSSLESS, interchanged
from numfmt.quant import QArray, Scheme, leaves, platforms, qarray
from numfmt.quant.decoding import unnested
from numfmt.quant.operators import Operand
from numfmt.quant.qarray import leaf_bytes, static
from numfmt.quant.scheme import difference, without_rule
from numfmt.quant.serialization import serializable
from numfmt.quant.sharding import partitioned, spec_of, ways
from numfmt.quant.storage import check_one_axis, from_stored, moves_inputs

Weight = QArray | Compressed


class LeafType(NamedTuple):
    """The type and the shape that a leaf of one matrix had when it was laid out."""

    dtype: np.dtype
    shape: tuple[int, ...]


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prepared(Operand):
    """A weight that `prepare` has laid out for `matmul`, as a pytree.

    Its layout suits one kind of device, and may change between releases, so save the `QArray`.
    """

    _layout: Any
    _permutation: jax.Array | None
    scheme: Scheme = static()
    _matrix_shape: tuple[int, ...] = static()
    # One for each leaf of the layout. Any axes that a leaf has before these are a stack's.
    _leaf_types: tuple[LeafType, ...] = static()
    _lossless: bool = static(default=False)
    rotation: int = static(default=1)
    channel_scale: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight: any axes of a stack, then inputs and outputs."""
        return (*self._stack_shape, *self._matrix_shape)

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        leaf = jax.tree.leaves(self._layout)[0]
        return leaf.shape[: leaf.ndim - len(self._leaf_types[0].shape)]

    @property
    def nbytes(self) -> int:
        """The bytes in all leaves, padding included."""
        return leaf_bytes(self)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a prepared weight is only for matmul; decode the QArray that it came from")

    def __repr__(self) -> str:
        return f"Prepared({self.scheme.name}, matrix={self._matrix_shape})"


def prepare(
    w: Weight | Prepared | Sequence[QArray | Prepared], implementation: Implementation | None = None
) -> Prepared:
    """Lay out `w`, of shape `[..., K, N]` with blocks along K, for repeated use in `matmul`.

    The layout suits `implementation`, by default the best one on the device that holds `w`, for
    any number of rows. Any implementation accepts any layout, but is slower on another's.

    Args:
      w: a quantized or lossless weight. A sequence of matrices that share a scheme and an input,
        such as gate and up projections, is laid side by side: one product then gives all their
        outputs, concatenated.
      implementation: as in `matmul`.

    Returns:
      The weight, for `matmul` alone.

    Raises:
      ValueError: if its blocks do not run along K, or matrices cannot lie side by side.
      TypeError: if `w` is dense.

    Examples:
      >>> import numfmt as nf
      >>> gate = up = nf.quantize(jnp.ones((8, 32)), "mxfp4")  # [out, in]
      >>> prepare([gate.T, up.T]).shape
      (32, 16)
    """
    if isinstance(w, Prepared):
        return w
    if isinstance(w, list | tuple):
        for each in w:
            check_weight(each)
        obstacle = why_not_side_by_side(w)
        if obstacle:
            raise ValueError(f"cannot lay these weights side by side: {obstacle}")
        shape = w[0].shape[0], sum(each.shape[1] for each in w)
        return _side_by_side(w, _choice(implementation, w[0], shape))
    check_weight(w)
    assert isinstance(w, Weight)
    scheme = without_rule(w.scheme) if isinstance(w, QArray) else LOSSLESS
    if isinstance(w, QArray) and _has_split_super_blocks(w):
        w = _unnested(w)
    choice = _choice(implementation, w, matrix_shape(w))
    if implementation is None and not _stays_split(w, choice):
        choice = _choice("xla", w, matrix_shape(w))
    prepared = partitioned(lambda w: _prepare(w, choice), functools.partial(_specs, w), w)
    layout = backends.named(choice.implementation).shrink(prepared._layout, w)
    return dataclasses.replace(with_layout(prepared, layout), scheme=scheme)


def _has_split_super_blocks(w: QArray) -> bool:
    """Say whether `w` is known to be cut between blocks that share a second level of scales."""
    if not terms.stay_nested(w.scheme):
        return False
    length = int(w.scheme.block) * terms.nested_blocks(w.scheme)  # type: ignore[arg-type]
    return whole_units(matrix_shape(w)[0], length) % _shard_counts(w.data)[-1] != 0


def _unnested(w: QArray) -> QArray:
    """Decode nested scales and offsets to float32, which can be cut at any block."""
    scheme = dataclasses.replace(w.scheme, nested=None)
    scale, offset = unnested(w._scale), unnested(w._offset)
    return dataclasses.replace(w, _scale=scale, _offset=offset, scheme=scheme)


def _stays_split(w: Weight, choice: Choice) -> bool:
    """Say whether a back end's layout can be cut where `w` is known to be, to keep it spread."""
    if isinstance(w, Compressed):
        return all(max(_shard_counts(leaf), default=1) == 1 for leaf in jax.tree.leaves(w))
    counts = [_shard_counts(w.data)[axis] for axis in w._axes]
    inputs, outputs = (*counts, 1) if w.ndim == 1 else counts[-2:]
    if inputs == outputs == 1:
        return True
    layout = jax.eval_shape(lambda w: partitioned(lambda w: _prepare(w, choice), [], w), w)._layout
    units = shards.dimensions(layout).units
    return units["k"] % inputs == 0 and units["n"] % outputs == 0


def _shard_counts(x: Any) -> list[int]:
    """Count the shards along each axis. A traced array shows only those on explicit mesh axes."""
    sharding = x.sharding if not platforms.is_traced(x) and isinstance(x, jax.Array) else None
    own = (sharding or jax.typeof(x).sharding).shard_shape(x.shape)
    return [whole // max(part, 1) or 1 for whole, part in zip(x.shape, own, strict=True)]


def _specs(w: Weight, prepared: Prepared) -> Prepared:
    """Split a layout's inputs and outputs over the explicit mesh axes that split the weight's."""
    specs = jax.tree.map(lambda _: jax.P(), prepared)
    if isinstance(w, Compressed):
        return specs
    spec = [spec_of(w.data)[axis] for axis in w._axes]
    split = dict(zip("kn", spec[-2:], strict=False))
    names, units = shards.dimensions(prepared._layout)
    split = {name: axes for name, axes in split.items() if units[name] % ways(axes) == 0}
    leaves, structure = jax.tree.flatten(prepared._layout)
    by_leaf = [
        jax.P(*(split.get(name) if length > 1 else None for name, length in pairs))
        for pairs in map(zip, map(str.split, names), (leaf.shape for leaf in leaves))
    ]
    return dataclasses.replace(specs, _layout=jax.tree.unflatten(structure, by_leaf))


def with_layout(w: Prepared, layout: Any, stack_axes: int | None = None) -> Prepared:
    """Give `w` another layout, which has as many axes of a stack unless `stack_axes` is given."""
    stack_axes = len(w._stack_shape) if stack_axes is None else stack_axes
    return dataclasses.replace(w, _layout=layout, _leaf_types=_leaf_types(layout, stack_axes))


def _leaf_types(layout: Any, stack_axes: int) -> tuple[LeafType, ...]:
    return tuple(LeafType(leaf.dtype, leaf.shape[stack_axes:]) for leaf in jax.tree.leaves(layout))


def as_prepared(w: Weight | Prepared) -> Prepared:
    """Put a weight that is not prepared into the form that every back end lays out from."""
    check_leaves(w)
    if isinstance(w, Prepared):
        return w
    if isinstance(w, Compressed):
        stack_axes = w._base.ndim
        types = _leaf_types(w, stack_axes)
        return Prepared(w, None, LOSSLESS, w.shape[stack_axes:], types, _lossless=True)
    q = _as_matrices(w)
    layout = _each_matrix(unpacked.from_qarray, len(w.shape[:-2]))(q)
    if w.ndim == 2 and w.axis == -1 and w.shape[1] % 8 == 0:  # spares a transposed copy
        layout = dataclasses.replace(layout, data=w.data, transposed=True)
    return Prepared(
        layout,
        q.permutation,
        without_rule(w.scheme),
        w.shape[-2:],
        _leaf_types(layout, len(w.shape[:-2])),
        rotation=w.rotation,
        channel_scale=q.channel_scale,
    )


def _as_matrices(w: QArray) -> QArray:
    """Do what `qarray.as_matrices` does, and keep offsets and nested scales."""
    if not (w.scheme.offsets or w.scheme.nested):
        return qarray.as_matrices(w)

    def by_column(leaf: jax.Array) -> jax.Array:
        return leaf[None] if w.ndim == 1 else from_stored(w, leaf).mT

    scale, offset = jax.tree.map(by_column, (w._scale, w._offset))
    plain, _ = qarray.in_one_level(w)
    matrices = qarray.as_matrices(plain)
    return dataclasses.replace(matrices, _scale=scale, _offset=offset, scheme=w.scheme)


def matrix_shape(w: Weight | Prepared) -> tuple[int, int]:
    """Count the inputs and the outputs of each matrix. A vector has one output."""
    inputs, outputs = (*w.shape, 1) if len(w.shape) == 1 else w.shape[-2:]
    return inputs, outputs


def stored(w: Weight | Prepared) -> Any:
    """Return what the back ends choose by: the layout of a prepared weight, or else the weight."""
    return w._layout if isinstance(w, Prepared) else w


def columns(w: Prepared, index: jax.Array) -> jax.Array:
    """Compute `dequantize(w).T[index]` for one matrix, decoding little else.

    A bad index gives NaN.
    """
    check_leaves(w)
    layout = w._layout
    inputs, outputs = matrix_shape(w)

    def one(index: jax.Array) -> jax.Array:
        stored_together = layout.unpacked(index - index % layout.granule, layout.granule)
        column = stored_together.unpacked(index % layout.granule, 1)
        return column.values(column.column_scale[:, None])[0]

    flat = jnp.where(index < 0, index + outputs, index).reshape(-1).astype(jnp.int32)
    in_range = (flat >= 0) & (flat < outputs)
    values = jnp.where(in_range[:, None], jax.vmap(one)(flat), jnp.nan)
    if w._permutation is not None:
        values = values[:, jnp.argsort(w._permutation)]
    values = hadamard(values, w.rotation)
    if w.channel_scale is not None:
        values *= w.channel_scale.astype(jnp.float32)[None]
    return values.reshape(*index.shape, inputs)


def why_not_side_by_side(parts: Sequence[Any]) -> str | None:
    """Say why these weights cannot share one product, or return None if they can."""
    if any(isinstance(w, Compressed) or getattr(w, "_lossless", False) for w in parts):
        return "lossless weights each have their own exponents"
    permutations = (w._permutation if isinstance(w, Prepared) else w.permutation for w in parts)
    if not parts or any(len(w.shape) != 2 for w in parts) or jax.tree.leaves([*permutations]):
        return "they must be plain matrices, with no permutation"
    if any(w.channel_scale is not None for w in parts):
        return "each has its own channel scales"
    if len({w.rotation for w in parts}) > 1:
        return "they must be rotated alike"
    widths = {w.shape[0] for w in parts}
    if len(widths) > 1:
        return f"they must share a number of inputs, but have {sorted(widths)}"
    for w in parts:
        fault = difference(parts[0].scheme, w.scheme)
        if fault:
            return f"they must share a scheme, but {fault}"
    return None


def check_weight(w: object) -> None:
    """Refuse all but a packed weight whose blocks run along the axis that `matmul` contracts."""
    if isinstance(w, Prepared):
        return
    if isinstance(w, Compressed):
        if len(w._shape) not in (1, 2) or (w._base.ndim and len(w._shape) == 1):
            raise ValueError(
                f"a lossless weight is a vector, a matrix, or matrices from lossless.stack; not {w}"
            )
        return
    if not isinstance(w, QArray):
        raise TypeError(f"the weight must be a QArray, not {type(w).__name__}; quantize it first")
    check_one_axis(w)
    if w.ndim == 0:
        raise ValueError("the weight must have at least one axis")
    contracted = max(-w.ndim, -2)
    if w.axis != contracted and (not w.scheme.transposable or moves_inputs(w)):
        raise ValueError(
            f"the weight's blocks run along axis {w.axis} of {w.shape}, but matmul contracts axis "
            f"{contracted}; pass w.T if it is [out, in], or else quantize with axis={contracted}"
        )
    stacked = w.tensor_scale is not None and w.tensor_scale.ndim > 0
    tiled = isinstance(w.scheme.block, tuple)
    by_input = w.permutation is not None or w.channel_scale is not None
    if len(w._order) > 2 and (stacked or tiled or by_input):
        raise ValueError(
            f"the scales of this {w.shape} weight are shared across its matrices' axes; "
            "transpose a stack with .mT rather than .T"
        )


def check_leaves(w: Weight | Prepared) -> None:
    """Refuse a packed tensor whose leaves were cast, cut or reshaped after it was made."""
    if isinstance(w, QArray):
        leaves.check_leaves(w)
    elif isinstance(w, Compressed):
        lossless_decoding.check_leaves(w)
    else:
        _check_prepared(w)


def _check_prepared(w: Prepared) -> None:
    owner = f"this prepared {w.scheme.name} weight"
    found = jax.tree.leaves_with_path(w._layout)
    if len(found) != len(w._leaf_types):
        raise TypeError(f"{owner} has {len(found)} of its {len(w._leaf_types)} leaves")
    for (path, leaf), laid_out in zip(found, w._leaf_types, strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        leaves.check_dtype(owner, name, leaf, laid_out.dtype)
        leaves.check_shape(owner, name, leaf, (*w._stack_shape, *laid_out.shape))
    if w._permutation is not None:
        inputs = w._matrix_shape[0]
        leaves.check_dtype(owner, "permutation", w._permutation, np.int32)
        leaves.check_shape(owner, "permutation", w._permutation, (*w._stack_shape, inputs))
    if w.channel_scale is not None:
        shape = *w._stack_shape, w._matrix_shape[0]
        leaves.check_dtype(owner, "channel_scale", w.channel_scale, qarray.CHANNEL_SCALE_DTYPE)
        leaves.check_shape(owner, "channel_scale", w.channel_scale, shape)


def _choice(wanted: Implementation | None, w: Weight | Prepared, shape: tuple[int, int]) -> Choice:
    """Choose the back end whose layout `prepare` makes."""
    problem = Problem(
        stored(w),
        jnp.bfloat16,
        shape=(1, *shape),
        platform=platforms.likely_platform(w),
        preparing=True,
        likely=True,
    )
    choice = backends.choose(wanted, problem)
    # XLA's layout is the only one that an empty matrix has.
    return choice if all(shape) else Choice("xla", "the weight is empty")


def _each_matrix(function: Callable[[Any], Any], stack_axes: int) -> Callable[[Any], Any]:
    for _ in range(stack_axes):
        function = jax.vmap(function)
    return function


@functools.partial(jax.jit, static_argnums=1)
def _prepare(w: Weight | Prepared, choice: Choice) -> Prepared:
    plain = as_prepared(w)
    outputs = matrix_shape(w)[1]
    lay_out = functools.partial(backends.own_layout, choice=choice, outputs=outputs)
    layout = _each_matrix(lay_out, len(plain._stack_shape))(plain._layout)
    return with_layout(plain, layout)


@functools.partial(jax.jit, static_argnums=1)
def _side_by_side(parts: Sequence[QArray | Prepared], choice: Choice) -> Prepared:
    plain = [*map(as_prepared, parts)]
    each = [interchanged(w._layout, w.shape[1]) for w in plain]
    joined = unpacked.side_by_side(each)
    layout = backends.named(choice.implementation).lay_out(joined, choice._config)
    types = _leaf_types(layout, 0)
    first = plain[0]
    shape = joined.codes.shape[::-1]
    return Prepared(layout, None, first.scheme, shape, types, rotation=first.rotation)
