"""Sums, products, quotients and roots of float32 values, before any rounding.

Each result is its float32 truncation and the fraction of a last place that was cut off. The work
is done on integers, so subnormals survive, and no compiler can fuse or reorder a step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats.bits import INFINITY, MAGNITUDE, QUIET_NAN, SIGN, from_bits, to_bits

_HIDDEN_BIT = np.uint32(1 << 23)
_HALF = np.uint32(1 << 31)
_ALL = np.uint32(0xFFFF_FFFF)
_ONE = np.uint32(127 << 23)
# XLA's quotient or root may be a few last places off, and each correction moves it by one.
_CORRECTIONS = 4


class Exact(NamedTuple):
    """A real number, closely enough that every rounding of it to float32 or less is decided.

    Attributes:
      bits: those of the number truncated toward zero, as a float32. Past float32's range they are
        those of its largest value.
      fraction: the rest, in units of 2^-32 of the last place. It is zero only if there is none.
    """

    bits: jax.Array
    fraction: jax.Array


def of(x: jax.Array) -> Exact:
    """Return a float32 as it is."""
    return Exact(to_bits(x), jnp.zeros(x.shape, jnp.uint32))


def of_host(x: np.ndarray) -> Exact:
    """Return floats of the host, which may be wider than float32."""
    wide = x.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = wide.astype(np.float32)
        bits = nearest.view(np.uint32) - (abs(nearest) > abs(wide)).astype(np.uint32)
        truncated = bits.view(np.float32).astype(np.float64)
        exponent = np.maximum((bits & MAGNITUDE) >> 23, 1).astype(np.int32)
        fraction = np.ldexp(np.nan_to_num(abs(wide - truncated)), 32 + 150 - exponent)
    whole = np.minimum(np.floor(fraction), _ALL)
    return Exact(jnp.asarray(bits), jnp.asarray(whole.astype(np.uint32) | (whole != fraction)))


def add(a: jax.Array, b: jax.Array, zero_is_negative: bool = False) -> Exact:
    """Add. Opposite values give +0, or -0 with `zero_is_negative`, as rounding down needs."""
    first = to_bits(a)
    second = to_bits(b)
    swapped = (second & MAGNITUDE) > (first & MAGNITUDE)
    larger = jnp.where(swapped, second, first)
    smaller = jnp.where(swapped, first, second)
    exponent, significand = _fields(larger)
    smaller_exponent, smaller_significand = _fields(smaller)
    zeros = jnp.zeros_like(significand)
    aligned, low = shifted_right(smaller_significand, zeros, exponent - smaller_exponent)

    subtracts = (first ^ second) >= SIGN
    borrow = (low != 0).astype(jnp.uint32)
    high = jnp.where(subtracts, significand - aligned - borrow, significand + aligned)
    low = jnp.where(subtracts, -low, low)

    carry = high >> 24
    high, low = (high >> carry), (low >> carry) | (low & carry) | ((high & carry) << 31)
    # Many bits cancel only where the exponents are close, and then the fraction has one bit.
    leading_zeros = lax.clz(high).astype(jnp.int32) - 8
    shift = jnp.minimum(leading_zeros, exponent - 1).astype(jnp.uint32)
    high, low = (high << shift) | (low >> 1 >> (31 - shift)), low << shift
    exponent += carry.astype(jnp.int32) - shift.astype(jnp.int32)

    cancels = subtracts & (high == 0)
    sign = jnp.where(cancels, SIGN if zero_is_negative else 0, larger & SIGN)
    result = _packed(sign, jnp.where(high == 0, 1, exponent), high, low)
    return unless((larger & MAGNITUDE) >= INFINITY, class_of(a) + class_of(b), result)


def multiply(a: jax.Array, b: jax.Array) -> Exact:
    """Multiply."""
    a_exponent, a_significand = _normalized(a)
    b_exponent, b_significand = _normalized(b)
    # The product has 47 or 48 bits. Halves of 12 bits keep each partial product within a word.
    a_high, a_low = a_significand >> 12, a_significand & 0xFFF
    b_high, b_low = b_significand >> 12, b_significand & 0xFFF
    middle = a_high * b_low + a_low * b_high + (a_low * b_low >> 12)
    high = a_high * b_high + (middle >> 12)
    low = (a_significand * b_significand) << 8

    is_short = (high < _HIDDEN_BIT).astype(jnp.uint32)
    high, low = (high << is_short) | (low >> 31 & is_short), low << is_short
    exponent = a_exponent + b_exponent - 126 - is_short.astype(jnp.int32)
    result = denormalized((to_bits(a) ^ to_bits(b)) & SIGN, exponent, high, low)
    return unless(_is_special(a) | _is_special(b), class_of(a) * class_of(b), result)


def divide(a: jax.Array, b: jax.Array) -> Exact:
    """Divide."""
    a_exponent, a_significand = _normalized(a)
    b_exponent, b_significand = _normalized(b)
    borrow = (a_significand < b_significand).astype(jnp.uint32)
    numerator = a_significand << borrow
    estimate = numerator.astype(jnp.float32) / b_significand.astype(jnp.float32) * 2.0**23
    quotient = estimate.astype(jnp.uint32)
    # Both terms overflow, but their difference is small, so it is right modulo 2^32.
    remainder = ((numerator << 23) - quotient * b_significand).astype(jnp.int32)
    divisor = b_significand.astype(jnp.int32)
    for _ in range(_CORRECTIONS):
        step = (remainder >= divisor).astype(jnp.int32) - (remainder < 0).astype(jnp.int32)
        quotient += step.astype(jnp.uint32)
        remainder -= step * divisor

    exponent = a_exponent - b_exponent + 127 - borrow.astype(jnp.int32)
    sign = (to_bits(a) ^ to_bits(b)) & SIGN
    result = denormalized(sign, exponent, quotient, _fraction(remainder, divisor))
    # The reciprocal of a class is exact, so it does not matter how XLA divides.
    return unless(_is_special(a) | _is_special(b), class_of(a) / class_of(b), result)


def sqrt(a: jax.Array) -> Exact:
    """Take the square root."""
    exponent, significand = _normalized(a)
    is_odd = (exponent - 127) & 1
    square = significand << is_odd.astype(jnp.uint32)
    root = jnp.sqrt(square.astype(jnp.float32) * 2.0**23).astype(jnp.uint32)
    remainder = ((square << 23) - root * root).astype(jnp.int32)
    for _ in range(_CORRECTIONS):
        twice = 2 * root.astype(jnp.int32)
        step = (remainder > twice).astype(jnp.int32) - (remainder < 0).astype(jnp.int32)
        remainder -= step * (twice + step)
        root += step.astype(jnp.uint32)

    fraction = _fraction(remainder, 2 * root.astype(jnp.int32) + 1)
    result = _packed(np.uint32(0), ((exponent - 127) >> 1) + 127, root, fraction)
    return unless(_is_special(a) | (to_bits(a) >= SIGN), jnp.sqrt(class_of(a)), result)


def _fields(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Split a float32 into its biased exponent, which is at least 1, and its significand."""
    magnitude = bits & MAGNITUDE
    exponent = jnp.maximum(magnitude >> 23, 1)
    return exponent.astype(jnp.int32), magnitude - ((exponent - 1) << 23)


