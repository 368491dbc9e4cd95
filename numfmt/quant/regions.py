"""What an index selects, as windows of one size, and how to read and write those in a leaf.

Integers and slices select one window. Arrays of indices select a window for each of their entries.
The contents of all the windows form an array of `[count, *sizes]`.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats.packing import pack, packed_length, unpack
from numfmt.quant.indexing import DynamicSlice, is_picking, spelled_out
from numfmt.quant.platforms import is_traced

Mode = str | lax.GatherScatterMode | None


@dataclasses.dataclass(frozen=True)
class Windows:
    """Windows of one size, which all lie inside an array.

    Attributes:
      shape: that of the array.
      sizes: that of each window.
      starts: for each axis, one integer for all the windows, or an array of `[count]`.
      kept: for each window, whether it is written. This is a NumPy array unless it is traced.
      multiple: a number that is known to divide each start along the last axis.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[Any, ...]
    kept: Any
    multiple: int = 1

    @property
    def count(self) -> int:
        """The number of windows."""
        return len(self.kept)

    def cover(self, first_axis: int) -> bool:
        """Say whether each window spans the array, along this axis and all later ones."""
        return self.sizes[first_axis:] == self.shape[first_axis:]

    def in_blocks(self, extents: Sequence[int]) -> "Windows":
        """Find the same windows in an array that has one entry for each block."""

        def counted(lengths: Sequence[int]) -> tuple[int, ...]:
            return tuple(-(-n // extent) for n, extent in zip(lengths, extents, strict=True))

        starts = tuple(start // extent for start, extent in zip(self.starts, extents, strict=True))
        multiple = 1 if self.multiple % extents[-1] else self.multiple // extents[-1]
        return Windows(counted(self.shape), counted(self.sizes), starts, self.kept, multiple)

    def read(self, leaf: jax.Array) -> jax.Array:
        """Gather the contents of the windows."""
        axes, indices = self._indices()
        numbers = lax.GatherDimensionNumbers(tuple(range(1, leaf.ndim + 1)), (), axes)
        return lax.gather(leaf, indices, numbers, self.sizes, mode="clip")

    def written(self, leaf: jax.Array, contents: jax.Array) -> jax.Array:
        """Replace the contents of the windows that are kept."""
        moved_as = _moved_as(leaf.dtype)
        if self.count > 1:
            axes, indices = self._indices()
            indices = jnp.where(self.kept[:, None], indices, -1)
            numbers = lax.ScatterDimensionNumbers(tuple(range(1, leaf.ndim + 1)), (), axes)
            new = contents.view(moved_as)
            updated = lax.scatter(leaf.view(moved_as), indices, new, numbers, mode="drop")
            return updated.view(leaf.dtype)

        starts = [jnp.asarray(start, jnp.int32).reshape(()) for start in self.starts]
        new = contents[0].view(moved_as)
        if is_traced(self.kept):
            old = lax.dynamic_slice(leaf, starts, self.sizes, allow_negative_indices=False)
            # If XLA fused this read with the write, it would copy the leaf.
            new = lax.optimization_barrier(jnp.where(self.kept[0], new, old.view(moved_as)))
        elif not self.kept[0]:
            return leaf
        updated = lax.dynamic_update_slice(
            leaf.view(moved_as), new, starts, allow_negative_indices=False
        )
        return updated.view(leaf.dtype)

    def written_codes(self, leaf: jax.Array, contents: jax.Array, bits: int) -> jax.Array:
        """Write as `written` does, where both arrays hold packed codes along their last axis."""
        if bits >= 8:
            return self.written(leaf, contents)
        start = self.starts[-1]
        size = self.sizes[-1]
        is_static = isinstance(start, int)
        starts_on_byte = (start if is_static else self.multiple) * bits % 8 == 0
        ends_on_byte = size * bits % 8 == 0 or (is_static and start + size == self.shape[-1])
        if starts_on_byte and ends_on_byte:
            in_bytes = self._along_last(leaf, start * bits // 8, contents.shape[-1])
            return in_bytes.written(leaf, contents)
        if jnp.ndim(start) and self.count > 1:
            raise ValueError(
                f"{bits}-bit codes share bytes along the quantized axis, so it takes a slice or "
                "one integer"
            )

        # The bytes at each end also hold other codes, so they are read first.
        length = min(packed_length(size, bits) + 1, leaf.shape[-1])
        first_bit = jnp.reshape(start * bits, ())
        first_byte = jnp.minimum(first_bit // 8, leaf.shape[-1] - length)
        in_bytes = self._along_last(leaf, first_byte, length)
        old = unpack(in_bytes.read(leaf), 1)
        new = unpack(contents, 1, length=size * bits)
        both = lax.dynamic_update_slice_in_dim(old, new, first_bit - 8 * first_byte, -1)
        return in_bytes.written(leaf, pack(both, 1))

    def _along_last(self, leaf: jax.Array, start: Any, size: int) -> "Windows":
        return Windows(leaf.shape, (*self.sizes[:-1], size), (*self.starts[:-1], start), self.kept)

    def _indices(self) -> tuple[tuple[int, ...], jax.Array]:
        """Return the axes that need an index, and the windows' starts along them."""
        # An axis with no index can stay sharded.
        partial = [axis for axis, size in enumerate(self.sizes) if size != self.shape[axis]]
        axes = tuple(partial) or (len(self.shape) - 1,)
        columns = [jnp.full(self.count, self.starts[axis], jnp.int32) for axis in axes]
        return axes, jnp.stack(columns, -1)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The windows that an index selects, and where their contents appear in `array[index]`.

    Attributes:
      windows: with the array's own order of axes.
      shape: that of `array[index]`.
      counting: the axes of `array[index]` that run over the windows.
      places: for each of the array's axes, the one of `array[index]` that runs along a window, or
        None if the index picks single entries there.
    """

    windows: Windows
    shape: tuple[int, ...]
    counting: tuple[int, ...]
    places: tuple[int | None, ...]

    def as_contents(self, values: jax.Array, sizes: Sequence[int]) -> jax.Array:
        """Broadcast values that are laid out as `array[index]`, and arrange them as windows.

        The windows have these `sizes`, which are smaller than their own for a leaf of scales.
        """
        shape = list(self.shape)
        for place, size in zip(self.places, sizes, strict=True):
            if place is not None:
                shape[place] = size
        others = [axis for axis in range(len(shape)) if axis not in self.counting]
        values = jnp.broadcast_to(values, shape).transpose([*self.counting, *others])
        return values.reshape(self.windows.count, *sizes)


def selected(index: Any, shape: tuple[int, ...], mode: Mode, unique_indices: bool) -> Selection:
    """Read an index as `jax.Array.at[index].set` does."""
    clips = _clips(mode)
    given = _without_masks(index if isinstance(index, tuple) else (index,), shape)
    items = spelled_out(given, shape)
    picked_shape = np.broadcast_shapes(*(np.shape(item) for item in items if is_picking(item)))
    picked_at = _place_of_picks(given, items)

    result: list[int] = []
    counting: list[int] = []
    places: list[int | None] = []
    sizes: list[int] = []
    # An array of starts has the place, in the result, of its own last axis.
    starts: list[tuple[Any, int]] = []
    picks_end = 0
    for position, item in enumerate(items):
        if position == picked_at:
            counting.extend(range(len(result), len(result) + len(picked_shape)))
            result.extend(picked_shape)
            picks_end = len(result)
        if item is None:
            result.append(1)
            continue
        length = shape[len(sizes)]
        if is_picking(item):
            starts.append((_from_start(item, length), picks_end))
            sizes.append(1)
            places.append(None)
            continue
        start, size, step = _as_range(item, length)
        result.append(size)
        if step == 1 or size <= 1:
            starts.append((start, 0))
            sizes.append(size)
            places.append(len(result) - 1)
        else:
            counting.append(len(result) - 1)
            starts.append((start + step * np.arange(size), len(result)))
            sizes.append(1)
            places.append(None)

    def for_each_window(start: Any, end: int) -> Any:
        if not np.ndim(start):
            return start
        later = sum(axis >= end for axis in counting)
        start = start.reshape(*start.shape, *[1] * later)
        return _numpy_for(start).broadcast_to(start, [result[axis] for axis in counting]).ravel()

    count = math.prod(result[axis] for axis in counting)
    flat_starts = [for_each_window(*each) for each in starts]
    windows = _inside(shape, tuple(sizes), flat_starts, count, clips)
    if count > 1 and not unique_indices:
        windows = _without_repeats(windows)
    return Selection(windows, tuple(result), tuple(counting), tuple(places))


def _moved_as(dtype: np.dtype) -> np.dtype:
    """Choose integers for the floats that XLA on a CPU would widen, which changes their NaNs."""
    widens_bf16 = jax.__version_info__ < (0, 11)
    if dtype.itemsize == 1 or (dtype == jnp.bfloat16 and widens_bf16):
        return np.dtype(f"u{dtype.itemsize}")
    return dtype


def _clips(mode: Mode) -> bool:
    """Say whether a window that is out of bounds moves inside. If not, it is dropped."""
    modes = lax.GatherScatterMode
    parsed = modes.from_any(mode)
    if parsed not in (modes.CLIP, modes.FILL_OR_DROP, modes.PROMISE_IN_BOUNDS):
        raise ValueError(f"mode must be drop, clip or promise_in_bounds, not {mode!r}")
    return parsed == modes.CLIP


def _without_masks(index: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Replace each boolean mask with the indices of its true entries."""
    items: list[Any] = []
    masks: dict[int, tuple[int, ...]] = {}
    for item in index:
        is_known_array = is_picking(item) and not is_traced(item) and np.ndim(item) > 0
        if is_known_array and np.asarray(item).dtype == bool:
            masks[len(items)] = np.shape(item)
            items.extend(np.nonzero(np.asarray(item)))
        else:
            items.append(item)
    skipped = len(shape) - sum(item is not None and item is not ... for item in items)
    for position, mask_shape in masks.items():
        axis = sum(skipped if item is ... else item is not None for item in items[:position])
        if shape[axis : axis + len(mask_shape)] != mask_shape:
            raise IndexError(f"a mask of shape {mask_shape} does not fit axis {axis} of {shape}")
    return tuple(items)


def _place_of_picks(given: Sequence[Any], items: Sequence[Any]) -> int:
    """Find the item in whose place the axes of the index arrays appear.

    In NumPy's rule, they come first unless all integers and arrays are next to each other.
    """
    picking = [position for position, item in enumerate(given) if is_picking(item)]
    if not picking or picking[-1] - picking[0] >= len(picking):
        return 0
    return next(position for position, item in enumerate(items) if is_picking(item))


def _numpy_for(*operands: Any) -> Any:
    """Choose NumPy where it can do the work, so that known indices stay known under `jit`."""
    return jnp if is_traced(operands) else np


def _as_integers(index: Any) -> Any:
    """Convert to a type that holds any position, without wrapping those that are out of bounds."""
    if not is_traced(index):
        return np.asarray(index, np.int64)
    index = jnp.asarray(index)
    if index.dtype.itemsize >= 4 and index.dtype != jnp.int32:
        limits = jnp.iinfo(jnp.int32)
        index = jnp.clip(index, max(limits.min, jnp.iinfo(index.dtype).min), limits.max)
    return index.astype(jnp.int32)


def _from_start(index: Any, length: int) -> Any:
    """Count negative indices from the end of the axis."""
    index = _as_integers(index)
    return _numpy_for(index).where(index < 0, index + length, index)


def _as_range(item: Any, length: int) -> tuple[Any, int, int]:
    """Return the start, the size and the step of a slice."""
    if isinstance(item, DynamicSlice):
        if item.size > length:
            raise IndexError(f"a slice of {item.size} does not fit an axis of length {length}")
        return _as_integers(item.start), int(item.size), item.stride
    if is_traced((item.start, item.stop, item.step)):
        raise IndexError("a slice cannot have traced ends; use jax.ds(start, size)")
    kept = range(length)[item]
    return kept.start, len(kept), kept.step


def _inside(
    shape: tuple[int, ...], sizes: tuple[int, ...], starts: list[Any], count: int, clips: bool
) -> Windows:
    """Move all windows inside the array. Unless `clips`, those that had to move are dropped."""
    kept = np.ones(count, bool)
    moved: list[Any] = []
    for length, size, start in zip(shape, sizes, starts, strict=True):
        inside = _numpy_for(start).clip(start, 0, length - size)
        if not clips:
            kept = kept & (inside == start)
        if size == length:
            inside = 0
        moved.append(inside if is_traced(inside) or np.ndim(inside) else int(inside))
    return Windows(shape, sizes, tuple(moved), kept)


def _without_repeats(windows: Windows) -> Windows:
    """Keep only the last of the windows that coincide.

    A scatter may let any of them win, and so could pair the codes of one with another's scales.
    """
    keys = [start for start in windows.starts if np.ndim(start)] + [windows.kept]
    xp = _numpy_for(*keys)
    keys = [xp.asarray(key, np.int32) for key in keys]
    order = xp.lexsort(keys)  # This sort is stable.
    differs = functools.reduce(xp.logical_or, [xp.diff(key[order]) != 0 for key in keys])
    is_last = xp.append(differs, True)[xp.argsort(order)]
    return dataclasses.replace(windows, kept=windows.kept & is_last)
