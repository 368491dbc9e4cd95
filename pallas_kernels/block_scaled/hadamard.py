"""The random Hadamard transform, in one order of sums that serves kernels and XLA alike."""

import jax
import jax.numpy as jnp
from jax import lax

POINTS = 16
_QUARTER = 0x3E80_0000  # which makes the transform orthonormal


def rotated(x: jax.Array, signs: int) -> jax.Array:
    """Along the middle axis of float32 `[..., 16, N]`. Bit `i` of `signs` negates row `i` first."""
    *leading, _, columns = x.shape
    row = lax.broadcasted_iota(jnp.uint32, (*[1] * len(leading), POINTS, 1), len(leading))
    x *= lax.bitcast_convert_type(jnp.uint32(signs) >> row << 31 | _QUARTER, jnp.float32)
    for stride in 1, 2, 4, 8:
        pairs = x.reshape(*leading, POINTS // (2 * stride), 2, stride, columns)
        a, b = (lax.slice_in_dim(pairs, i, i + 1, axis=-3) for i in (0, 1))
        x = jnp.concatenate([a + b, a - b], -3).reshape(x.shape)
    return x
