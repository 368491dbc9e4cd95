"""How a `QArray`'s leaves are laid out.

The leaves are in *stored order*: the quantized axis comes last, and codes of under 8 bits are
packed along it. A static order says where each stored axis appears in the tensor's shape.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_index

from numfmt.formats.packing import pack, packed_length, unpack
from numfmt.quant.leaves import check_leaves

if TYPE_CHECKING:
    from numfmt.quant.qarray import QArray


def to_stored(x: jax.Array, axis: int) -> tuple[jax.Array, tuple[int, ...]]:
    """Move `axis` of `x` to the end. Return that array, and the order that undoes the move."""
    x = jnp.atleast_1d(x)
    axes = list(range(-x.ndim, -1))
    axes.insert(normalize_axis_index(axis, x.ndim), -1)
    return jnp.moveaxis(x, axis, -1), shortest_order(axes)


def from_stored(q: QArray, stored: jax.Array) -> jax.Array:
    """Transpose an array from the order of `q`'s leaves to the order of `q`'s own axes."""
    return stored[..., 0] if q._scalar else stored.transpose(q._axes)


def shortest_order(axes: Sequence[int]) -> tuple[int, ...]:
    """Drop the leading axes that stay in place, so that stacking does not change the order."""
    moved = (place for place, axis in enumerate(axes) if axis != place - len(axes))
    first_moved = next(moved, len(axes) - 1)
    return tuple(axes[first_moved:])


def stored_codes(q: QArray) -> jax.Array:
    """Unpack the elements' codes, in stored order."""
    check_leaves(q)
    return _unpacked(q.data, q.scheme.element.bits, q._spare[0])


def stored_zero_codes(q: QArray) -> jax.Array:
    """Unpack the zero points' codes, in stored order."""
    check_leaves(q)
    assert q._zero_point is not None
    return _unpacked(q._zero_point, q.scheme.element.bits, q._spare[1])


def with_codes(q: QArray, codes: jax.Array, zero_codes: jax.Array | None) -> QArray:
    """Give `q` other codes and zero points, which come unpacked and in stored order."""
    bits = q.scheme.element.bits
    data, spare = _packed(codes, bits)
    zero_point, spare_zeros = (None, 0) if zero_codes is None else _packed(zero_codes, bits)
    return dataclasses.replace(q, data=data, _zero_point=zero_point, _spare=(spare, spare_zeros))


def spare_codes(length: int, bits: int) -> int:
    """Count the codes that would still fit in the last byte of a row of `length` codes."""
    return packed_length(length, bits) * 8 // bits - length


def spanning(q: QArray, span: Sequence[int]) -> QArray:
    """Show the quantized axis as several adjacent axes, whose lengths are `span`."""
    span = tuple(span) if len(span) > 1 else ()
    return q if span == q._span else dataclasses.replace(q, _span=span)


def merged(q: QArray) -> QArray:
    """Show the quantized axis as one axis again."""
    return spanning(q, ())


def check_one_axis(q: QArray) -> None:
    """Refuse a tensor whose quantized axis is shown as several."""
    if q._span:
        raise ValueError(f"the blocks of {q} run over {len(q._span)} axes; reshape those to one")


def moves_inputs(weight: object) -> bool:
    """Say whether activations must be permuted, scaled or rotated before they meet the codes."""
    permuted = getattr(weight, "permutation", None) is not None
    scaled = getattr(weight, "channel_scale", None) is not None
    rotated = getattr(weight, "rotation", 1) > 1
    return permuted or scaled or rotated


def _packed(codes: jax.Array, bits: int) -> tuple[jax.Array, int]:
    if bits >= 8:
        return codes, 0
    return pack(codes, bits), spare_codes(codes.shape[-1], bits)


def _unpacked(data: jax.Array, bits: int, spare: int) -> jax.Array:
    if bits >= 8:
        return data
    return unpack(data, bits, length=data.shape[-1] * 8 // bits - spare)
