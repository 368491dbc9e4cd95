"""Integers of up to 53 bits in two int32 words, since JAX may have no 64-bit types."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats import FloatFormat
from numfmt.formats.bits import INFINITY, SIGN, from_bits, to_bits
from numfmt.formats.rounding import Rounding

# This leaves the low word room for the carries of 511 additions.
_LOW_BITS = 22
# A float32's significand, and two more bits that decide its rounding.
_ROUNDED_BITS = 26


class Fixed(NamedTuple):
    """The integer `high * 2**22 + low`. Either word may have either sign."""

    high: jax.Array
    low: jax.Array


def truncated(x: jax.Array) -> Fixed:
    """Convert finite float32 values, toward zero."""
    high = jnp.trunc(x * 2.0**-_LOW_BITS)
    low = x - high * 2.0**_LOW_BITS
    return Fixed(high.astype(jnp.int32), low.astype(jnp.int32))


def add(a: Fixed, b: Fixed) -> Fixed:
    """Add, and leave the carry in the low word."""
    return Fixed(a.high + b.high, a.low + b.low)


def shifted_right(x: Fixed, distance: jax.Array) -> Fixed:
    """Divide by `2**distance`, and round down."""
    high, low = _carried(x)
    near = jnp.minimum(distance, _LOW_BITS)
    low = (_low_bits(high, near) << (_LOW_BITS - near)) | (low >> near)
    high >>= near
    # Past the width of the low word, all that remains fits in it.
    further = jnp.minimum(distance - near, 31)
    whole = ((high << _LOW_BITS) + low) >> further
    is_far = further > 0
    return Fixed(jnp.where(is_far, 0, high), jnp.where(is_far, whole, low))


def rounded_down(x: Fixed, places: jax.Array | int) -> Fixed:
    """Round down to a multiple of `2**places`, where `places` is at most 52."""
    high, low = _carried(x)
    low -= _low_bits(low, jnp.clip(places, 0, _LOW_BITS))
    high -= _low_bits(high, jnp.clip(places - _LOW_BITS, 0, 30))
    return Fixed(high, low)


def bit_length(x: Fixed) -> jax.Array:
    """Count the bits of the magnitude."""
    high, low = _magnitude(x)
    return jnp.where(high > 0, 32 + _LOW_BITS - lax.clz(high), 32 - lax.clz(low))


def to_float(x: Fixed, last_place: jax.Array, fmt: FloatFormat, rounding: Rounding) -> jax.Array:
    """Round `x * 2**last_place` to a format, as float32. Overflow is infinite in every mode."""
    is_negative = _carried(x).high < 0
    length = bit_length(x)
    place = jnp.maximum(last_place + length - 1, fmt.min_exponent) - fmt.mantissa_bits
    place = jnp.maximum(place, last_place)

    # One word holds the leading bits, and its last bit says whether any other was set.
    magnitude = _magnitude(x)
    excess = jnp.maximum(length - _ROUNDED_BITS, 0)
    high, low = shifted_right(magnitude, excess)
    leading = rounded_down(magnitude, excess)
    is_inexact = (leading.high != magnitude.high) | (leading.low != magnitude.low)
    word = ((high << _LOW_BITS) + low) | is_inexact.astype(jnp.int32)

    shift = jnp.minimum(place - last_place - excess, _ROUNDED_BITS + 2)
    kept = (word + _increment(word, shift, is_negative, rounding)) >> shift
    bits = _float_bits(kept, place, fmt)
    return from_bits(jnp.where(is_negative, bits | SIGN, bits))


def _increment(
    word: jax.Array, shift: jax.Array, is_negative: jax.Array, rounding: Rounding
) -> jax.Array | int:
    """Return what to add to a magnitude, so that a shift to the right rounds it."""
    dropped = (1 << shift) - 1
    if rounding == "nearest_even":
        return (dropped + ((word >> shift) & 1)) >> 1
    if rounding == "nearest_away":
        return dropped - (dropped >> 1)
    if rounding == "toward_zero":
        return 0
    return jnp.where(is_negative == (rounding == "down"), dropped, 0)


def _float_bits(whole: jax.Array, place: jax.Array, fmt: FloatFormat) -> jax.Array:
    """Return the float32 bits of `whole * 2**place`, or of infinity past the format's range."""
    exponent = place + 31 - lax.clz(whole)
    normal = to_bits(whole.astype(jnp.float32)) + (place << 23).astype(jnp.uint32)
    subnormal = (whole << jnp.clip(place + 149, 0, 31)).astype(jnp.uint32)
    max_exponent = (fmt.max_code >> fmt.mantissa_bits) - fmt.bias
    bits = jnp.where(exponent < -126, subnormal, normal)
    bits = jnp.where(exponent > max_exponent, INFINITY, bits)
    return jnp.where(whole == 0, 0, bits)


def _carried(x: Fixed) -> Fixed:
    """Move the carry to the high word, which then has the sign."""
    return Fixed(x.high + (x.low >> _LOW_BITS), _low_bits(x.low, _LOW_BITS))


def _magnitude(x: Fixed) -> Fixed:
    high, low = _carried(x)
    sign = jnp.where(high < 0, -1, 1)
    return _carried(Fixed(sign * high, sign * low))


def _low_bits(word: jax.Array, count: jax.Array | int) -> jax.Array:
    return word & ((1 << count) - 1)
