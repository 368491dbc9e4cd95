"""`prepare`: rearrange a weight once for the device at hand."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed
from numfmt.ops import lossless_tiles, tiles, words
from numfmt.ops.choice import Implementation, choose
from numfmt.ops.lossless_tiles import LosslessTiles
from numfmt.ops.tiles import Tiles
from numfmt.ops.words import Words
from numfmt.quant import QArray, Scheme, get_scheme, qarray
from numfmt.quant.qarray import leaf_bytes, static
from numfmt.quant.sharding import partitioned, spec_of

Weight = QArray | Compressed
AnyLayout = Words | Tiles | Compressed | LosslessTiles
_LOSSLESS = get_scheme("bf16", name="lossless")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """A weight laid out for `matmul`, as a pytree. The layout may change: save the `QArray`."""

    _layout: AnyLayout
    _permutation: jax.Array | None
    scheme: Scheme = static()
    _matrix_shape: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, ...]:
        w = self._layout
        if isinstance(w, Compressed):
            return w.shape
        batch = w.data.shape[:-3] if isinstance(w, LosslessTiles) else w.column_scale.shape[:-1]
        return (*batch, *self._matrix_shape)

    @property
    def nbytes(self) -> int:
        return leaf_bytes(self)

    def __repr__(self) -> str:
        return f"Prepared({self.scheme.name}, matrix={self._matrix_shape})"


def prepare(
    w: Weight | Prepared | Sequence[QArray | Prepared], implementation: Implementation | None = None
) -> Prepared:
    """Lay out `w`, of shape `[..., K, N]` with blocks along K, for repeated use in `matmul`.

    The layout suits `implementation`, by default the best admitted one. Any implementation
    accepts any layout, but is slower on another's.

    A sequence of matrices that share a scheme and an input, such as gate and up projections, is
    laid side by side: one product then gives all their outputs, concatenated.
    """
    if isinstance(w, list | tuple):
        return _side_by_side([prepare(each, implementation) for each in w])
    if isinstance(w, Prepared):
        return w
    check_weight(w)
    assert isinstance(w, Weight)
    inputs, outputs = (*w.shape, 1) if w.ndim == 1 else w.shape[-2:]
    choice = choose(implementation, w, jnp.bfloat16, (1, inputs, outputs))
    if isinstance(w, Compressed):
        layout = w if choice.implementation == "xla" else _lossless_tiles(w)
        return Prepared(layout, None, _LOSSLESS, w.shape[w._base.ndim :])
    lookup = choice._config and choice._config.lookup
    spec = [spec_of(w.data)[axis] for axis in w._axes][-2:] + [None] * (w.ndim == 1)
    return partitioned(lambda w: _prepare(w, lookup), spec if lookup is None else [], w)


_lossless_tiles = jax.jit(lossless_tiles.of)


def why_not_side_by_side(parts: Sequence[Prepared]) -> str | None:
    if not all(isinstance(w._layout, Words | Tiles) for w in parts):
        return "lossless weights each have their own exponents"
    if not parts or any(len(w.shape) != 2 or w._permutation is not None for w in parts):
        return "they must be plain matrices, with no permutation"
    if len({(w.scheme, w.shape[0]) for w in parts}) > 1:
        return f"they must share a scheme and a number of inputs, but are {list(parts)}"
    return None


@jax.jit
def _side_by_side(parts: Sequence[Prepared]) -> Prepared:
    if obstacle := why_not_side_by_side(parts):
        raise ValueError(f"cannot lay these weights side by side: {obstacle}")
    layouts: list[Any] = [w._layout for w in parts]
    inputs, outputs = parts[0].shape[0], sum(w.shape[1] for w in parts)
    if tiled := [w for w in layouts if isinstance(w, Tiles)]:
        lookup = tiled[0].layout.lookup
        joined: Any = tiles.side_by_side([tiles.of(w, inputs, lookup) for w in layouts], lookup)
    else:
        joined = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, -1), *layouts)
    return Prepared(joined, None, parts[0].scheme, (inputs, outputs))


def check_weight(w: Any) -> None:
    if isinstance(w, Compressed):
        if len(w._shape) not in (1, 2) or (w._base.ndim and len(w._shape) == 1):
            raise ValueError(
                f"a lossless weight is a vector, a matrix, or matrices from lossless.stack; not {w}"
            )
        return
    if not isinstance(w, QArray):
        raise TypeError(f"the weight must be a QArray, not {type(w).__name__}; quantize it first")
    if w.ndim == 0:
        raise ValueError("the weight must have at least one axis")
    contracted = max(-w.ndim, -2)
    if w.axis != contracted and not (w.scheme.transposable and w.permutation is None):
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


@functools.partial(jax.jit, static_argnums=1)
def _prepare(w: QArray, lookup: bool | None) -> Prepared:
    """`lookup` picks between the kernels' two layouts; None picks XLA's."""

    def one_matrix(q: QArray) -> Words | Tiles:
        layout = words.from_qarray(q)
        return layout if lookup is None else tiles.of(layout, shape[0], lookup)

    shape, batch = w.shape[-2:], w.shape[:-2]
    q = qarray.as_matrices(w)
    build = one_matrix
    for _ in batch:
        build = jax.vmap(build)
    return Prepared(build(q), q.permutation, w.scheme, shape)
