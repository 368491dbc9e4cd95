"""Other libraries' low-precision products, as replacements for `lax.dot_general`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen import fp8_ops


class FlaxDot(nnx.Module):
    """This is `flax.linen.fp8_ops` in an NNX layer. Its new state comes back as a gradient."""

    def __init__(self) -> None:
        sizes = {"scale": jnp.ones(1), "amax_history": jnp.zeros(1024)}
        tensors = "lhs", "rhs", "grad"
        self.state = nnx.Variable({f"{t}_{k}": v for t in tensors for k, v in sizes.items()})

    def __call__(self, x: jax.Array, w: jax.Array, dimensions: Any, **_: Any) -> jax.Array:
        state = self.state.get_value()
        # With bf16 results, XLA on a CPU would give some products to a far slower kernel.
        wide = x.astype(jnp.float32), w.astype(jnp.float32)
        y = fp8_ops.fp8_scaled_dot_general(*wide, dimensions, None, jnp.float32, **state)
        return y.astype(x.dtype)


def qwix_dot(x: jax.Array, w: jax.Array, dimensions: Any, **_: Any) -> jax.Array:
    """Multiply as qwix's quantized training does, in INT8 in both passes."""
    return _in_qwix().apply({}, x, w, dimensions)


class _Dot(linen.Module):
    def __call__(self, x: jax.Array, w: jax.Array, dimensions: Any) -> jax.Array:
        return jax.lax.dot_general(x, w, dimensions)


@functools.cache
def _in_qwix() -> Any:
    import qwix

    rule = qwix.QtRule(weight_qtype=jnp.int8, act_qtype=jnp.int8, bwd_qtype=jnp.int8)
    return qwix.quantize_model(_Dot(), qwix.QtProvider([rule]))
