"""Products on an accelerator's 8-bit and 16-bit units, as accurate as one in float32.

The operands are `[..., M, K]` and `[..., K, N]`, or `[..., K]` and `[K, N]`.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import FP16
from numfmt.native.launch import varying_like
from numfmt.ops import factors
from numfmt.ops.factors import BF16_BITS, Factors, Operand
from numfmt.quant import QArray
from pallas_kernels import architectures

INT32_TERMS = 2**17  # A sum of so many INT8 products can overflow.
_LONG_BLOCK = 128  # Each block costs a pass over the result, which shorter ones cannot repay.
_ADA = 89


class Target(NamedTuple):
    """What tracing can tell of where a product will run.

    Attributes:
      architecture: that of the GPU, if there is one.
      partitions: the most devices that XLA could split the product over.
    """

    architecture: int
    partitions: int


def current_target() -> Target:
    """Describe the default device, and the mesh if one is set."""
    mesh = jax.sharding.get_abstract_mesh()
    sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return Target(architectures.target(), jax.device_count() if mesh.empty else math.prod(sizes))


@functools.partial(jax.jit, static_argnames="target")
def product(a: Operand, b: Operand, target: Target) -> jax.Array:
    """Multiply operands that are quantized, or dense in 16 bits or fewer, into float32."""
    if pair := exact_pair(a, b):
        left, right = pair
        y = _dot(left.elements, right.elements, target)
        return factors.rescaled(y, left.scale, right.scale)
    # A loop over a K that is split between devices would gather both operands.
    if _are_8_bit(a, b) and target.partitions == 1:
        assert isinstance(a, QArray) and isinstance(b, QArray)
        if _LONG_BLOCK <= _shared_block(a, b) < INT32_TERMS:
            return _by_blocks(a, b, target)
    return _by_terms(a, b, target)


def exact_pair(a: Operand, b: Operand) -> tuple[Factors, Factors] | None:
    """Factor the operands so that one narrow product and its scales give the result, if any do."""
    if _are_8_bit(a, b):
        assert isinstance(a, QArray) and isinstance(b, QArray)
        if factors.has_one_block(a, -1) and factors.has_one_block(b, -2):
            return factors.as_stored(a, -1), factors.as_stored(b, -2)
    if _is_fp16(a, -1) and _is_fp16(b, -2):
        return factors.as_floats(a, -1), factors.as_floats(b, -2)
    if max(factors.significant_bits(a, -1), factors.significant_bits(b, -2)) > BF16_BITS:
        return None
    return _in_bf16(a, -1), _in_bf16(b, -2)


def dot_options(dtype: jnp.dtype) -> tuple[lax.Precision, type]:
    """Return the precision and the accumulator for a product of elements in `dtype`."""
    # A TPU has no fp16 units, and by default it would round such operands to bf16.
    precision = lax.Precision.HIGHEST if dtype == jnp.float16 else lax.Precision.DEFAULT
    return precision, jnp.int32 if dtype == jnp.int8 else jnp.float32


def _are_8_bit(a: Operand, b: Operand) -> bool:
    if not (isinstance(a, QArray) and isinstance(b, QArray)):
        return False
    separable = factors.is_separable(a, -1) and factors.is_separable(b, -2)
    return separable and factors.are_8_bit(a.scheme, b.scheme)


def _is_fp16(q: Operand, axis: int) -> bool:
    if not isinstance(q, QArray):
        return q.dtype == jnp.float16
    return factors.is_separable(q, axis) and q.scheme.element == FP16 and q._scale is None


def _in_bf16(q: Operand, axis: int) -> Factors:
    elements, scale = factors.as_floats(q, axis)
    return Factors(elements.astype(jnp.bfloat16), scale)


def _shared_block(a: QArray, b: QArray) -> int:
    """Find the longest run of K that crosses no block of either operand."""
    blocked = [(q, axis) for q, axis in ((a, -1), (b, -2)) if not factors.has_one_block(q, axis)]
    return math.gcd(*(factors.block_length(q, axis) for q, axis in blocked))


def _by_blocks(a: QArray, b: QArray, target: Target) -> jax.Array:
    """Multiply 8-bit elements one block of K at a time, and add up the scaled sums."""
    length = _shared_block(a, b)

    def padded(q: QArray, axis: int) -> Factors:
        elements, scale = factors.as_stored(q, axis)
        return Factors(pad_axis(elements, length, axis), scale)

    def block(whole: Factors, axis: int, own_length: int, start: jax.Array) -> Factors:
        elements = lax.dynamic_slice_in_dim(whole.elements, start, length, axis)
        if whole.scale is None:
            return Factors(elements, None)
        index = start // own_length
        return Factors(elements, lax.dynamic_slice_in_dim(whole.scale, index, 1, axis))

    whole_a, whole_b = padded(a, -1), padded(b, -2)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        left = block(whole_a, -1, factors.block_length(a, -1), index * length)
        right = block(whole_b, -2, factors.block_length(b, -2), index * length)
        sums = _dot(left.elements, right.elements, target)
        return y + factors.rescaled(sums, left.scale, right.scale)

    zeros = jnp.zeros((*a.shape[:-1], b.shape[-1]), jnp.float32)
    return lax.fori_loop(0, -(-a.shape[-1] // length), step, varying_like((a, b), zeros))


def _by_terms(a: Operand, b: Operand, target: Target) -> jax.Array:
    """Cut each operand into up to three bf16 terms, and add the products that float32 can see."""

    def cut(q: Operand, axis: int) -> tuple[jax.Array, list[jax.Array], jax.Array | None]:
        """Return the first term with any infinity or NaN, all terms without, and the scale."""
        count = -(-factors.significant_bits(q, axis) // BF16_BITS)
        whole = factors.as_floats(q, axis)
        elements, scale = factors.lifted(whole, axis) if count > 1 else whole
        terms = factors.bf16_terms(elements, count)
        first = jnp.where(jnp.isfinite(elements), terms[0], elements.astype(jnp.bfloat16))
        return first, terms, scale

    a_first, a_terms, a_scale = cut(a, -1)
    b_first, b_terms, b_scale = cut(b, -2)
    # Only the first terms carry infinities, which a later term of zero would turn into NaN.
    corrections = [
        _dot(left, right, target)
        for i, left in enumerate(a_terms)
        for j, right in enumerate(b_terms)
        if 0 < i + j < 3
    ]
    y = functools.reduce(jnp.add, [*corrections, _dot(a_first, b_first, target)])
    return factors.rescaled(y, a_scale, b_scale)


def _dot(a: jax.Array, b: jax.Array, target: Target) -> jax.Array:
    """Multiply elements as they are, and return float32 sums."""
    batch = tuple(range(b.ndim - 2))
    dimensions = ((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)
    precision, accumulator = dot_options(a.dtype)

    def dot(a: jax.Array, b: jax.Array, precision: lax.PrecisionLike = precision) -> jax.Array:
        return lax.dot_general(a, b, dimensions, precision, accumulator).astype(jnp.float32)

    def fp8_on_a_gpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if _has_fp8_algorithm(a, b, target):
            return dot(a, b, lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32)
        # XLA may look through these casts, and at the default precision it would sum in few bits.
        return dot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), lax.Precision.HIGHEST)

    if a.dtype == jnp.int8 and a.shape[-1] >= INT32_TERMS:
        return _long_int8_dot(a, b, target)
    if a.dtype == jnp.int8 or a.dtype.itemsize > 1:
        return dot(a, b)
    return lax.platform_dependent(a, b, cuda=fp8_on_a_gpu, default=dot)


def _has_fp8_algorithm(a: jax.Array, b: jax.Array, target: Target) -> bool:
    """Say whether XLA can compile this FP8 product with float32 sums.

    It cannot before Ada, for two E5M2 operands, or where a device is left one row or column.
    """
    shortest = min(math.prod(a.shape[b.ndim - 2 : -1]), b.shape[-1])
    has_e4m3 = jnp.float8_e4m3fn in (a.dtype, b.dtype)
    return target.architecture >= _ADA and has_e4m3 and shortest > target.partitions


def _long_int8_dot(a: jax.Array, b: jax.Array, target: Target) -> jax.Array:
    """Sum parts of K in int32, and add the parts in float32."""
    length = INT32_TERMS // 2
    a = pad_axis(a, length, -1).reshape(*a.shape[:-1], -1, length)
    b = pad_axis(b, length, -2).reshape(*b.shape[:-2], -1, length, b.shape[-1])
    return jax.vmap(functools.partial(_dot, target=target), (-2, -3))(a, b).sum(0)
