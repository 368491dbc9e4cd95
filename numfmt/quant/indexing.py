"""`q[index]`: integers, slices, `jax.ds`, None, an ellipsis and at most one array of integers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.quant import shaping
from numfmt.quant.blocks import block_shape
from numfmt.quant.platforms import is_traced
from numfmt.quant.shaping import PER_BLOCK, PER_TENSOR, changed
from numfmt.quant.storage import (
    merged,
    moves_inputs,
    spanning,
    stored_codes,
    stored_zero_codes,
    with_codes,
)

if TYPE_CHECKING:
    from numfmt.quant.qarray import QArray

# JAX exports the function that makes these, but not their class.
DynamicSlice: Any = type(jax.ds(0, 1))


def indexed(q: QArray, index: Any) -> QArray:
    """Implement `q[index]`, one axis at a time."""
    items = spelled_out(index if isinstance(index, tuple) else (index,), q.shape)
    picking = [i for i, item in enumerate(items) if is_picking(item)]
    arrays = sum(jnp.ndim(items[i]) > 0 for i in picking)
    if arrays > 1 or (arrays and picking[-1] - picking[0] >= len(picking)):
        raise IndexError("a QArray takes one array of indices at a time")
    sizes = iter(q.shape)
    shape: list[int] = []
    for item in items:
        shape.extend(_lengths(item, 1 if item is None else next(sizes)))

    quantized = shaping.quantized_axes(q)
    span = q._span
    picks = [item for item in items if item is not None]
    # The last axis goes first, so that those still to come keep their positions.
    for axis, item in reversed(list(enumerate(picks))):
        item = _as_slice_if_static(item, q.shape[axis])
        if isinstance(item, slice) and item.indices(q.shape[axis]) == (0, q.shape[axis], 1):
            continue
        if axis in quantized:
            shaping.check_has_axis(q)
            q = _cut_blocks(q, item)
        else:
            once_merged = axis if axis < quantized[0] else axis - (len(quantized) - 1)
            q = spanning(_taken(merged(q), once_merged, item), span)
    return shaping.settled(shaping.reshaped(q, shape))


def is_picking(item: Any) -> bool:
    """Say whether an item of an index picks single entries, as integers and arrays do."""
    return not (item is None or item is ... or isinstance(item, (slice, DynamicSlice)))


def spelled_out(index: tuple[Any, ...], shape: tuple[int, ...]) -> list[Any]:
    """Check an index, and expand it to an item for each axis, with None for each new one."""
    items = [_as_array(item) if isinstance(item, list | tuple) else item for item in index]
    used = sum(item is not None and item is not ... for item in items)
    if used > len(shape) or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for a QArray of shape {shape}")
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - used)
    for item in filter(is_picking, items):
        if not jnp.issubdtype(jnp.result_type(item), jnp.integer):
            raise IndexError(f"a QArray takes integers and slices, not {jnp.result_type(item)}")
    return items


def _as_array(item: Any) -> Any:
    if is_traced(item):
        return jnp.asarray(item)
    return np.asarray(item) if item else np.zeros(0, np.int32)


def _as_slice_if_static(item: Any, size: int) -> Any:
    """Turn `jax.ds` into a plain slice, if its start is known."""
    if not isinstance(item, DynamicSlice) or is_traced(item):
        return item
    start = int(item.start)
    stop = start + (item.size - 1) * item.stride + 1
    if start < 0 or stop > size:
        raise IndexError(f"{start} to {stop} is outside an axis of length {size}")
    return slice(start, max(start, stop), item.stride)


def _lengths(item: Any, size: int) -> tuple[int, ...]:
    """Return the lengths of the axes that an item puts in the place of an axis of this size."""
    if isinstance(item, int | np.integer) and not -size <= item < size:
        raise IndexError(f"index {item} is outside an axis of length {size}")
    if isinstance(item, slice):
        return (len(range(size)[item]),)
    if isinstance(item, DynamicSlice):
        return (item.size,)
    return (1,) if item is None else jnp.shape(item)


def _taken(q: QArray, axis: int, item: Any) -> QArray:
    """Index one free axis, in every leaf that has it."""
    position = shaping.stored_axis(q, axis)
    size = q.shape[axis]
    of_tiles = None
    if position == q.ndim - 2 and isinstance(q.scheme.block, tuple):
        rows = range(size)[item] if isinstance(item, slice) else None
        height = shaping.tile_rows(q)
        if rows and rows.step == 1 and rows.start % height == 0:
            of_tiles = slice(rows.start // height, -(-rows.stop // height))
        else:
            q = shaping.by_row(q)
    lengths = _lengths(item, size)
    before = (slice(None),) * position

    def taken(name: str, leaf: jax.Array) -> jax.Array:
        leaf = jnp.asarray(leaf)
        if name in PER_TENSOR and leaf.ndim - PER_TENSOR[name] <= position:
            return leaf
        if name in PER_BLOCK and of_tiles is not None:
            return leaf[(*before, of_tiles)]
        if leaf.shape[position] == size:
            return leaf[(*before, item)]
        # The whole axis shares one entry, and so will the axes that take its place.
        return leaf[(*before, np.zeros([min(length, 1) for length in lengths], np.int32))]

    added = len(lengths) - 1
    axes = [each + q.ndim for each in q._axes]
    axes = [each + added if each > position else each for each in axes]
    axes[axis : axis + 1] = range(position, position + len(lengths))
    result = changed(q, ("data", *PER_BLOCK, *PER_TENSOR), taken)
    return result._transposed([each - len(axes) for each in axes])


def _cut_blocks(q: QArray, item: Any) -> QArray:
    """Slice the quantized axis, from the edge of a block."""
    size = q.shape[q.axis]
    length = block_shape(q.scheme.block, (size,))[0]
    kept = range(size)[item] if isinstance(item, slice) else None
    whole = isinstance(q.scheme.block, str)
    if kept is None or not (whole or (kept.step == 1 and kept.start % length == 0) or not kept):
        wanted = "a slice" if whole else f"a slice that starts at a multiple of {length}"
        raise ValueError(
            f"blocks run along axis {q.axis} of {q}, so it takes {wanted}; or dequantize it first"
        )
    if moves_inputs(q):
        raise ValueError(
            f"the blocks along axis {q.axis} of {q} are permuted, rotated or scaled; "
            "dequantize it first"
        )
    blocks = slice(kept.start // length, -(-kept.stop // length))
    blocks = slice(min(len(kept), 1)) if whole or not kept else blocks
    zero = None if q.scheme.symmetric else stored_zero_codes(q)[..., blocks]
    scale = None if q._scale is None else q._scale[..., blocks]
    codes = stored_codes(q)[..., item]
    offset = None if q._offset is None else q._offset[..., blocks]
    return dataclasses.replace(with_codes(q, codes, zero), _scale=scale, _offset=offset)
