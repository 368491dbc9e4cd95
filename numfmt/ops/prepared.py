"""`prepare`: rearrange a weight once for the device at hand."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats.hadamard import hadamard
from numfmt.lossless import Compressed
from numfmt.ops import backends
from numfmt.ops.choice import Choice, Implementation, Problem
from numfmt.ops.layouts import unpacked
from numfmt.ops.layouts.unpacked import LOSSLESS, interchanged
from numfmt.quant import QArray, Scheme, platforms, qarray
from numfmt.quant.operators import Operand
from numfmt.quant.qarray import leaf_bytes, static
from numfmt.quant.scheme import difference, without_rule
from numfmt.quant.serialization import serializable
from numfmt.quant.sharding import is_sharded, partitioned, spec_of

Weight = QArray | Compressed


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prepared(Operand):
    """A weight laid out for `matmul`, as a pytree. The layout may change: save the `QArray`."""

    _layout: Any
    _permutation: jax.Array | None
    scheme: Scheme = static()
    _matrix_shape: tuple[int, ...] = static()
    _leaf_rank: int = static()  # of one matrix's first leaf; any axes before those are a stack's
    _lossless: bool = static(default=False)
    # For a scheme with offsets: `[blocks, N]`, which multiplies the sums of each block of inputs.
    _offsets: "Prepared | None" = None
    rotation: int = static(default=1)

    @property
    def shape(self) -> tuple[int, ...]:
        leaf = jax.tree.leaves(self._layout)[0]
        return (*leaf.shape[: leaf.ndim - self._leaf_rank], *self._matrix_shape)

    @property
    def nbytes(self) -> int:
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

    A sequence of matrices that share a scheme and an input, such as gate and up projections, is
    laid side by side: one product then gives all their outputs, concatenated.

    Returns:
      The weight, for `matmul` alone.

    Raises:
      ValueError: if its blocks do not run along K, or matrices cannot lie side by side.
    """
    if isinstance(w, Prepared):
        return w
    if isinstance(w, list | tuple):
        for each in w:
            check_weight(each)
        if obstacle := why_not_side_by_side(w):
            raise ValueError(f"cannot lay these weights side by side: {obstacle}")
        shape = w[0].shape[0], sum(each.shape[1] for each in w)
        return _side_by_side(w, _choice(implementation, w[0], shape))
    check_weight(w)
    assert isinstance(w, Weight)
    choice = _choice(implementation, w, matrix_shape(w))
    spec = []
    if (
        isinstance(w, QArray) and choice.implementation == "xla" and not has_offsets(w)
    ):  # whose leaves end in K and N
        spec = [spec_of(w.data)[axis] for axis in w._axes][-2:] + [None] * (w.ndim == 1)
    prepared = partitioned(lambda w: _prepare(w, choice), spec, w)
    layout = backends.named(choice.implementation).shrink(prepared._layout, w)
    scheme = without_rule(w.scheme) if isinstance(w, QArray) else prepared.scheme
    return dataclasses.replace(prepared, _layout=layout, scheme=scheme)


def as_prepared(w: Weight | Prepared) -> Prepared:
    """In the form that every back end lays out from, if `w` is not prepared."""
    if isinstance(w, Prepared):
        return w
    if isinstance(w, Compressed):
        return Prepared(w, None, LOSSLESS, w.shape[w._base.ndim :], 0, True)
    main, added = qarray.in_one_level(w)
    q = qarray.as_matrices(main)
    layout = _each_matrix(unpacked.from_qarray, len(w.shape[:-2]))(q)
    if w.ndim == 2 and w.axis == -1 and w.shape[1] % 8 == 0:  # spares a transposed copy
        layout = dataclasses.replace(layout, data=main.data, transposed=True)
    return Prepared(
        layout,
        q.permutation,
        without_rule(w.scheme),
        w.shape[-2:],
        2,
        False,
        None if added is None else as_prepared(added),
        w.rotation,
    )


def matrix_shape(w: Weight | Prepared) -> tuple[int, int]:
    """Inputs and outputs."""
    inputs, outputs = (*w.shape, 1) if len(w.shape) == 1 else w.shape[-2:]
    return inputs, outputs


def stored(w: Weight | Prepared) -> Any:
    """What back ends choose by."""
    return w._layout if isinstance(w, Prepared) else w


