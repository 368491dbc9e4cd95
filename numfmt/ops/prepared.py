"""`prepare`: rearrange a weight once for the device at hand."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from numfmt.ops import tiles, words
from numfmt.ops.choice import Implementation, choose
from numfmt.ops.tiles import Tiles
from numfmt.ops.words import Words
from numfmt.quant import QArray, Scheme, qarray
from numfmt.quant.qarray import leaf_bytes, static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """A weight laid out for `matmul`, as a pytree. The layout may change: save the `QArray`."""

    _layout: Words | Tiles
    _permutation: jax.Array | None
    scheme: Scheme = static()
    _matrix_shape: tuple[int, ...] = static()

    @property
    def shape(self) -> tuple[int, ...]:
        w = self._layout
        batch = w.tensor_scale.shape if isinstance(w, Tiles) else w.column_scale.shape[:-1]
        return (*batch, *self._matrix_shape)

    @property
    def nbytes(self) -> int:
        return leaf_bytes(self)

    def __repr__(self) -> str:
        return f"Prepared({self.scheme.name}, matrix={self._matrix_shape})"


def prepare(w: QArray | Prepared, implementation: Implementation | None = None) -> Prepared:
    """Lay out `w`, of shape `[..., K, N]` with blocks along K, for repeated use in `matmul`.

    The layout suits `implementation`, by default the best admitted one. Any implementation
    accepts any layout, but is slower on another's.
    """
    if isinstance(w, Prepared):
        return w
    check_weight(w)
    inputs, outputs = (*w.shape, 1) if w.ndim == 1 else w.shape[-2:]
    choice = choose(implementation, w, jnp.bfloat16, (1, inputs, outputs))
    return _prepare(w, choice.implementation != "xla")


def check_weight(w: QArray) -> None:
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
def _prepare(w: QArray, for_kernel: bool) -> Prepared:
    def one_matrix(q: QArray) -> Words | Tiles:
        layout = words.from_qarray(q)
        return tiles.from_words(layout, shape[0]) if for_kernel else layout

    shape, batch = w.shape[-2:], w.shape[:-2]
    q = qarray.as_matrices(w)
    build = one_matrix
    for _ in batch:
        build = jax.vmap(build)
    return Prepared(build(q), q.permutation, w.scheme, shape)
