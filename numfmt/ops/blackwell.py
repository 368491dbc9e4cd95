"""Blackwell's block-scaled product, through JAX. It has been compiled, and never run on one."""

import jax
import jax.numpy as jnp

from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import E2M1, E4M3, E8M0, native_dtype
from numfmt.native.launch import varying_like
from numfmt.ops import factors
from numfmt.quant import QArray, Scheme
from numfmt.quant.blocks import spread
from numfmt.quant.scheme import Block
from pallas_kernels import architectures

# Element, block and scale: NVFP4, MXFP4 and MXFP8.
_NATIVE = {(E2M1, 16, E4M3), (E2M1, 32, E8M0), (E4M3, 32, E8M0)}
INPUTS = 128  # The product takes a multiple of this, and pads any other operand.


def is_here() -> bool:
    """Say whether the target is a data-centre Blackwell GPU."""
    return architectures.target() // 10 == 10


def supports(a: Scheme, b: Scheme) -> bool:
    """Say whether its tensor cores take operands in these schemes."""
    kinds = {(scheme.element, _block_length(scheme), scheme.scale_format) for scheme in (a, b)}
    return len(kinds) == 1 and kinds <= _NATIVE


def product(x: QArray, w: QArray) -> jax.Array:
    """Multiply `[..., K]` by `[K, N]`, in float32."""
    a, a_scale, b, b_scale = varying_like((x, w), (*_operand(x), *_operand(w.T)))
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
    # Neither call tells `shard_map` that its result differs between devices.
    y = varying_like((x, w), y).reshape(*x.shape[:-1], w.shape[1])
    return factors.rescaled(y, factors.tensor_scales(x), factors.tensor_scales(w))


def _block_length(scheme: Scheme) -> Block:
    """Count a square tile as one block for each of its rows."""
    block = scheme.block
    return block[0] if isinstance(block, tuple) and scheme.transposable else block


def _operand(q: QArray) -> tuple[jax.Array, jax.Array]:
    """Return a tensor's elements and scales as matrices, in their own dtypes."""
    assert q.scale is not None
    codes = pad_axis(q.codes.reshape(-1, q.shape[-1]), INPUTS)
    codes = codes.astype(jnp.uint4) if q.scheme.element.bits == 4 else codes
    elements = codes.view(native_dtype(q.scheme.element))
    blocks = q.scale.shape[-1]
    scale = spread(q.scale, q.scheme.block, (*q.shape[:-1], blocks))
    scale = jnp.broadcast_to(scale, (*q.shape[:-1], blocks))
    # The padding's elements are zeros, and the code 0 is a finite scale in both formats.
    scale_codes = scale.reshape(-1, blocks).view(jnp.uint8)
    scale_codes = pad_axis(scale_codes, INPUTS // int(_block_length(q.scheme)))  # type: ignore[arg-type]
    return elements, scale_codes.view(scale.dtype)