def columns(w: Prepared, index: jax.Array) -> jax.Array:
    """`dequantize(w).T[index]` for one matrix, decoding little else. A bad index gives NaN."""
    layout, (inputs, outputs) = w._layout, matrix_shape(w)

    def one(index: jax.Array) -> jax.Array:
        stored_together = layout.unpacked(index - index % layout.granule, layout.granule)
        column = stored_together.unpacked(index % layout.granule, 1)
        return column.values(column.column_scale[:, None])[0]

    flat = jnp.where(index < 0, index + outputs, index).reshape(-1).astype(jnp.int32)
    values = jnp.where(((flat >= 0) & (flat < outputs))[:, None], jax.vmap(one)(flat), jnp.nan)
    if w._offsets is not None:
        values += columns(w._offsets, flat).repeat(w.scheme.block, 1)[:, :inputs]  # type: ignore[arg-type]
    if w._permutation is not None:
        values = values[:, jnp.argsort(w._permutation)]
    return hadamard(values, w.rotation).reshape(*index.shape, inputs)


def why_not_side_by_side(parts: Sequence[Any]) -> str | None:
    if any(isinstance(w, Compressed) or getattr(w, "_lossless", False) for w in parts):
        return "lossless weights each have their own exponents"
    permutations = (w._permutation if isinstance(w, Prepared) else w.permutation for w in parts)
    if not parts or any(len(w.shape) != 2 for w in parts) or jax.tree.leaves([*permutations]):
        return "they must be plain matrices, with no permutation"
    if len({w.rotation for w in parts}) > 1:
        return "they must be rotated alike"
    if len(widths := {w.shape[0] for w in parts}) > 1:
        return f"they must share a number of inputs, but have {sorted(widths)}"
    if fault := next(filter(None, (difference(parts[0].scheme, w.scheme) for w in parts)), None):
        return f"they must share a scheme, but {fault}"
    return None


def check_weight(w: Any) -> None:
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
    qarray.check_one_axis(w)
    if w.ndim == 0:
        raise ValueError("the weight must have at least one axis")
    contracted = max(-w.ndim, -2)
    if w.axis != contracted and (not w.scheme.transposable or qarray.moves_inputs(w)):
        raise ValueError(
            f"the weight's blocks run along axis {w.axis} of {w.shape}, but matmul contracts axis "
            f"{contracted}; pass w.T if it is [out, in], or else quantize with axis={contracted}"
        )
    stacked = w.tensor_scale is not None and w.tensor_scale.ndim > 0
    tiled = isinstance(w.scheme.block, tuple)
    if len(w._order) > 2 and (stacked or tiled or w.permutation is not None):
        raise ValueError(
            f"the scales of this {w.shape} weight are shared across its matrices' axes; "
            "transpose a stack with .mT rather than .T"
        )


def has_offsets(w: Weight | Prepared) -> bool:
    return not isinstance(w, Compressed) and w.scheme.offsets


def _choice(wanted: Implementation | None, w: Weight | Prepared, shape: tuple[int, int]) -> Choice:
    dtype = jnp.float32 if has_offsets(w) else jnp.bfloat16
    where = platforms.likely_platform(w), is_sharded(w)
    choice = backends.choose(wanted, Problem(stored(w), dtype, (1, *shape), *where, True, True))
    # XLA's layout is the only one that an empty matrix has.
    return choice if all(shape) else Choice("xla", "the weight is empty")


def _each_matrix(function: Any, stack_axes: int) -> Any:
    for _ in range(stack_axes):
        function = jax.vmap(function)
    return function


@functools.partial(jax.jit, static_argnums=1)
def _prepare(w: Weight | Prepared, choice: Choice) -> Prepared:
    plain, outputs = as_prepared(w), matrix_shape(w)[1]
    stack_axes = len(plain.shape) - len(plain._matrix_shape)
    layout = _each_matrix(lambda w: backends.own_layout(w, choice, outputs), stack_axes)(
        plain._layout
    )
    rank = jax.tree.leaves(layout)[0].ndim - stack_axes
    offsets = plain._offsets and _prepare(plain._offsets, choice)
    return dataclasses.replace(plain, _layout=layout, _leaf_rank=rank, _offsets=offsets)


@functools.partial(jax.jit, static_argnums=1)
def _side_by_side(parts: Sequence[QArray | Prepared], choice: Choice) -> Prepared:
    plain = [*map(as_prepared, parts)]
    each = [interchanged(w._layout, w.shape[1]) for w in plain]
    offsets = plain[0]._offsets and _side_by_side([w._offsets for w in plain], choice)
    joined = unpacked.side_by_side(each)
    layout = backends.named(choice.implementation).lay_out(joined, choice._config)
    rank = jax.tree.leaves(layout)[0].ndim
    first, shape = plain[0], joined.codes.shape[::-1]
    return Prepared(layout, None, first.scheme, shape, rank, False, offsets, first.rotation)
