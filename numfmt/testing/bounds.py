"""The most that rounding may move each value, in float64, from a definition alone.

Nothing here calls the code that rounds, so a fault there cannot hide in its own bound.
"""

import numpy as np

from numfmt.formats import FloatFormat, Format, PositFormat, TableFormat
from numfmt.formats.registry import E8M0
from numfmt.quant import Scheme
from numfmt.quant.blocks import block_shape
from numfmt.quant.scale_codes import largest_scale
from numfmt.quant.scheme import is_fitted
from numfmt.testing import grids

_TINY, _HUGE = 2.0**-126, float(np.finfo(np.float32).max)
_ALMOST = 1 - 2.0**-20  # more than float32's roundings take off


def scheme_bound(x: np.ndarray, scheme: Scheme, steps: float) -> np.ndarray:
    """For finite `x` with blocks along its last axis, under the absmax or the ceil rule."""
    element = scheme.element
    if is_fitted(scheme):
        raise ValueError(f"the scales of {scheme.name} are found by trial, and have no bound here")
    extent, levels = _extent_and_levels(x, scheme)
    least, greatest = scale_range(x, scheme)
    if scheme.symmetric:
        clipped = np.maximum(x - scheme.range[1] * least, scheme.range[0] * least - x)
    else:  # the zero point is rounded too, and a step past float32 is not taken
        clipped = greatest / 2 + extent - levels * least
        clipped = np.where(np.abs(x) + greatest > _HUGE, np.maximum(clipped, greatest), clipped)
    if isinstance(element, FloatFormat):
        is_gradual = element.subnormals and not element.flush_to_zero
        nearest_zero = element.smallest * (1 if is_gradual else 2)
        spacing = np.maximum(np.abs(x) * 2.0**-element.mantissa_bits, nearest_zero * greatest)
    elif isinstance(element, TableFormat):
        spacing = np.diff(element.values).max() * greatest
    elif isinstance(element, PositFormat):  # whose ties are not midway
        spacing = 2 * np.diff(grids.listed(element)).max() * greatest
    else:
        spacing = element.smallest * greatest
    bound = np.maximum(steps * spacing, clipped)
    return bound + 2.0**-21 * (np.abs(x) + bound) + _TINY  # float32 rounds, and may flush


def _extent_and_levels(x: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, float]:
    """What each block must cover, and in how many steps."""
    if scheme.symmetric:
        return per_block(np.maximum, np.abs(x), scheme), scheme.range[1]
    above, below = (per_block(np.maximum, side.clip(0), scheme) for side in (x, -x))
    return above + below, scheme.element.max - scheme.element.min


def tensor_scale(x: np.ndarray, scheme: Scheme) -> float:
    """The one that maps the largest block's scale to the top of its format; 1 if there is none."""
    if not scheme.two_level:
        return 1.0
    assert scheme.scale_format is not None
    extent, levels = _extent_and_levels(x, scheme)
    top = largest_scale(scheme.scale_format) / (2 if scheme.scale == "search" else 1)
    least = _TINY * (1 if levels >= 1 else 2 / levels) * (1 if top >= 1 else 2 / top)
    widest = max(-scheme.range[0], scheme.range[1], 1)
    most = _HUGE / max(widest * scheme.scale_format.smallest, 1) * (1 - 2.0**-21)
    return min(max(extent.max() / levels / top, least), most)


def scale_range(x: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """Where each stored scale must lie, times the tensor scale."""
    fmt = scheme.scale_format
    assert fmt is not None
    extent, levels = _extent_and_levels(x, scheme)
    ideal, tensor = extent / levels, tensor_scale(x, scheme)
    widest = max(-scheme.range[0], scheme.range[1], 2)
    if not isinstance(fmt, FloatFormat):
        least, greatest = _storable_around(ideal / tensor, fmt, 4 * _TINY / tensor)
        finite = grids.neighbours(np.array(_HUGE / widest / max(tensor, 1) * _ALMOST), fmt)[0]
        return np.minimum(least, finite.clip(0)) * tensor, greatest * tensor
    relative = max(2.0**-fmt.mantissa_bits, 2.0**-21)
    spacing = np.maximum(ideal * relative, max(fmt.smallest * tensor, 4 * _TINY))
    least = np.maximum(ideal - spacing, 0)
    if fmt == E8M0:  # the floor rule keeps the largest value in the top binade
        least = ideal * np.frexp(scheme.range[1])[0] if scheme.symmetric else ideal / 2
    most = min(largest_scale(fmt) * tensor, _HUGE / widest / (1 + relative))
    return np.minimum(least, most), ideal + spacing


def _storable_around(scale: np.ndarray, fmt: Format, floor: float) -> grids.Interval:
    """The storable scales on each side of `scale`. The greater is not below `floor`."""
    below = grids.neighbours(np.minimum(scale * _ALMOST, largest_scale(fmt)), fmt)[0]
    above = grids.neighbours(np.maximum(scale / _ALMOST, max(floor, fmt.smallest)), fmt)[1]
    return below.clip(0), above


def per_block(combine: np.ufunc, x: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Each value replaced by its block's, combined."""
    for axis, extent in enumerate(block_shape(scheme.block, x.shape)):
        index = np.arange(x.shape[axis])
        x = combine.reduceat(x, index[::extent], axis).take(index // extent, axis)
    return x
