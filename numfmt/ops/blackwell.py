"""Blackwell's block-scaled product, through JAX. It has been compiled, and never run on one."""

import jax
import jax.numpy as jnp

from numfmt.formats.registry import E2M1, E4M3, E8M0, native_dtype
from numfmt.quant import QArray, Scheme
from pallas_kernels import architectures

# Element, block and scale: NVFP4, MXFP4 and MXFP8.
_NATIVE = {(E2M1, 16, E4M3), (E2M1, 32, E8M0), (E4M3, 32, E8M0)}


def is_here() -> bool:
    """Say whether the target is a data-centre Blackwell GPU."""
    return architectures.target() // 10 == 10


def supports(a: Scheme, b: Scheme, inputs: int) -> bool:
    """Say whether its tensor cores take operands in these schemes, with so many inputs."""
    kinds = {(scheme.element, scheme.block, scheme.scale_format) for scheme in (a, b)}
    return len(kinds) == 1 and kinds <= _NATIVE and inputs % 128 == 0


def product(x: QArray, w: QArray) -> jax.Array:
    """Multiply `[..., K]` by `[K, N]`, in float32."""
    a, a_scale = _operand(x)
    b, b_scale = _operand(w.T)
    if x.scheme.scale_format == E4M3:  # XLA's own scaled dot would widen NVFP4; this reaches cuDNN
        y = jax.nn.scaled_matmul(a[None], b[None], a_scale[None], b_scale[None])[0]
    else:
        y = jax.lax.scaled_dot(
            a,
            b,
            lhs_scale=a_scale,
            rhs_scale=b_scale,
            dimension_numbers=(((1,), (1,)), ((), ())),
            preferred_element_type=jnp.float32,
        )
    for q in x, w:
        y = y if q.tensor_scale is None else y * q.tensor_scale
    return y.reshape(*x.shape[:-1], w.shape[1])


def _operand(q: QArray) -> tuple[jax.Array, jax.Array]:
    """Return a tensor's elements and scales as matrices, in their own dtypes."""
    assert q.scale is not None
    codes = q.codes.astype(jnp.uint4) if q.scheme.element.bits == 4 else q.codes
    elements = codes.view(native_dtype(q.scheme.element))
    return elements.reshape(-1, q.shape[-1]), q.scale.reshape(-1, q.scale.shape[-1])
