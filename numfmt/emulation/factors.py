"""Floats as a significand and an exponent, so that no product leaves float32's range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.bits import INFINITY, MAGNITUDE, SIGN, from_bits, to_bits

# The exponent of a zero, which is so low that its products take no part in an alignment.
OF_ZERO = -4096


class Factors(NamedTuple):
    """The values `significand * 2**exponent`. Infinity and NaN are their own significands."""

    significand: jax.Array  # float32
    exponent: jax.Array  # int32


def split(x: jax.Array, min_exponent: int = -126) -> Factors:
    """Split float32 values as a format stores them: subnormals have its least exponent."""
    magnitude = to_bits(x) & MAGNITUDE
    field = jnp.maximum(magnitude >> 23, 1)
    whole = magnitude - ((field - 1) << 23)
    last_place = field.astype(jnp.int32) - 150
    leading_place = last_place + 31 - lax.clz(whole).astype(jnp.int32)
    exponent = jnp.maximum(leading_place, min_exponent)
    unsigned = whole.astype(jnp.float32) * power_of_two(last_place - exponent)
    significand = from_bits(to_bits(unsigned) | (to_bits(x) & SIGN))

    is_finite = magnitude < INFINITY
    exponent = jnp.where(magnitude == 0, OF_ZERO, jnp.where(is_finite, exponent, 0))
    return Factors(jnp.where(is_finite, significand, x), exponent)


def times(a: Factors, b: Factors) -> Factors:
    """Multiply, with no normalization. It is exact if the significands have 24 bits in all."""
    exponent = jnp.maximum(a.exponent + b.exponent, OF_ZERO)
    return Factors(a.significand * b.significand, exponent)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Compute `2**exponent`, or the nearest power that is a normal float32."""
    return from_bits((jnp.clip(exponent, -126, 127) + 127) << 23)
