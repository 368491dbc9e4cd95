"""The random words of stochastic rounding, in arithmetic that serves kernels and XLA alike.

A word is a hash of a seed and a counter, so any part of an array can be rounded on its own.
`numfmt/native/csrc/elements.h` computes the same hash.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The first is near 2^32 over the golden ratio. The others are from Wellons's hash prospector.
_MULTIPLIERS = np.uint32(0x9E37_79B1), np.uint32(0x21F0_AAAD), np.uint32(0x735A_2D97)


def seed_of(key: jax.Array) -> jax.Array:
    """Draw the two words of a seed from a JAX key."""
    return jax.random.bits(key, (2,), jnp.uint32)


def random_bits(seed: jax.Array | Sequence[jax.Array], counter: jax.Array) -> jax.Array:
    """Hash each uint32 `counter` to a random word, in three rounds of multiply and xorshift.

    `seed` must be random itself, as those of `seed_of` are, since its first word only shifts the
    counters.
    """
    # With two rounds, the words of counters a power of two apart are visibly dependent.
    word = (counter + seed[0]) * _MULTIPLIERS[0]
    word = (word ^ word >> 16 ^ seed[1]) * _MULTIPLIERS[1]
    word = (word ^ word >> 15) * _MULTIPLIERS[2]
    return word ^ word >> 15


def positions(shape: tuple[int, ...]) -> jax.Array:
    """Number the values of an array in row-major order, modulo 2^32."""
    # A reshaped range would be computed whole on each device, but these sums partition.
    position = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        position = position * np.uint32(size % 2**32)
        position += lax.broadcasted_iota(jnp.uint32, shape, axis)
    return position
