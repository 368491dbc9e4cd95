"""The random Hadamard transform, in one order of sums that serves kernels and XLA alike.

It runs along the middle axis of float32 `[..., points, N]`, where `points` is a power of two.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

POINTS = 16  # in NVFP4's recipe


def rotated(x: jax.Array, signs: int) -> jax.Array:
    """Transform `x`. Bit `i` of `signs` negates row `i` first."""
    return butterflies(normalized(x, signs))


def normalized(x: jax.Array, signs: int) -> jax.Array:
    """Multiply each row by its sign, and by the factor that makes the transform orthonormal."""
    *leading, points, _ = x.shape
    row = lax.broadcasted_iota(jnp.uint32, (*[1] * len(leading), points, 1), len(leading))
    word = jnp.uint32(signs % 2**32)
    for first in range(32, points, 32):
        word = jnp.where(row >= first, jnp.uint32((signs >> first) % 2**32), word)
    place = row & 31 if points > 32 else row
    size = np.float32(points**-0.5).view(np.uint32)
    return x * lax.bitcast_convert_type(word >> place << 31 | size, jnp.float32)


def butterflies(x: jax.Array) -> jax.Array:
    """Replace pairs of rows by their sum and difference, at strides of 1, 2, 4 and so on."""
    *leading, points, columns = x.shape
    for stage in range(points.bit_length() - 1):
        stride = 1 << stage
        pairs = x.reshape(*leading, points // (2 * stride), 2, stride, columns)
        a, b = (lax.slice_in_dim(pairs, i, i + 1, axis=-3) for i in (0, 1))
        x = jnp.concatenate([a + b, a - b], -3).reshape(x.shape)
    return x
