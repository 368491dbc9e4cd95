"""Views of float32 as bits. Integer arithmetic keeps the subnormals that XLA flushes on CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIGN = np.uint32(0x8000_0000)
MAGNITUDE = np.uint32(0x7FFF_FFFF)
INFINITY = np.uint32(0x7F80_0000)
QUIET_NAN = np.uint32(0x7FC0_0000)


def to_bits(x: jax.Array) -> jax.Array:
    """View float32 values as their uint32 bit patterns."""
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: jax.Array) -> jax.Array:
    """View 32-bit patterns as float32 values."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def ordered(bits: jax.Array) -> jax.Array:
    """Turn float32 bits into an int32 that sorts as the float does, with both zeros equal."""
    magnitude = (bits & MAGNITUDE).astype(jnp.int32)
    return jnp.where(bits >= SIGN, -magnitude, magnitude)
