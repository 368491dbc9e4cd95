"""Splitting an operand into numbers that an accelerator multiplies exactly, and their scales.

Throughout, `axis` is the contracted one: -1 of a left operand, and -2 of a right one.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.formats import IntFormat, decode
from numfmt.formats.bits import from_bits, to_bits
from numfmt.formats.registry import BF16, E4M3, E5M2, FP16, native_dtype
from numfmt.quant import QArray, Scheme, dequantize
from numfmt.quant.blocks import block_shape, spread
from numfmt.quant.decoding import stored_grid, stored_scale
from numfmt.quant.storage import from_stored, moves_inputs, stored_codes

Operand = QArray | jax.Array

BF16_BITS = 8
_FLOAT32_BITS = 24
_EXPONENT = 0x7F800000


class Factors(NamedTuple):
    """An operand is `elements * scale`. The scale, if any, has one entry for each block of K."""

    elements: jax.Array
    scale: jax.Array | None


def are_8_bit(a: Scheme, b: Scheme) -> bool:
    """Say whether both schemes hold FP8, or both hold INT8 with no zero point."""
    formats = {a.element, b.element}
    plain = all(scheme.symmetric and not scheme.offsets for scheme in (a, b))
    return plain and (formats <= {E4M3, E5M2} or formats == {IntFormat(8)})


def is_separable(q: Operand, axis: int) -> bool:
    """Say whether `q` is elements times scales, with blocks that run along `axis`."""
    if not isinstance(q, QArray) or moves_inputs(q) or q.scheme.offsets:
        return False
    by_row = q.tensor_scale is not None and q.tensor_scale.ndim == q.ndim - 1
    return q.axis == axis or (q.scheme.transposable and not by_row)


def block_length(q: QArray, axis: int) -> int:
    """Count the values along `axis` that share a scale."""
    return block_shape(q.scheme.block, _stored_shape(q))[q._axes[axis]]


def has_one_block(q: QArray, axis: int) -> bool:
    """Say whether the scales of `q` are constant along `axis`."""
    return block_length(q, axis) == q.shape[axis]


def block_scales(q: QArray, axis: int) -> jax.Array:
    """Decode the scale of each block along `axis`, in a form that broadcasts along the rest."""
    scale = stored_scale(q)
    shape = list(_stored_shape(q))
    shape[q._axes[axis]] = scale.shape[q._axes[axis]]
    return from_stored(q, spread(scale, q.scheme.block, tuple(shape)))


def tensor_scales(q: QArray) -> jax.Array | None:
    """Return the second level of scales, with the rank and the order of `q`."""
    if q.tensor_scale is None:
        return None
    return from_stored(q, jnp.expand_dims(q.tensor_scale, range(q.tensor_scale.ndim, q.ndim)))


def as_stored(q: QArray, axis: int) -> Factors:
    """Return the elements of a separable operand in their own dtype, and all of its scales."""
    element = q.scheme.element
    dtype = jnp.int8 if element == IntFormat(8) else native_dtype(element)
    return Factors(q.codes.view(dtype), _whole_scales(q, axis))


def significant_bits(q: Operand, axis: int) -> int:
    """Bound the significant bits of the elements that `as_floats` gives."""
    if not isinstance(q, QArray):
        return min(jnp.finfo(q.dtype).nmant + 1, _FLOAT32_BITS)
    if not is_separable(q, axis):
        return _FLOAT32_BITS
    return min(_element_bits(q.scheme) + _inner_scale_bits(q, axis), _FLOAT32_BITS)


def as_floats(q: Operand, axis: int) -> Factors:
    """Decode `q`, but for the scales that can wait until after the sum.

    Only their mantissas wait. The elements keep their true magnitudes, so a sum overflows or
    underflows only where that of the dequantized operands would.
    """
    if not isinstance(q, QArray):
        return Factors(q, None)
    if not is_separable(q, axis):
        return Factors(dequantize(q), None)
    if q.scheme.scale_format is None and q.scheme.element in (BF16, FP16):
        return as_stored(q, axis)
    if _scale_bits(q.scheme) and has_one_block(q, axis):
        elements, scale = _elements(q), _whole_scales(q, axis)
    else:
        one_level = dataclasses.replace(q.scheme, two_level=False)
        elements = dequantize(dataclasses.replace(q, tensor_scale=None, scheme=one_level))
        scale = tensor_scales(q)
    if scale is None:
        return Factors(elements, None)
    bits = to_bits(scale)
    power = from_bits(bits & _EXPONENT)
    mantissa = from_bits(bits - (bits & _EXPONENT) + (127 << 23))
    return Factors(elements * power, jnp.where(jnp.isfinite(scale), mantissa, scale))


def lifted(factors: Factors, axis: int) -> Factors:
    """Scale up any row so small that the lower of its `bf16_terms` would underflow."""
    elements = factors.elements.astype(jnp.float32)
    is_tiny = jnp.abs(elements).max(axis, keepdims=True) < 2.0**-64
    lift = jnp.where(is_tiny, jnp.float32(2.0**40), jnp.float32(1))
    scale = 1 / lift if factors.scale is None else factors.scale / lift
    return Factors(elements * lift, scale)


def bf16_terms(x: jax.Array, count: int) -> list[jax.Array]:
    """Cut `x` into bf16 arrays that sum to it, largest first. Infinity and NaN become zero."""
    rest = jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32)
    terms = []
    for _ in range(count):
        # A mask cannot overflow as rounding can, and XLA may drop a cast to bf16 and back.
        term = from_bits(to_bits(rest) >> 16 << 16)
        terms.append(term.astype(jnp.bfloat16))
        rest -= term
    return terms


def rescaled(y: jax.Array, left: jax.Array | None, right: jax.Array | None) -> jax.Array:
    """Multiply sums by both operands' scales, with no overflow or underflow on the way."""
    if left is None or right is None:
        scale = right if left is None else left
        return y if scale is None else y * _with_rank(scale, y.ndim)
    left_power, left_rest = _halves(_with_rank(left, y.ndim))
    right_power, right_rest = _halves(_with_rank(right, y.ndim))
    return y * (left_power * right_power) * (left_rest * right_rest)


