"""The most that rounding may move each value, in float64, from a definition alone.

Nothing here calls the code that rounds, so a fault there cannot hide in its own bound.
"""

import numpy as np

from numfmt.formats import FloatFormat, Format, TableFormat
from numfmt.formats.registry import E8M0
from numfmt.quant import Scheme
from numfmt.quant.blocks import block_shape
from numfmt.quant.scheme import is_fitted

_TINY, _HUGE = 2.0**-126, float(np.finfo(np.float32).max)


def format_bound(x: np.ndarray, fmt: Format, steps: float) -> np.ndarray:
    """`steps` of the spacing at `x` within the range, and the distance to it outside."""
    inside = np.clip(x, fmt.min, fmt.max)
    return np.where(x == inside, steps * _spacing(inside, fmt), np.abs(x - inside))


def _spacing(x: np.ndarray, fmt: Format) -> np.ndarray:
    if isinstance(fmt, TableFormat):
        below = np.searchsorted(fmt.values, x, "right") - 1
        return np.diff(fmt.values)[below.clip(0, len(fmt.values) - 2)]
    if not isinstance(fmt, FloatFormat):
        return np.ones_like(x)
    exponent = np.frexp(np.maximum(np.abs(x), 2.0**fmt.min_exponent))[1] - 1
    spacing = np.ldexp(1.0, exponent - fmt.mantissa_bits)
    return np.where(fmt.subnormals | (np.abs(x) >= fmt.smallest), spacing, 2 * fmt.smallest)


def scheme_bound(x: np.ndarray, scheme: Scheme, steps: float) -> np.ndarray:
    """For finite `x` with blocks along its last axis, under the absmax or the ceil rule."""
    element = scheme.element
    if is_fitted(scheme):
        raise ValueError(f"the scales of {scheme.name} are found by trial, and have no bound here")
    if scheme.scale_format is None:
        return format_bound(x, element, steps)
    if scheme.symmetric:
        extent, levels = per_block(np.maximum, np.abs(x), scheme), scheme.range[1]
    else:
        extent = np.add(*(per_block(np.maximum, side.clip(0), scheme) for side in (x, -x)))
        levels = element.max - element.min
    least, greatest = _scale_range(extent / levels, scheme, scheme.scale_format)
    if scheme.symmetric:
        clipped = np.maximum(x - scheme.range[1] * least, scheme.range[0] * least - x)
    else:  # the zero point is rounded too, and a step past float32 is not taken
        clipped = greatest / 2 + extent - levels * least
        clipped = np.where(np.abs(x) + greatest > _HUGE, np.maximum(clipped, greatest), clipped)
    if isinstance(element, FloatFormat):
        nearest_zero = element.smallest * (1 if element.subnormals else 2)
        spacing = np.maximum(np.abs(x) * 2.0**-element.mantissa_bits, nearest_zero * greatest)
    elif isinstance(element, TableFormat):
        spacing = np.diff(element.values).max() * greatest
    else:
        spacing = greatest
    bound = np.maximum(steps * spacing, clipped)
    return bound + 2.0**-21 * (np.abs(x) + bound) + _TINY  # float32 rounds, and may flush


def _scale_range(ideal: np.ndarray, scheme: Scheme, fmt: FloatFormat) -> tuple[np.ndarray, ...]:
    """Where each stored scale must lie, times the tensor scale."""
    tensor = 1.0
    if scheme.two_level:
        tensor = ideal.max() / fmt.max * (2 if scheme.scale == "search" else 1)
        tensor = max(tensor, _TINY, 2 * _TINY / scheme.range[1])
    relative = max(2.0**-fmt.mantissa_bits, 2.0**-21)
    spacing = np.maximum(ideal * relative, max(fmt.smallest * tensor, 4 * _TINY))
    least = np.maximum(ideal - spacing, 0)
    if fmt == E8M0:  # the floor rule keeps the largest value in the top binade
        least = ideal * np.frexp(scheme.range[1])[0] if scheme.symmetric else ideal / 2
    finite = _HUGE / max(-scheme.range[0], scheme.range[1], 2) / (1 + relative)
    return np.minimum(least, min(fmt.max * tensor, finite)), ideal + spacing


def per_block(combine: np.ufunc, x: np.ndarray, scheme: Scheme) -> np.ndarray:
    """Each value replaced by its block's, combined."""
    for axis, extent in enumerate(block_shape(scheme.block, x.shape)):
        index = np.arange(x.shape[axis])
        x = combine.reduceat(x, index[::extent], axis).take(index // extent, axis)
    return x
