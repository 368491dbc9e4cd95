"""A format's values, and those that a rounding mode may pick, in float64 from the definition alone.

Nothing here calls the code that rounds, so a fault there cannot hide in its own check.
"""

import functools

import numpy as np

from numfmt.formats import FixedFormat, FloatFormat, Format, IntFormat, PositFormat, TableFormat
from numfmt.formats.rounding import Rounding

Interval = tuple[np.ndarray, np.ndarray]


def spacing(x: np.ndarray, fmt: FloatFormat | IntFormat | FixedFormat) -> np.ndarray:
    """The distance between the values around `x`, if the format's range had no upper end."""
    if not isinstance(fmt, FloatFormat):
        return np.full_like(x, fmt.smallest)
    exponent = np.frexp(np.maximum(np.abs(x), 2.0**fmt.min_exponent))[1] - 1
    return np.ldexp(1.0, exponent - fmt.mantissa_bits)


def neighbours(x: np.ndarray, fmt: Format) -> Interval:
    """The values below and above `x`. Both are `x` if it is a value, or the end that it is past."""
    below, above = _before_flushing(x, fmt)
    return _flushed(below, fmt), _flushed(above, fmt)


def allowed(x: np.ndarray, fmt: Format, rounding: Rounding) -> Interval:
    """The least and the greatest value that `x` may round to. Only stochastic rounding has two."""
    if rounding == "stochastic":
        return neighbours(x, fmt)
    below, above = _before_flushing(x, fmt)
    middle = _tie(below, above, fmt)
    if rounding == "nearest_even":
        is_like_e8m0 = isinstance(fmt, FloatFormat) and not (fmt.subnormals or fmt.mantissa_bits)
        # There every significand is 1, so as in ml_dtypes a tie goes away from zero.
        tie_goes_up = below > 0 if is_like_e8m0 else _has_even_code(above, fmt)
        goes_up = (x > middle) | ((x == middle) & tie_goes_up)
    elif rounding == "nearest_away":
        goes_up = (x > middle) | ((x == middle) & (middle > 0))
    elif rounding == "toward_zero":
        goes_up = middle <= 0
    elif rounding == "odd":
        goes_up = ~_has_even_code(above, fmt)
    else:
        goes_up = np.full(x.shape, rounding == "up")
    chosen = _flushed(np.where(goes_up, above, below), fmt)
    return chosen, chosen


def holds(x: np.ndarray, fmt: Format, tolerance: np.ndarray | float) -> np.ndarray:
    """Whether a value of the format lies within `tolerance` of `x`."""
    below, above = neighbours(x, fmt)
    return np.minimum(np.abs(x - below), np.abs(x - above)) <= tolerance


@functools.cache
def listed(fmt: TableFormat | PositFormat) -> np.ndarray:
    """All the values that are numbers, in increasing order."""
    return np.array(fmt.values) if isinstance(fmt, TableFormat) else _posits(fmt.bits, fmt.es)


def _before_flushing(x: np.ndarray, fmt: Format) -> Interval:
    """The `neighbours` of `x`, if the format kept its subnormals."""
    x = np.clip(x, fmt.min, fmt.max)
    if isinstance(fmt, PositFormat):  # only zero rounds to zero
        x = np.sign(x) * np.maximum(np.abs(x), fmt.smallest)
    if isinstance(fmt, TableFormat | PositFormat):
        values = listed(fmt)
        below = np.searchsorted(values, x, "right") - 1
        above = np.searchsorted(values, x, "left")
        return values.take(below, mode="clip"), values.take(above, mode="clip")
    if isinstance(fmt, FloatFormat) and not fmt.subnormals:  # with no zero, each sign has two ends
        x = np.copysign(np.maximum(np.abs(x), fmt.smallest), x)
    step = spacing(x, fmt)
    return np.floor(x / step) * step, np.ceil(x / step) * step


def _flushed(values: np.ndarray, fmt: Format) -> np.ndarray:
    flushes = isinstance(fmt, FloatFormat) and fmt.flush_to_zero
    return np.where(np.abs(values) < fmt.smallest, 0 * values, values) if flushes else values


def _tie(below: np.ndarray, above: np.ndarray, fmt: Format) -> np.ndarray:
    """Where rounding to nearest turns. For a posit, that is at the posit with one more bit."""
    if not isinstance(fmt, PositFormat):
        return (below + above) / 2
    finer = _posits(fmt.bits + 1, fmt.es)
    return finer.take(np.searchsorted(finer, below, "right"), mode="clip")


def _has_even_code(values: np.ndarray, fmt: Format) -> np.ndarray:
    if isinstance(fmt, TableFormat):
        return np.searchsorted(listed(fmt), values) % 2 == 0
    if isinstance(fmt, PositFormat):  # the list begins after NaR, whose code is even
        return np.searchsorted(listed(fmt), values) % 2 == 1
    if not isinstance(fmt, FloatFormat) or fmt.mantissa_bits:
        return values / spacing(values, fmt) % 2 == 0
    binades_above_least = np.frexp(np.abs(values))[1] - 1 - fmt.min_exponent
    return (values == 0) | ((binades_above_least + fmt.subnormals) % 2 == 0)


@functools.cache
def _posits(bits: int, es: int) -> np.ndarray:
    """The posits in increasing order. Each regime's codes share `2**es` binades equally."""
    by_regime = []
    for regime in range(2 - bits, bits - 1):
        length = regime + 2 if regime >= 0 else 1 - regime
        count = 2 ** max(bits - 1 - length, 0)
        fraction, exponent = np.modf(np.arange(count) / count * 2**es)
        by_regime.append((1 + fraction) * 2.0 ** (regime * 2**es + exponent))
    positive = np.concatenate(by_regime)
    return np.concatenate([-positive[::-1], [0], positive])