def _halves(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Factor a scale into a power of two near its square root, and the rest."""
    bits = to_bits(scale).astype(jnp.int32)
    half = (((bits & _EXPONENT) >> 23) - 127) >> 1
    power, inverse = (from_bits(((127 + e) << 23).astype(jnp.uint32)) for e in (half, -half))
    # E8M0's least scale is 2^-127, which a multiplication may read as zero.
    return power, jnp.where(bits == 1 << 22, 2.0**-63, scale * inverse)


def _with_rank(scale: jax.Array, rank: int) -> jax.Array:
    return scale.reshape((*[1] * rank, *scale.shape)[-rank:])


def _stored_shape(q: QArray) -> tuple[int, ...]:
    return (*q.data.shape[:-1], q.shape[q.axis])


def _whole_scales(q: QArray, axis: int) -> jax.Array | None:
    if q.scheme.scale_format is None:
        return None
    scale, second_level = block_scales(q, axis), tensor_scales(q)
    return scale if second_level is None else scale * second_level


def _elements(q: QArray) -> jax.Array:
    """Decode the elements to float32, less their zero points."""
    codes = stored_codes(q)
    elements = decode(codes, q.scheme.element)
    if isinstance(q.scheme.element, IntFormat):
        elements -= stored_grid(q, codes.shape).zero
    return from_stored(q, elements)


def _element_bits(scheme: Scheme) -> int:
    element = scheme.element
    if isinstance(element, IntFormat):
        return element.bits - scheme.symmetric
    return element.precision


def _scale_bits(scheme: Scheme) -> int:
    """Count the significant bits that a scale adds to an element. A power of two adds none."""
    fmt = scheme.scale_format
    return fmt.precision if fmt is not None and fmt.precision > 1 else 0


def _inner_scale_bits(q: QArray, axis: int) -> int:
    return 0 if has_one_block(q, axis) else _scale_bits(q.scheme)