def _normalized(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Split as `_fields` does, but give a subnormal a full significand and a lower exponent."""
    exponent, significand = _fields(to_bits(x))
    shift = lax.clz(significand) - 8
    return exponent - shift.astype(jnp.int32), significand << shift


def shifted_right(
    high: jax.Array, low: jax.Array, distance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Shift a pair of words. If any set bit falls off the end, the last bit is set."""
    is_far = distance >= 32
    lost = is_far & (low != 0)
    high, low = jnp.where(is_far, 0, high), jnp.where(is_far, high, low)
    shift = jnp.minimum(jnp.where(is_far, distance - 32, distance), 31).astype(jnp.uint32)
    lost |= (low >> shift << shift) != low
    return high >> shift, (low >> shift) | (high << 1 << (31 - shift)) | lost.astype(jnp.uint32)


def _fraction(remainder: jax.Array, divisor: jax.Array) -> jax.Array:
    """Compute `remainder / divisor` to about 22 bits, on the right side of zero and of a half."""
    ratio = remainder.astype(jnp.float32) / divisor.astype(jnp.float32)
    estimate = jnp.minimum(ratio * 2.0**32, 2.0**32 - 256).astype(jnp.uint32)
    # Neither a quotient nor a root of such significands can end in exactly a half.
    below = jnp.clip(estimate, (remainder > 0).astype(jnp.uint32), _HALF - 1)
    return jnp.where(2 * remainder > divisor, jnp.maximum(estimate, _HALF + 1), below)


def denormalized(sign: jax.Array, exponent: jax.Array, high: jax.Array, low: jax.Array) -> Exact:
    """Pack a full significand whose exponent may lie below float32's."""
    high, low = shifted_right(high, low, jnp.maximum(1 - exponent, 0))
    return _packed(sign, jnp.maximum(exponent, 1), high, low)


def _packed(
    sign: jax.Array | np.uint32, exponent: jax.Array, high: jax.Array, low: jax.Array
) -> Exact:
    overflows = exponent > 254
    magnitude = ((exponent - 1).astype(jnp.uint32) << 23) + high
    magnitude = jnp.where(overflows, INFINITY - 1, magnitude)
    return Exact(magnitude | sign, jnp.where(overflows, _ALL, low))


def _is_special(x: jax.Array) -> jax.Array:
    """Mark zeros, infinities and NaNs."""
    return (to_bits(x) & MAGNITUDE) - 1 >= INFINITY - 1


def class_of(x: jax.Array) -> jax.Array:
    """Keep zeros, infinities and NaNs, and turn any other value into 1 with its sign."""
    return jnp.where(_is_special(x), x, from_bits(to_bits(x) & SIGN | _ONE))


def unless(special: jax.Array, value: jax.Array, result: Exact) -> Exact:
    """Take `value` where `special` is set. NaN gets one pattern, since processors differ in it."""
    bits = jnp.where(jnp.isnan(value), QUIET_NAN, to_bits(value))
    return Exact(jnp.where(special, bits, result.bits), jnp.where(special, 0, result.fraction))
