"""Checks that a packed tensor's leaves still have the types and shapes that its scheme stores.

`jax.tree.map` can put anything in a leaf's place, and a cast to bf16 is a common habit. Decoding
reads a leaf's bits, so it would turn a cast leaf into noise. These checks read only types and
shapes, so under `jit` they run once, while tracing.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from numfmt.formats.packing import packed_length
from numfmt.formats.types import code_dtype
from numfmt.quant.blocks import scale_shape
from numfmt.quant.scale_codes import scale_dtype

if TYPE_CHECKING:
    from numfmt.quant.qarray import QArray


def check_dtype(owner: str, name: str, leaf: Any, dtype: DTypeLike | None) -> None:
    """Refuse a leaf that does not have `dtype`. A `dtype` of None means that there is no leaf."""
    found = "nothing" if leaf is None else str(getattr(leaf, "dtype", type(leaf).__name__))
    stored = "nothing" if dtype is None else str(np.dtype(dtype))
    if found != stored:
        raise TypeError(
            f"the leaf {name} of {owner} was cast from {stored} to {found}, and a packed tensor "
            "cannot be read after that; give jax.tree.map an is_leaf that passes over packed "
            "tensors, or cast the tree before you pack it"
        )


def check_shape(owner: str, name: str, leaf: Any, shape: Sequence[int]) -> None:
    """Refuse a leaf that does not have `shape`."""
    if tuple(leaf.shape) != tuple(shape):
        raise ValueError(
            f"the leaf {name} of {owner} has shape {tuple(leaf.shape)}, where the others call for "
            f"{tuple(shape)}; jax.tree.map may stack or index a packed tensor's leaves only along "
            "leading axes that they all have"
        )


def check_leaves(q: "QArray") -> None:
    """Refuse a `QArray` whose leaves do not fit its scheme, or each other.

    Raises:
      TypeError: if a leaf was cast.
      ValueError: if a leaf was cut or reshaped without the others.
    """
    scheme = q.scheme
    owner = f"this {scheme.name} QArray"
    bits = scheme.element.bits
    check_dtype(owner, "data", q.data, code_dtype(bits))
    check_dtype(owner, "zero_point", q._zero_point, None if scheme.symmetric else np.uint8)
    check_dtype(owner, "tensor_scale", q.tensor_scale, np.float32 if scheme.two_level else None)
    if len(q.data.shape) < len(q._order):
        raise ValueError(
            f"the leaves of {owner} have lost an axis that its blocks or its order need"
        )

    *rows, row_bytes = q.data.shape
    length = row_bytes * 8 // bits - q._spare[0] if bits < 8 else row_bytes
    if q.tensor_scale is not None:
        check_shape(owner, "tensor_scale", q.tensor_scale, rows[: q.tensor_scale.ndim])
    if q.permutation is not None:
        check_dtype(owner, "permutation", q.permutation, np.int32)
        check_shape(owner, "permutation", q.permutation, (*rows[: q.permutation.ndim - 1], length))
    if q.channel_scale is not None:
        leading = rows[: q.channel_scale.ndim - 1]
        check_dtype(owner, "channel_scale", q.channel_scale, jnp.bfloat16)
        check_shape(owner, "channel_scale", q.channel_scale, (*leading, length))
    if scheme.scale_format is None:
        return

    terms = {"scale": q._scale, "offset": q._offset} if scheme.offsets else {"scale": q._scale}
    for name, leaf in terms.items():
        if scheme.nested:
            check_leaves(leaf)
        else:
            check_dtype(owner, name, leaf, scale_dtype(scheme.scale_format))
        check_shape(owner, name, leaf, _blocks_like(leaf.shape, scheme.block, (*rows, length)))
    if q._zero_point is not None:
        *leading, blocks = q._scale.shape
        check_shape(owner, "zero_point", q._zero_point, (*leading, packed_length(blocks, bits)))


def _blocks_like(found: Sequence[int], block: Any, shape: tuple[int, ...]) -> list[int]:
    """Return the shape that scales should have. A stack may have one for each leading index."""
    counts = [*scale_shape(block, shape)]
    for axis, length in enumerate(found[: len(shape) - 1]):
        if length == shape[axis] or (length == 1 and block == "tensor"):
            counts[axis] = length
    return counts
