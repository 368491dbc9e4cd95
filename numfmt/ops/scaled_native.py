"""The CPU kernel's product of two quantized matrices, straight from their stored codes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format, IntFormat
from numfmt.native import library
from numfmt.quant import QArray, Scheme
from numfmt.quant.blocks import block_shape, spread
from numfmt.quant.decoding import stored_scale
from numfmt.quant.leaves import check_leaves
from numfmt.quant.storage import moves_inputs, stored_codes

_INT8, _NIBBLE, _FLOAT = range(3)  # as in csrc/scaled_operand.h
_LEAST_BLOCK = 16
_WIDEST_RANGE = 2.0**40  # Sums of products of such elements stay far inside float32's range.


class _Operand(NamedTuple):
    """A matrix as the kernel takes it."""

    codes: jax.Array  # [rows, bytes]
    block_scale: jax.Array  # [rows, blocks]
    row_scale: jax.Array  # [rows]


def why_not(a: Scheme, b: Scheme) -> str | None:
    """Say why the kernel cannot multiply operands in these schemes, if it cannot."""
    return _obstacle(a) or _obstacle(b)


def product(a: QArray, b: QArray) -> jax.Array:
    """Multiply `[M, K]` by `[K, N]` into float32. Both are quantized along K, and neither is empty.

    Raises:
      ValueError: if the kernel does not take these operands.
    """
    _check(a, b)
    depth = a.shape[1]
    settings = (
        *_element_settings(a.scheme.element),
        *_element_settings(b.scheme.element),
        depth,
        *(block_shape(q.scheme.block, (1, depth))[1] for q in (a, b)),
        _folds_into_bf16(a.scheme, b.scheme),
    )
    return _multiply(_operand(a, depth), _operand(b, depth), settings)


def _obstacle(scheme: Scheme) -> str | None:
    element = scheme.element
    is_signed = isinstance(element, FloatFormat | IntFormat) and element.signed
    if not is_signed or element.bits > 8:
        return f"{element.name} is not a signed float or integer of at most 8 bits"
    if not scheme.symmetric or scheme.offsets:
        return f"{scheme.name} has zero points or offsets"
    if isinstance(element, FloatFormat):
        if not element.subnormals:
            return f"{element.name} has no zero"
        if element.specials == "extended" or element.flush_to_zero:
            return f"{element.name} flushes its subnormals, or has the infinities of P3109"
        if max(element.max, 1 / element.smallest) > _WIDEST_RANGE:
            return f"{element.name} has values outside 2^-40 to 2^40"
    length = scheme.block[1] if isinstance(scheme.block, tuple) else scheme.block
    if not isinstance(length, str) and length % _LEAST_BLOCK:
        return f"{scheme.name} has blocks of {length}, which is no multiple of {_LEAST_BLOCK}"
    return None


def _check(a: QArray, b: QArray) -> None:
    if obstacle := why_not(a.scheme, b.scheme):
        raise ValueError(f"the native product cannot take these operands: {obstacle}")
    check_leaves(a)
    check_leaves(b)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or not a.size * b.size:
        raise ValueError(
            f"the native product takes [M, K] by [K, N], none of them 0, not {a.shape} by {b.shape}"
        )
    if a.data.ndim != 2 or b.data.ndim != 2 or (a._axes[1], b._axes[0]) != (-1, -1):
        raise ValueError("the native product needs both operands quantized along the summed axis")
    if moves_inputs(a) or moves_inputs(b):
        raise ValueError("the native product takes no permutation, rotation or channel scale")


def _operand(q: QArray, depth: int) -> _Operand:
    element = q.scheme.element
    rows = q.data.shape[0]
    codes = q.data if _nibble_values(element) else stored_codes(q)
    if isinstance(element, IntFormat) and element.bits not in (4, 8):
        spare = 8 - element.bits
        codes = ((codes << spare).view(jnp.int8) >> spare).view(jnp.uint8)
    scale = stored_scale(q) if q.scheme.scale_format else jnp.ones((1, 1), jnp.float32)
    tile_rows = block_shape(q.scheme.block, (rows, depth))[0]
    scale = spread(scale, (tile_rows, 1), (rows, scale.shape[1]))
    row_scale = jnp.float32(1) if q.tensor_scale is None else q.tensor_scale
    return _Operand(
        codes, jnp.broadcast_to(scale, (rows, scale.shape[1])), jnp.broadcast_to(row_scale, rows)
    )


def _nibble_values(element: Format) -> list[int] | None:
    """List the values of a 4-bit format's codes in units of the least, if all are integers."""
    if element.bits != 4 or element.has_nan:
        return None
    if not isinstance(element, FloatFormat):
        return [*range(8), *range(-8, 0)]
    implicit_bit = 1 << element.mantissa_bits
    fields = (divmod(code, implicit_bit) for code in range(8))
    magnitudes = [
        (implicit_bit + fraction) << (exponent - 1) if exponent else fraction
        for exponent, fraction in fields
    ]
    return [*magnitudes, *(-each for each in magnitudes)]


def _element_settings(element: Format) -> tuple[float, ...]:
    """Give the words of an `Element` of csrc/scaled_operand.h."""
    no_table, no_fields = (0,) * 4, (0,) * 6
    if values := _nibble_values(element):
        unit = element.smallest if isinstance(element, FloatFormat) else 1.0
        table = np.array(values, np.int8).view(np.int32).tolist()
        return _NIBBLE, unit, -min(values), *table, *no_fields
    if not isinstance(element, FloatFormat):
        return _INT8, 1.0, -int(element.min), *no_table, *no_fields
    sign = 1 << (element.bits - 1)
    exponent = sign - (1 << element.mantissa_bits)
    mask_and_pattern = {
        "ieee": (exponent, exponent),
        "fn": (sign - 1, sign - 1),
        "fnuz": (2 * sign - 1, sign),
        "finite": (0, 1),
    }[element.specials]
    fields = element.bits, element.mantissa_bits, element.bias
    return _FLOAT, 1.0, 0, *no_table, *fields, *mask_and_pattern, element.specials == "ieee"


def _folds_into_bf16(a: Scheme, b: Scheme) -> bool:
    """Say whether the block scales may multiply the elements before a bf16 dot."""

    def is_exact(scheme: Scheme) -> bool:
        element, scale = scheme.element, scheme.scale_format
        if scale is None or isinstance(scheme.block, str) or scheme.nested:
            return False
        return element.precision + scale.precision <= 8

    # A tensor scale that waits on one side alone could leave the sum outside float32's range.
    return is_exact(a) and is_exact(b) and a.two_level == b.two_level


def _multiply(a: _Operand, b: _Operand, settings: tuple[float, ...]) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def multiply(a: _Operand, b: _Operand) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(a.codes), len(b.codes)), jnp.float32)
        return library.call("scaled_matmul", result, [*a, *b], settings)

    @multiply.def_vmap
    def _(size: int, batched: list, a: _Operand, b: _Operand) -> tuple[jax.Array, bool]:
        def at(index: jax.Array) -> jax.Array:
            return multiply(*jax.tree.map(lambda x, has: x[index] if has else x, [a, b], batched))

        if any(batched[1]) or not size:
            return lax.map(at, jnp.arange(size)), True
        # A batch on the left alone is more rows, for which `b` is packed once.
        stack = jax.tree.map(lambda x, has: x if has else lax.broadcast(x, [size]), a, batched[0])
        y = multiply(jax.tree.map(lambda x: lax.collapse(x, 0, 2), stack), b)
        return y.reshape(size, -1, y.shape[1]), True

    return multiply(a, b)
