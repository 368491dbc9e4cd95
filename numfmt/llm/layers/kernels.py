"""Native kernels for the steps between a block's products, where XLA spends many small calls."""

import jax
import jax.numpy as jnp
from flax import nnx

from numfmt.native import library
from numfmt.quant.kernel_choice import kernel_or


class RMSNorm(nnx.RMSNorm):
    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        assert self.scale is not None
        scale, epsilon = self.scale[...], float(self.epsilon)
        plain = x.dtype == self.dtype == jnp.float32 and scale.dtype in (jnp.float32, jnp.bfloat16)
        if mask is not None or not plain or library.why_not():
            return super().__call__(x, mask)

        def native(x: jax.Array, scale: jax.Array) -> jax.Array:
            return library.call(
                "rms_norm", jax.ShapeDtypeStruct(x.shape, x.dtype), [x, scale], [epsilon]
            )

        def in_jax(x: jax.Array, scale: jax.Array) -> jax.Array:
            factor = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
            return x * (factor * jnp.broadcast_to(scale.astype(x.dtype), x.shape))

        return kernel_or(native, in_jax, x, scale)


class OnePlusRMSNorm(nnx.RMSNorm):
    """Scales by one plus its weight."""

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        assert self.scale is not None
        wide, scale = x.astype(jnp.float32), 1 + self.scale[...].astype(jnp.float32)
        factor = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon)
        return (wide * factor * jnp.broadcast_to(scale, x.shape)).astype(x.dtype)
