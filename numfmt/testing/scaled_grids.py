"""Whether dense values are what a scheme's elements, under some scale, round their originals to.

The scale is not given, so it is recovered: a block's largest value is an element times the scale,
and each element in turn is tried. Everything is in float64, with blocks along the last axis.
"""

import numpy as np

from numfmt.formats import FloatFormat, Format, IntFormat, TableFormat
from numfmt.formats.rounding import Rounding
from numfmt.quant import Scheme
from numfmt.testing import bounds, grids

_FLOAT32 = 2.0**-21  # a few roundings of the scale and of the product
# Whole numbers up to 2^10, of both signs, are the values of this float.
_INTEGERS = FloatFormat(1, 9, bias=-8, specials="finite")


def unexplained(
    values: np.ndarray, x: np.ndarray, scheme: Scheme, rounding: Rounding, storage: np.ndarray
) -> np.ndarray:
    """The values that are wrong under the scale that explains most of their block.

    `storage` is how far a narrow dtype may have moved each value.
    """
    least, greatest = bounds.scale_range(x, scheme)
    if scheme.scale == "search":
        # It tries from a third of the usual scale to twice that, or to eight subnormals further.
        assert scheme.scale_format is not None
        least_scale = scheme.scale_format.smallest * bounds.tensor_scale(x, scheme)
        least, greatest = least / 4, greatest * 4 + 8 * least_scale
    largest = bounds.per_block(np.maximum, np.abs(values), scheme)
    is_positive = bounds.per_block(np.logical_or, values == largest, scheme)
    extreme = np.where(is_positive, largest, -largest)
    # Subnormals are flushed on the way, so nothing can be said of a block that may hold any.
    settled = greatest * _least_magnitude(scheme) < 2.0**-120
    precision = _FLOAT32 + bounds.per_block(np.maximum, storage, scheme) / np.maximum(
        largest, 1e-300
    )

    wrong, fewest = ~settled, np.where(settled, 0, np.inf)
    elements = _ScaledElements(scheme)
    element = elements.toward_zero(extreme / np.maximum(least, 1e-300) * (1 + 2 * precision))
    while True:
        scale = np.where(largest == 0, greatest, extreme / np.where(element == 0, np.nan, element))
        tried = (fewest > 0) & (scale > 0) & (scale <= greatest * (1 + 2 * precision))
        if not tried.any():
            return wrong
        scale = np.where(tried, scale, 1)
        steps = values / scale
        tolerance = np.abs(steps) * precision + storage / scale
        faults = ~elements.explain(steps, x, scale, rounding, tolerance, precision)
        faults |= (largest > 0) & ~_is_storable(scale, x, scheme, precision)
        count = bounds.per_block(np.add, faults.astype(float), scheme)
        better = tried & (count < fewest)
        wrong, fewest = np.where(better, faults, wrong), np.where(better, count, fewest)
        following = elements.toward_zero(element * (1 - 2.0**-30))
        settled |= (largest == 0) | (following == element)
        element = np.where(settled, 0, following)
        greatest = np.where(settled, 0, greatest)


class _ScaledElements:
    """The values of `element - zero_point`. With a stored zero point, any whole number may be."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme, element = scheme, scheme.element
        self.low, self.high = scheme.range
        if not scheme.symmetric:
            self.low, self.high = element.min - element.max, element.max - element.min
        self.format: Format = _INTEGERS if isinstance(element, IntFormat) else element

    def toward_zero(self, steps: np.ndarray) -> np.ndarray:
        return grids.allowed(steps.clip(self.low, self.high), self.format, "toward_zero")[0]

    def explain(
        self,
        steps: np.ndarray,
        x: np.ndarray,
        scale: np.ndarray,
        rounding: Rounding,
        tolerance: np.ndarray,
        precision: np.ndarray,
    ) -> np.ndarray:
        """Whether each of `steps` is an element that `x / scale` may round to."""
        low, high = np.asarray(self.low), np.asarray(self.high)
        if not self.scheme.symmetric:  # the zero point is unknown, so the block's ends may clip
            low = bounds.per_block(np.minimum, np.rint(steps), self.scheme)
            high = bounds.per_block(np.maximum, np.rint(steps), self.scheme)
        ideal = x / scale
        flushed = np.where(np.abs(x) < 2.0**-126, np.abs(ideal), 0)
        margin = np.abs(ideal) * precision + flushed + 2.0**-120
        least = grids.allowed(np.clip(ideal - margin, low, high), self.format, rounding)[0]
        greatest = grids.allowed(np.clip(ideal + margin, low, high), self.format, rounding)[1]
        fits = (steps >= least - tolerance) & (steps <= greatest + tolerance)
        if not self.scheme.symmetric:
            fits &= np.maximum(high, 0) - np.minimum(low, 0) <= self.high * (1 + 2 * precision)
        return fits & grids.holds(steps, self.format, tolerance)


def _least_magnitude(scheme: Scheme) -> float:
    element = scheme.element
    return 2.0**-8 if isinstance(element, IntFormat | TableFormat) else element.smallest


def _is_storable(
    scale: np.ndarray, x: np.ndarray, scheme: Scheme, precision: np.ndarray
) -> np.ndarray:
    assert scheme.scale_format is not None
    stored = scale / bounds.tensor_scale(x, scheme)
    return grids.holds(stored, scheme.scale_format, 2 * stored * precision)
