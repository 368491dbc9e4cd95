"""Rounded values on their way back to a type that is narrower than float32."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from numfmt.formats.posits import posits_around
from numfmt.formats.registry import get_format
from numfmt.formats.types import (
    FixedFormat,
    FloatFormat,
    Format,
    IntFormat,
    PositFormat,
    TableFormat,
)


def is_narrower(dtype: DTypeLike) -> bool:
    """Say whether `dtype` is a float that cannot hold every float32."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and np.dtype(dtype).itemsize < 4


def within_both(values: jax.Array, fmt: Format, dtype: DTypeLike) -> jax.Array:
    """Clamp finite float32 values of `fmt` to the range that `dtype` shares with it.

    Inside that range, a value of `dtype` rounds to one that `dtype` holds. The ends are different:
    float16's largest value rounds up to 65536 in bf16, and fp16's own largest is no bf16.
    """
    if not is_narrower(dtype):
        return values
    held = get_format(np.dtype(dtype))
    assert isinstance(held, FloatFormat)
    high = _largest_of_both(fmt.max, fmt, held) if fmt.max > 0 else math.inf
    low = -_largest_of_both(-fmt.min, fmt, held) if fmt.min < 0 else -math.inf
    if isinstance(fmt, FloatFormat) and 0 < fmt.min < held.smallest:  # it has no zero
        low = held.smallest
    finite = jnp.isfinite(values)
    too_high = finite & (values > high)
    too_low = finite & (values < low)
    return jnp.where(too_high, high, jnp.where(too_low, low, values))


def _largest_of_both(end: float, fmt: Format, held: FloatFormat) -> float:
    """Find the largest magnitude up to `end` that both hold. A table's entries are only rounded."""
    largest = min(end, held.max)
    if isinstance(fmt, TableFormat):
        return largest if end > held.max else math.inf
    if isinstance(fmt, PositFormat):
        return posits_around(largest, fmt)[0] if end > held.max else end
    step = max(_step_at(largest, fmt), _step_at(largest, held))
    return largest // step * step


def _step_at(magnitude: float, fmt: FloatFormat | IntFormat | FixedFormat) -> float:
    """Return the distance between neighbouring values of `fmt` at this magnitude."""
    if not isinstance(fmt, FloatFormat):
        return fmt.smallest
    exponent = max(math.frexp(magnitude)[1] - 1, fmt.min_exponent)
    return math.ldexp(1, exponent - fmt.mantissa_bits)
