"""Decoding a run of positions of keys or values, whose start may be traced."""

import dataclasses
import math
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from numfmt.ops.attention.problem import Heads
from numfmt.quant import QArray, dequantize
from numfmt.quant.blocks import block_shape


def unit(x: Heads, axis: int) -> int:
    """Count the positions that must be decoded together, since they share a block or a byte."""
    if not isinstance(x, QArray):
        return 1
    stored = _stored_axis(x, axis)
    length = x.shape[axis]
    if stored is None:
        return length
    scheme = x.scheme
    extent = 1
    if x._scale is not None and x._scale.shape[stored] not in (1, length):
        shape = (*x.data.shape[:-1], math.prod(x._span) if x._span else x.shape[x.axis])
        extent = block_shape(scheme.block, shape)[stored]
    if stored < x.data.ndim - 1:
        return extent
    if scheme.nested or x.permutation is not None or x.channel_scale is not None:
        return length
    in_bytes = 8 // math.gcd(scheme.element.bits, 8)
    return math.lcm(extent if scheme.symmetric else extent * in_bytes, in_bytes, x.rotation)


def decoded(x: Heads, axis: int, start: Any, size: int, dtype: DTypeLike) -> jax.Array:
    """Decode `size` positions along `axis`. Unless that is all, `unit` must divide every count."""
    if size < x.shape[axis]:
        is_packed = isinstance(x, QArray)
        x = _cut(x, axis, start, size) if is_packed else _slice(x, axis, start, size)  # type: ignore[arg-type]
    return dequantize(x, dtype) if isinstance(x, QArray) else x.astype(dtype)


def _slice(x: jax.Array, axis: int, start: Any, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def _stored_axis(q: QArray, axis: int) -> int | None:
    """Find the leaves' axis that holds this one, or None if it holds others too."""
    first_quantized = q._axes.index(-1)
    extra = max(len(q._span) - 1, 0)
    if extra and first_quantized <= axis <= first_quantized + extra:
        return None
    return q.data.ndim + q._axes[axis if axis <= first_quantized else axis - extra]


def _cut(q: QArray, axis: int, start: Any, size: int) -> QArray:
    stored = _stored_axis(q, axis)
    assert stored is not None
    together = unit(q, axis)
    units = q.shape[axis] // together

    def cut(leaf: jax.Array, own_axes: int = 0) -> jax.Array:
        if leaf.ndim - own_axes <= stored or leaf.shape[stored] == 1:
            return leaf
        each = leaf.shape[stored] // units
        return _slice(leaf, stored, start // together * each, size // together * each)

    by_channel = {"permutation": q.permutation, "channel_scale": q.channel_scale}
    rest = jax.tree.map(cut, dataclasses.replace(q, permutation=None, channel_scale=None))
    return dataclasses.replace(rest, **jax.tree.map(lambda leaf: cut(leaf, 1), by_channel))
