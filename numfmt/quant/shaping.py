"""Reshaping and transposing a `QArray`'s free axes, which its blocks do not run along."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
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


def changed(
    q: QArray, names: Iterable[str], change: Callable[[str, jax.Array], jax.Array]
) -> QArray:
    """Replace each named leaf that `q` has with `change(name, leaf)`.

    Nested scales have the same free axes, so each of their own leaves changes alike.
    """
    changes: dict[str, Any] = {
        name: jax.tree.map(functools.partial(change, name), getattr(q, name)) for name in names
    }
    return dataclasses.replace(q, **changes)


def stored_axis(q: QArray, axis: int) -> int:
    """Return the position that an axis of `q` has in its leaves."""
    check_has_axis(q)
    return q._axes[axis] + q.ndim


def check_has_axis(q: QArray) -> None:
    """Refuse a tensor unless it shows its quantized axis, as exactly one axis."""
    if q._scalar:
        raise ValueError("each value of this QArray was quantized alone; dequantize it first")
    check_one_axis(q)


def tile_rows(q: QArray) -> int:
    """Count the stored rows that share a tile's scale."""
    return q.scheme.block[0] if isinstance(q.scheme.block, tuple) and q.data.ndim > 1 else 1


def by_row(q: QArray) -> QArray:
    """Repeat the scale of a tile or a tensor for each of its rows. The values stay."""
    block = q.scheme.block
    rows = q.data.shape[:-1]
    height = tile_rows(q)
    if block != "tensor" and not isinstance(block, tuple):
        return q

    def repeated(_: str, leaf: jax.Array) -> jax.Array:
        if height > 1 and leaf.shape[-2] != rows[-1]:
            leaf = leaf.repeat(height, -2)[..., : rows[-1], :]
        return jnp.broadcast_to(leaf, (*rows, leaf.shape[-1]))

    scheme = get_scheme(q.scheme, block=block[1] if isinstance(block, tuple) else "channel")
    return dataclasses.replace(changed(q, PER_BLOCK, repeated), scheme=scheme)


def settled(q: QArray) -> QArray:
    """Change a per-tensor scheme to a per-row one, if a matrix has come to hold several scales."""
    several = q._scale is not None and q.data.ndim > 1 and q._scale.shape[-2] > 1
    return by_row(q) if q.scheme.block == "tensor" and several else q


def with_leading(q: QArray, name: str, leaf: jax.Array, count: int) -> jax.Array:
    """Broadcast one of the `PER_TENSOR` leaves, so that it has at least `count` leading axes."""
    has = leaf.ndim - PER_TENSOR[name]
    if has >= count:
        return leaf
    leaf = jnp.expand_dims(leaf, range(has, count))
    return jnp.broadcast_to(leaf, (*q.data.shape[:count], *leaf.shape[count:]))


def with_quantized_axis(q: QArray, axis: int) -> QArray:
    """Show the free axes in their stored order, and the quantized one at `axis`."""
    axes = list(range(-q.data.ndim, -1))
    axes.insert(axis, -1)
    return q._transposed(axes)


def reshaped(q: QArray, wanted: Sequence[int]) -> QArray:
    """Implement `QArray.reshape`."""
    shape = np.broadcast_to(False, q.shape).reshape(tuple(wanted)).shape
    given = q.shape
    if shape == given:
        return q
    q = merged(q)
    check_has_axis(q)
    axis = q.axis + q.ndim
    # The quantized axis must become a run of new axes, with as many values before it as now.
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
    q = _in_order(q)
    free = shape[:start] + shape[stop:]
    old = q.data.shape[:-1]
    if isinstance(q.scheme.block, tuple) and free[-1:] != old[-1:]:
        q = by_row(q)

    def regrouped(leaf: jax.Array, leading: int) -> jax.Array:
        """Reshape a leaf that differs along its `leading` axes, to as few new ones as it can."""
        shared = max(math.prod(old[leading:]), 1)
        own = leaf.shape[leading:]
        kept = next(n for n in range(len(free) + 1) if shared % max(math.prod(free[n:]), 1) == 0)
        copies = shared // max(math.prod(free[kept:]), 1)
        return leaf.reshape(-1, *own).repeat(copies, 0).reshape(*free[:kept], *own)

    def per_tensor(name: str, leaf: jax.Array) -> jax.Array:
        leading = leaf.ndim - PER_TENSOR[name]
        return regrouped(leaf, leading) if leading else leaf

    def per_block(_: str, leaf: jax.Array) -> jax.Array:
        if q.scheme.block != "tensor":
            rows = leaf.shape[-2:-1] if isinstance(q.scheme.block, tuple) else free[-1:]
            return leaf.reshape(*free[:-1], *rows, leaf.shape[-1])
        leading = max((i + 1 for i, size in enumerate(leaf.shape[:-1]) if size > 1), default=0)
        each = jnp.broadcast_to(leaf, (*old[:leading], *leaf.shape[leading:]))
        each = regrouped(each.reshape(*old[:leading], leaf.shape[-1]), leading)
        return jnp.expand_dims(each, range(each.ndim - 1, len(free)))

    q = changed(q, PER_TENSOR, per_tensor)
    q = changed(q, PER_BLOCK, per_block)
    q = dataclasses.replace(q, data=q.data.reshape(*free, q.data.shape[-1]))
    q = settled(with_quantized_axis(q, start))
    return spanning(q, shape[start:stop])


def _in_order(q: QArray) -> QArray:
    """Transpose the leaves, so that the free axes are stored in the order in which they appear."""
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
    """Permute the axes. `order` counts the axes that blocks run over as one."""
    plain = merged(q)
    return spanning(plain._transposed([plain._axes[axis] for axis in order]), q._span)


def quantized_axes(q: QArray) -> range:
    """Return the positions of the one or more axes that blocks run over."""
    last = q.axis + q.ndim
    return range(last + 1 - max(len(q._span), 1), last + 1)
