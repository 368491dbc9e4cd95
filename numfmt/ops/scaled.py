"""Products of two quantized operands, `[..., M, K]` and `[..., K, N]`, with blocks along K."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.formats import IntFormat, decode
from numfmt.formats.registry import E4M3, E5M2, native_dtype
from numfmt.native.launch import per_device
from numfmt.ops import blackwell
from numfmt.quant import QArray, Scheme, dequantize, platforms
from numfmt.quant.blocks import spread
from numfmt.quant.decoding import stored_scale
from numfmt.quant.storage import from_stored, moves_inputs, stored_codes
from pallas_kernels import architectures
from pallas_kernels.fp8.config import Config

Operand = QArray | jax.Array


def has_outer_scales(scheme: Scheme) -> bool:
    """Say whether every scale can wait until after the sum."""
    plain = scheme.symmetric and not scheme.two_level and scheme.scale_format is not None
    return plain and scheme.block in ("tensor", "channel") and not scheme.implied_zero


def fit_tensor_cores(a: Scheme, b: Scheme, inputs: int) -> bool:
    """Say whether a GPU takes operands in these schemes as they are."""
    formats = {a.element, b.element}
    if has_outer_scales(a) and has_outer_scales(b):
        # Before Ada, XLA would widen the whole of an FP8 weight.
        fp8 = formats <= {E4M3, E5M2} and architectures.target() >= 89
        return fp8 or formats == {IntFormat(8)}
    return blackwell.is_here() and blackwell.supports(a, b, inputs)


def tensor_core_product(x: QArray, w: QArray) -> jax.Array:
    """Multiply `[..., K]` by `[K, N]` in float32, for operands that `fit_tensor_cores`."""
    return _product(x, w, True) if has_outer_scales(x.scheme) else blackwell.product(x, w)


def xla_product(a: Operand, b: Operand) -> jax.Array:
    """Multiply in float32. On a GPU, operands reach the narrowest tensor cores that are exact."""
    cuda = functools.partial(_product, on_gpu=True)
    default = functools.partial(_product, on_gpu=False)
    return platforms.on_platforms(a, b, cuda=cuda, default=default)


def _product(a: Operand, b: Operand, on_gpu: bool) -> jax.Array:
    if not (isinstance(a, QArray) and isinstance(b, QArray)):
        left, right = (dequantize(q) if isinstance(q, QArray) else q for q in (a, b))
        return jnp.matmul(left, right, preferred_element_type=jnp.float32)
    if not a.size * b.size:  # an empty axis has no scales to broadcast
        return element_product(a, b, False)
    if all(has_outer_scales(q.scheme) and not moves_inputs(q) for q in (a, b)):
        left, right = (from_stored(q, stored_scale(q)) for q in (a, b))
        right = right.reshape((*[1] * left.ndim, *right.shape)[-left.ndim :])
        return element_product(a, b, on_gpu) * left * right
    by_row = any(q.tensor_scale is not None and q.tensor_scale.ndim for q in (a, b))
    if by_row or not (on_gpu and _fits_bf16(a.scheme) and _fits_bf16(b.scheme)):
        return jnp.matmul(dequantize(a), dequantize(b), precision="highest")
    blocks = (dequantize(_without_tensor_scale(q), jnp.bfloat16) for q in (a, b))
    y = jnp.matmul(*blocks, preferred_element_type=jnp.float32)
    for q in a, b:
        y = y if q.tensor_scale is None else y * q.tensor_scale
    return y


def _without_tensor_scale(q: QArray) -> QArray:
    one_level = dataclasses.replace(q.scheme, two_level=False)
    return dataclasses.replace(q, tensor_scale=None, scheme=one_level)


def element_product(a: QArray, b: QArray, on_gpu: bool) -> jax.Array:
    """Multiply the elements without their scales.

    With `on_gpu`, XLA gets 8-bit operands as they are.
    """
    formats = {a.scheme.element, b.scheme.element}
    if on_gpu and formats <= {E4M3, E5M2}:
        left, right = (q.codes.view(native_dtype(q.scheme.element)) for q in (a, b))
        return _dot(left, right, jnp.float32, None)
    fits_int32 = a.shape[-1] < 2**17
    if on_gpu and formats == {IntFormat(8)} and fits_int32:
        return _dot(a.codes.view(jnp.int8), b.codes.view(jnp.int8), jnp.int32, None)
    left, right = (from_stored(q, decode(stored_codes(q), q.scheme.element)) for q in (a, b))
    return _dot(left, right, jnp.float32, "highest")


def _dot(a: jax.Array, b: jax.Array, accumulator: DTypeLike, precision: str | None) -> jax.Array:
    batch = tuple(range(b.ndim - 2))
    dimensions = ((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)
    return jax.lax.dot_general(a, b, dimensions, precision, accumulator).astype(jnp.float32)


def _fits_bf16(scheme: Scheme) -> bool:
    """Say whether an element times its block's scale has at most 8 significant bits."""
    widths = [getattr(fmt, "mantissa_bits", 8) + 1 for fmt in (scheme.element, scheme.scale_format)]
    return sum(widths) <= 8


def kernel_product(a: QArray, b: QArray, config: Config, interpret: bool) -> jax.Array:
    """Multiply FP8 matrices on the GPU kernel, into bf16.

    Each has one scale, or one for each 128 of K.
    """
    from pallas_kernels.fp8 import product

    def by_row(q: QArray) -> tuple[jax.Array, jax.Array]:
        """Return the codes and scales of `q`, which is `[rows, K]`."""
        scale = stored_scale(q)
        if isinstance(q.scheme.block, tuple):
            scale = from_stored(q, scale)
            scale = spread(scale, (q.scheme.block[0], 1), (q.shape[0], scale.shape[1]))
        return q.codes.view(native_dtype(q.scheme.element)), scale

    left, left_scale = by_row(a)
    right, right_scale = by_row(b.T)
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
