"""A format's values, and those that a rounding mode may pick, in float64 from the definition alone.

Nothing here calls the code that rounds, so a fault there cannot hide in its own check.
"""

import numpy as np

from numfmt.formats import FloatFormat, Format, IntFormat, TableFormat
from numfmt.formats.rounding import Rounding

Interval = tuple[np.ndarray, np.ndarray]


def spacing(x: np.ndarray, fmt: FloatFormat | IntFormat) -> np.ndarray:
    """The distance between the values around `x`, if the format's range had no upper end."""
    if isinstance(fmt, IntFormat):
        return np.ones_like(x)
    exponent = np.frexp(np.maximum(np.abs(x), 2.0**fmt.min_exponent))[1] - 1
    return np.ldexp(1.0, exponent - fmt.mantissa_bits)


def neighbours(x: np.ndarray, fmt: Format) -> Interval:
    """The values below and above `x`. Both are `x` if it is a value, or the end that it is past."""
    x = np.clip(x, fmt.min, fmt.max)
    if isinstance(fmt, TableFormat):
        values = np.array(fmt.values)
        below = np.searchsorted(values, x, "right") - 1
        above = np.searchsorted(values, x, "left")
        return values.take(below, mode="clip"), values.take(above, mode="clip")
    if isinstance(fmt, FloatFormat) and not fmt.subnormals:  # with no zero, each sign has two ends
        x = np.copysign(np.maximum(np.abs(x), fmt.smallest), x)
    step = spacing(x, fmt)
    return np.floor(x / step) * step, np.ceil(x / step) * step


def allowed(x: np.ndarray, fmt: Format, rounding: Rounding) -> Interval:
    """The least and the greatest value that `x` may round to. Only stochastic rounding has two."""
    below, above = neighbours(x, fmt)
    if rounding == "stochastic":
        return below, above
    middle = (below + above) / 2
    if rounding == "nearest_even":
        goes_up = (x > middle) | ((x == middle) & _tie_goes_up(below, above, fmt))
    elif rounding == "nearest_away":
        goes_up = (x > middle) | ((x == middle) & (middle > 0))
    elif rounding == "toward_zero":
        goes_up = middle <= 0
    else:
        goes_up = np.full(x.shape, rounding == "up")
    chosen = np.where(goes_up, above, below)
    return chosen, chosen


def holds(x: np.ndarray, fmt: Format, tolerance: np.ndarray | float) -> np.ndarray:
    """Whether a value of the format lies within `tolerance` of `x`."""
    below, above = neighbours(x, fmt)
    return np.minimum(np.abs(x - below), np.abs(x - above)) <= tolerance


def _tie_goes_up(below: np.ndarray, above: np.ndarray, fmt: Format) -> np.ndarray:
    """Whether `above` has the even code."""
    if isinstance(fmt, TableFormat):
        return np.searchsorted(fmt.values, above) % 2 == 0
    if isinstance(fmt, IntFormat) or fmt.mantissa_bits:
        return above / spacing(above, fmt) % 2 == 0
    if not fmt.subnormals:  # every significand is 1, so as in ml_dtypes a tie goes away from zero
        return below > 0
    code = np.frexp(np.abs(above))[1] - fmt.min_exponent
    return (above == 0) | (code % 2 == 0)
