"""Correctly rounded float32 division on every backend. One unit in the last place flips ties."""

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.bits import MAGNITUDE, from_bits, to_bits


def divide(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """Compute `a / b`, correctly rounded, for positive `b`."""
    # XLA multiplies by the reciprocal of a constant or broadcast divisor. One that takes its sign
    # from `a` is neither, and unlike an optimization barrier it is never written to memory.
    divisor = jnp.copysign(jnp.asarray(b, jnp.float32), a)
    return lax.platform_dependent(
        jnp.abs(a), divisor, cpu=lax.div, default=lambda a, b: corrected(a / b, a, b)
    )


def corrected(estimate: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Repair a quotient that is up to two units off in the last place, as a GPU's may be."""
    size, a_size, b_size = ((to_bits(x) & MAGNITUDE).astype(jnp.int32) for x in (estimate, a, b))
    all_normal = _is_normal(size) & _is_normal(a_size) & _is_normal(b_size)
    top = (a_size & 0x7F_FFFF) | (1 << 23)
    bottom = (b_size & 0x7F_FFFF) | (1 << 23)
    borrow = (top < bottom).astype(jnp.int32)
    exponent = (a_size >> 23) - (b_size >> 23) + 127 - borrow
    significand = size - ((exponent - 1) << 23)
    # Both terms overflow, but their difference is small, so it is right modulo 2^32.
    twice_remainder = 2 * ((top << (23 + borrow)) - significand * bottom)
    for odd in 1, 3, 5:
        size += (twice_remainder > odd * bottom).astype(jnp.int32)
        size -= (twice_remainder < -odd * bottom).astype(jnp.int32)
    exact = jnp.copysign(from_bits(size), estimate)
    return jnp.where(all_normal & (exponent > 0), exact, estimate)


def _is_normal(magnitude: jax.Array) -> jax.Array:
    return (magnitude >= 1 << 23) & (magnitude < 255 << 23)
