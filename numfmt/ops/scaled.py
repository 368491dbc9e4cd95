"""Products of two quantized operands, `[..., M, K]` and `[..., K, N]`, with blocks along K."""

import functools

import jax
import jax.numpy as jnp

from numfmt.formats import IntFormat, decode
from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device, varying_like
from numfmt.ops import blackwell, factors, narrow
from numfmt.ops.factors import Operand
from numfmt.quant import QArray, Scheme, dequantize, platforms
from numfmt.quant.blocks import spread
from numfmt.quant.decoding import stored_scale
from numfmt.quant.storage import from_stored, moves_inputs, stored_codes
from pallas_kernels import architectures
from pallas_kernels.fp8.config import Config


def has_outer_scales(scheme: Scheme) -> bool:
    """Say whether every scale can wait until after the sum."""
    plain = scheme.symmetric and not scheme.two_level and scheme.scale_format is not None
    return plain and scheme.block in ("tensor", "channel") and not scheme.implied_zero


def fit_tensor_cores(a: Scheme, b: Scheme, inputs: int, platform: str = "cuda") -> bool:
    """Say whether an accelerator takes operands in these schemes as they are."""
    on_gpu = platform == "cuda"
    if has_outer_scales(a) and has_outer_scales(b):
        # Before Ada, XLA would widen the whole of an FP8 weight.
        widened = on_gpu and architectures.target() < 89 and a.element != IntFormat(8)
        return factors.are_8_bit(a, b) and not widened
    is_whole = inputs % blackwell.INPUTS == 0  # or each product would copy the weight to pad it
    return on_gpu and is_whole and blackwell.is_here() and blackwell.supports(a, b)


def tensor_core_product(x: QArray, w: QArray) -> jax.Array:
    """Multiply `[..., K]` by `[K, N]` in float32, for operands that `fit_tensor_cores`."""
    if has_outer_scales(x.scheme):
        return narrow.product(x, w, narrow.current_target())
    return blackwell.product(x, w)


def xla_product(a: Operand, b: Operand) -> jax.Array:
    """Multiply into float32. An accelerator uses the narrowest units that lose no accuracy.

    Either operand may be dense. One in float32 follows JAX's default matmul precision.
    """
    if not a.size * b.size:  # An empty axis has no scales to broadcast.
        return varying_like((a, b), jnp.zeros((*a.shape[:-1], b.shape[-1]), jnp.float32))
    if is_wide(a) or is_wide(b):
        return jnp.matmul(_in_float32(a), _in_float32(b))
    target = narrow.current_target()
    default = functools.partial(narrow.product, target=target)
    if target.partitions == 1 and _fit_scaled_dot(a, b):
        cuda = blackwell.product
        return platforms.on_platforms(a, b, cpu=_cpu_product, cuda=cuda, default=default)
    return platforms.on_platforms(a, b, cpu=_cpu_product, default=default)


def is_wide(q: Operand) -> bool:
    """Say whether `q` is a dense array of more than 16 bits."""
    return not isinstance(q, QArray) and q.dtype.itemsize > 2


def _fit_scaled_dot(a: Operand, b: Operand) -> bool:
    if not (isinstance(a, QArray) and isinstance(b, QArray) and b.ndim == 2):
        return False
    separable = factors.is_separable(a, -1) and factors.is_separable(b, -2)
    return separable and blackwell.is_here() and blackwell.supports(a.scheme, b.scheme)


def _in_float32(q: Operand) -> jax.Array:
    return dequantize(q) if isinstance(q, QArray) else q.astype(jnp.float32)


@jax.jit
def _cpu_product(a: Operand, b: Operand) -> jax.Array:
    """Multiply in float32, which XLA does faster on a CPU than it does any narrower type."""
    if not (isinstance(a, QArray) and isinstance(b, QArray)) or not all(
        has_outer_scales(q.scheme) and not moves_inputs(q) for q in (a, b)
    ):
        return jnp.matmul(_in_float32(a), _in_float32(b), precision="highest")
    elements = (from_stored(q, decode(stored_codes(q), q.scheme.element)) for q in (a, b))
    y = jnp.matmul(*elements, precision="highest")
    left, right = (from_stored(q, stored_scale(q)) for q in (a, b))
    return factors.rescaled(factors.rescaled(y, left, None), None, right)


def fp8_rows(q: QArray) -> tuple[jax.Array, jax.Array]:
    """Return the elements of FP8 `[rows, K]`, and its one scale or those of each row's blocks."""
    scale = stored_scale(q)
    if isinstance(q.scheme.block, tuple):
        scale = from_stored(q, scale)
        scale = spread(scale, (q.scheme.block[0], 1), (q.shape[0], scale.shape[1]))
    return q.codes.view(native_dtype(q.scheme.element)), scale


def kernel_product(a: QArray, b: QArray, config: Config, interpret: bool) -> jax.Array:
    """Multiply FP8 matrices on the GPU kernel, into bf16.

    Each has one scale, or one for each 128 of K. The kernel pads shapes that need it.
    """
    from pallas_kernels.fp8 import product

    left, left_scale = fp8_rows(a)
    right, right_scale = fp8_rows(b.T)
    if a.scheme.block == "tensor":
        scale = (left_scale * right_scale).reshape(())
        return per_device(product.matmul, left, right, scale, config=config, interpret=interpret)
    scales = (
        jnp.broadcast_to(scale.T, (scale.shape[1], len(codes)))
        for codes, scale in ((left, left_scale), (right, right_scale))
    )
    return per_device(
        product.block_matmul, left, right, *scales, config=config, interpret=interpret
    )
