"""Correctly rounded float32 division on every backend. One unit in the last place flips ties."""

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.bits import MAGNITUDE, from_bits, to_bits


def divide(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """`a / b` for positive `b`."""
    # XLA multiplies by the reciprocal of a constant or broadcast divisor. One that takes its sign
    # from `a` is neither, and unlike an optimization barrier it is never written to memory.
    divisor = jnp.copysign(jnp.asarray(b, jnp.float32), a)
    return lax.platform_dependent(
        jnp.abs(a), divisor, cpu=lax.div, default=lambda a, b: corrected(a / b, a, b)
    )


def corrected(estimate: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Repair a quotient that is up to two units off in the last place, as a GPU's may be."""
    sizes = [(to_bits(x) & MAGNITUDE).astype(jnp.int32) for x in (estimate, a, b)]
    normal = [(size >= 1 << 23) & (size < 255 << 23) for size in sizes]
    top, bottom = (size & 0x7F_FFFF | 1 << 23 for size in sizes[1:])
    borrow = (top < bottom).astype(jnp.int32)
    exponent = (sizes[1] >> 23) - (sizes[2] >> 23) + 127 - borrow
    significand = sizes[0] - (exponent - 1 << 23)
    # Both terms overflow, but their difference is small, so it is right modulo 2^32.
    twice_remainder = 2 * ((top << 23 + borrow) - significand * bottom)
    size = sizes[0]
    for odd in 1, 3, 5:
        size += (twice_remainder > odd * bottom).astype(jnp.int32)
        size -= (twice_remainder < -odd * bottom).astype(jnp.int32)
    exact = jnp.copysign(from_bits(size), estimate)
    return jnp.where(normal[0] & normal[1] & normal[2] & (exponent > 0), exact, estimate)
