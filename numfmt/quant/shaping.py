"""A `QArray` with other free axes: those that its blocks do not run along."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.quant.scheme import get_scheme
from numfmt.quant.storage import check_one_axis, merged, spanning

if TYPE_CHECKING:
    from numfmt.quant.qarray import QArray

PER_BLOCK = "_scale", "_zero_point", "_offset"
# These have only the leading axes that they differ along, and then so many of their own.
PER_TENSOR = {"tensor_scale": 0, "permutation": 1, "channel_scale": 1}


def changed(q: QArray, names: Any, change: Callable[[str, jax.Array], jax.Array]) -> QArray:
    """Nested scales have the same free axes, so each of their leaves changes alike."""
    present = {name: leaf for name in names if (leaf := getattr(q, name)) is not None}
    changes: dict[str, Any] = {
        name: jax.tree.map(functools.partial(change, name), leaf) for name, leaf in present.items()
    }
    return dataclasses.replace(q, **changes)


def stored_axis(q: QArray, axis: int) -> int:
    if q._scalar:
        raise ValueError("each value of this QArray was quantized alone; dequantize it first")
    check_one_axis(q)
    return q._axes[axis] + q.ndim


def tile_rows(q: QArray) -> int:
    """How many stored rows share a tile's scale."""
    return q.scheme.block[0] if isinstance(q.scheme.block, tuple) and q.data.ndim > 1 else 1


def by_row(q: QArray) -> QArray:
    """The same values, with the scale of a tile or a tensor repeated for each of its rows."""
    block, rows, height = q.scheme.block, q.data.shape[:-1], tile_rows(q)
    if block != "tensor" and not isinstance(block, tuple):
        return q

    def repeated(_: str, leaf: jax.Array) -> jax.Array:
        if height > 1 and leaf.shape[-2] != rows[-1]:
            leaf = leaf.repeat(height, -2)[..., : rows[-1], :]
        return jnp.broadcast_to(leaf, (*rows, leaf.shape[-1]))

    scheme = get_scheme(q.scheme, block=block[1] if isinstance(block, tuple) else "channel")
    return dataclasses.replace(changed(q, PER_BLOCK, repeated), scheme=scheme)


def settled(q: QArray) -> QArray:
    """A scheme with one scale a tensor must not have several within a matrix."""
    several = q._scale is not None and q.data.ndim > 1 and q._scale.shape[-2] > 1
    return by_row(q) if q.scheme.block == "tensor" and several else q


def with_leading(q: QArray, name: str, leaf: jax.Array, count: int) -> jax.Array:
    """One of `PER_TENSOR`, with at least `count` leading axes."""
    has = leaf.ndim - PER_TENSOR[name]
    if has >= count:
        return leaf
    leaf = jnp.expand_dims(leaf, range(has, count))
    return jnp.broadcast_to(leaf, (*q.data.shape[:count], *leaf.shape[count:]))


def with_quantized_axis(q: QArray, axis: int) -> QArray:
    """With the free axes in their stored order, and the quantized one at `axis`."""
    axes = list(range(-q.data.ndim, -1))
    axes.insert(axis, -1)
    return q._transposed(axes)


def reshaped(q: QArray, wanted: Sequence[int]) -> QArray:
    shape = np.broadcast_to(False, q.shape).reshape(tuple(wanted)).shape
    if shape == (given := q.shape):
        return q
    stored_axis(q := merged(q), -1)
    axis = q.axis + q.ndim
    fitting = [
        (start, stop)
        for stop in range(1, len(shape) + 1)
        for start in reversed(range(stop))
        if math.prod(shape[start:stop]) == q.shape[axis]
        and math.prod(shape[:start]) == math.prod(q.shape[:axis])
    ]
    if not fitting:
        raise ValueError(
            f"cannot reshape {given} to {shape}: blocks run along axis {q.axis}, which must stay "
            "whole; dequantize it first"
        )
    start, stop = fitting[0]
    q, free = _in_order(q), shape[:start] + shape[stop:]
    old = q.data.shape[:-1]
    if isinstance(q.scheme.block, tuple) and free[-1:] != old[-1:]:
        q = by_row(q)

    def regrouped(leaf: jax.Array, leading: int) -> jax.Array:
        """`leaf` differs along its `leading` axes, and keeps as few of the new ones as it can."""
        shared, own = max(math.prod(old[leading:]), 1), leaf.shape[leading:]
        kept = next(n for n in range(len(free) + 1) if shared % max(math.prod(free[n:]), 1) == 0)
        copies = shared // max(math.prod(free[kept:]), 1)
        return leaf.reshape(-1, *own).repeat(copies, 0).reshape(*free[:kept], *own)

    def per_tensor(name: str, leaf: jax.Array) -> jax.Array:
        return regrouped(leaf, leading) if (leading := leaf.ndim - PER_TENSOR[name]) else leaf

    def per_block(_: str, leaf: jax.Array) -> jax.Array:
        if q.scheme.block != "tensor":
            rows = leaf.shape[-2:-1] if isinstance(q.scheme.block, tuple) else free[-1:]
            return leaf.reshape(*free[:-1], *rows, leaf.shape[-1])
        leading = max((i + 1 for i, size in enumerate(leaf.shape[:-1]) if size > 1), default=0)
        each = jnp.broadcast_to(leaf, (*old[:leading], *leaf.shape[leading:]))
        each = regrouped(each.reshape(*old[:leading], leaf.shape[-1]), leading)
        return jnp.expand_dims(each, range(each.ndim - 1, len(free)))

    q = changed(changed(q, PER_TENSOR, per_tensor), PER_BLOCK, per_block)
    q = dataclasses.replace(q, data=q.data.reshape(*free, q.data.shape[-1]))
    return spanning(settled(with_quantized_axis(q, start)), shape[start:stop])


def _in_order(q: QArray) -> QArray:
    """With the free axes stored in the order in which they appear."""
    order = [axis + q.ndim for axis in q._axes if axis != -1]
    if order == sorted(order):
        return q
    q = changed(by_row(q), PER_TENSOR, lambda name, a: _if_stacked(q, name, a, len(order)))

    def transposed(name: str, leaf: jax.Array) -> jax.Array:
        shared = leaf.ndim == PER_TENSOR.get(name)
        return leaf if shared else leaf.transpose([*order, *range(len(order), leaf.ndim)])

    axis = q.axis + q.ndim
    return with_quantized_axis(changed(q, ("data", *PER_BLOCK, *PER_TENSOR), transposed), axis)


def _if_stacked(q: QArray, name: str, leaf: jax.Array, count: int) -> jax.Array:
    return leaf if leaf.ndim == PER_TENSOR[name] else with_leading(q, name, leaf, count)


def transposed(q: QArray, order: Sequence[int]) -> QArray:
    """`order` counts the axes that blocks run over as one."""
    plain = merged(q)
    return spanning(plain._transposed([plain._axes[axis] for axis in order]), q._span)


def quantized_axes(q: QArray) -> range:
    last = q.axis + q.ndim
    return range(last + 1 - max(len(q._span), 1), last + 1)
