"""A fused multiply-add, before any rounding. Like `exact`, it works on integers."""

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.emulation import exact
from numfmt.emulation.exact import Exact, class_of, denormalized, shifted_right, unless
from numfmt.emulation.factors import OF_ZERO, Factors, split
from numfmt.formats.bits import SIGN, to_bits

# The exponent, and the high and low words of a significand whose leading bit is bit 29 of the high.
_Term = tuple[jax.Array, jax.Array, jax.Array]
_SPARE = 6  # the bits of the high word past a float32's significand


def multiply_add(a: Factors, b: Factors, c: jax.Array, zero_is_negative: bool = False) -> Exact:
    """Compute `a * b + c`. Opposite values give +0, or -0 with `zero_is_negative`."""
    product = exact.multiply(*jnp.broadcast_arrays(a.significand, b.significand))
    addend = split(c, min_exponent=-149)
    first = _term(product, a.exponent + b.exponent)
    second = _term(exact.of(addend.significand), addend.exponent)
    swapped = _is_less(first, second)
    pairs = list(zip(first, second, strict=True))
    exponent, high, low = (jnp.where(swapped, y, x) for x, y in pairs)
    other_exponent, other_high, other_low = (jnp.where(swapped, x, y) for x, y in pairs)
    other_high, other_low = shifted_right(other_high, other_low, exponent - other_exponent)

    subtracts = (product.bits ^ to_bits(c)) >= SIGN
    borrow = (low < other_low).astype(jnp.uint32)
    carry = (low + other_low < low).astype(jnp.uint32)
    high = jnp.where(subtracts, high - other_high - borrow, high + other_high + carry)
    low = jnp.where(subtracts, low - other_low, low + other_low)

    is_zero = (high | low) == 0
    sign = jnp.where(swapped, to_bits(c), product.bits) & SIGN
    sign = jnp.where(subtracts & is_zero, SIGN if zero_is_negative else 0, sign)
    exponent, high, low = _normalized(exponent, high, low)
    result = denormalized(sign, jnp.where(is_zero, 1, exponent + 127), high, low)
    special = a.significand * b.significand + class_of(c)
    return unless(~jnp.isfinite(special), special, result)


def _term(significand: Exact, exponent: jax.Array) -> _Term:
    """Unpack `significand * 2**exponent`, where the significand is zero or a normal float32."""
    field = (significand.bits >> 23) & 0xFF
    whole = jnp.where(field == 0, 0, (significand.bits & 0x7F_FFFF) | (1 << 23))
    high = (whole << _SPARE) | (significand.fraction >> (32 - _SPARE))
    exponent = jnp.where(field == 0, OF_ZERO, exponent + field.astype(jnp.int32) - 127)
    return exponent, high, significand.fraction << _SPARE


def _is_less(a: _Term, b: _Term) -> jax.Array:
    """Compare magnitudes, a word at a time."""
    is_less = a[2] < b[2]
    for word in 1, 0:
        is_less = jnp.where(a[word] == b[word], is_less, a[word] < b[word])
    return is_less


def _normalized(exponent: jax.Array, high: jax.Array, low: jax.Array) -> _Term:
    """Move the leading bit of a sum to bit 23 of the high word, where a float32 has it."""
    is_short = high == 0
    high, low = jnp.where(is_short, low, high), jnp.where(is_short, 0, low)
    shift = jnp.minimum(lax.clz(high), 31)
    high, low = (high << shift) | (low >> 1 >> (31 - shift)), low << shift
    exponent += 8 - _SPARE - shift.astype(jnp.int32) - jnp.where(is_short, 32, 0)
    return exponent, *shifted_right(high, low, jnp.int32(8))
