"""The operands of an emulated product: rounded to their formats, and parted from their scales."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.emulation.accumulators import Accumulator
from numfmt.emulation.factors import OF_ZERO, Factors, split, times
from numfmt.emulation.inputs import Input, input_of
from numfmt.formats import FloatFormat, Format, decode, get_format, round_to
from numfmt.formats.registry import FP32
from numfmt.formats.widening import as_real, is_wide, to_device, widen
from numfmt.quant import QArray, Scheme, dequantize, quantize
from numfmt.quant.blocks import spread
from numfmt.quant.decoding import stored_scale
from numfmt.quant.scheme import difference
from numfmt.quant.storage import from_stored, moves_inputs, stored_codes
from numfmt.tracing.differentiating import differentiated_as


class Operand(NamedTuple):
    """An operand's parts, each float32 in the operand's shape. Their product is its value.

    Attributes:
      elements: the values of the element format.
      inner_scale: the block scales that the instruction applies, or None.
      outer_scale: the scales that multiply a finished sum, or None.
    """

    elements: jax.Array
    inner_scale: jax.Array | None
    outer_scale: jax.Array | None


def as_array(x: ArrayLike | QArray, wanted: Format | Scheme | None) -> jax.Array | QArray:
    """Put an operand on the device, in such a way that its rounding to `wanted` is the only one."""
    if isinstance(x, QArray):
        return x
    x = as_real(x)
    return jnp.asarray(x) if wanted in (None, FP32) else to_device(x)


def storage_of(x: jax.Array | QArray, wanted: Format | Scheme | None) -> Format | Scheme:
    """Return the format or scheme in which an operand is multiplied."""
    if isinstance(x, QArray):
        scheme = x.scheme
        if isinstance(wanted, Scheme):
            agrees = difference(scheme, wanted) is None
        else:
            agrees = wanted in (None, scheme.element)
        if wanted is not None and not agrees:
            raise ValueError(f"inputs is {wanted.name}, but an operand is in {scheme.name} already")
        return scheme
    if wanted is not None:
        return wanted
    if is_wide(x) or x.dtype.name in ("bool", "int16", "uint16"):
        raise ValueError(f"{x.dtype} is no format, so name one with inputs=")
    return get_format(x.dtype)


def prepared(
    x: jax.Array | QArray, storage: Format | Scheme, axis: int
) -> tuple[Operand, jax.Array]:
    """Round an operand whose K is `axis`. Return its parts, and its differentiable value."""
    if isinstance(x, QArray):
        return _parts(lax.stop_gradient(x), axis), dequantize(x)
    if isinstance(storage, Scheme):
        q = quantize(lax.stop_gradient(x), storage, axis)
        return _parts(q, axis), straight_through(dequantize(q), x)
    values = rounded(x, storage)
    return Operand(values, None, None), straight_through(values, x)


def rounded(x: jax.Array, fmt: Format) -> jax.Array:
    """Round to nearest, as float32 with no derivative. Overflow follows the format."""
    x = lax.stop_gradient(x)
    if fmt == FP32:
        return x.astype(jnp.float32) if is_wide(x) else widen(x)
    return round_to(widen(x), fmt, saturate=False)


def straight_through(values: jax.Array, x: jax.Array) -> jax.Array:
    """Give float32 `values` the derivative of `x`, if it has one."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return values
    return differentiated_as(values, lambda x: x.astype(jnp.float32), x)


def factors(operand: Operand, given: Input, accumulator: Accumulator | Format) -> Factors:
    """Split the values that reach an instruction, as the accumulator reads them."""
    method = accumulator.method if isinstance(accumulator, Accumulator) else None
    element = given.element
    is_aligned = method is not None and isinstance(element, FloatFormat)
    values = split(operand.elements, element.min_exponent if is_aligned else -126)  # type: ignore[union-attr]
    if method == "pairwise":
        return flushed(values)
    if method == "blockwise":  # Only the scales' exponents take part in the alignment.
        values = Factors(operand.elements, jnp.where(operand.elements == 0, OF_ZERO, 0))
    if operand.inner_scale is None or given.scale is None:
        return values
    return times(values, split(operand.inner_scale, given.scale.min_exponent))


def flushed(x: Factors) -> Factors:
    """Turn subnormals, and zeros of either sign, into +0."""
    is_tiny = (abs(x.significand) < 1) | (x.exponent < -126)
    return Factors(jnp.where(is_tiny, 0, x.significand), jnp.where(is_tiny, OF_ZERO, x.exponent))


def _parts(q: QArray, axis: int) -> Operand:
    scheme = q.scheme
    if q.axis != axis and not scheme.transposable:
        raise ValueError(f"{q} must be quantized along K, which is its axis {axis}")
    if moves_inputs(q):
        raise ValueError(f"an accumulator takes no rotation, permutation or channel scale: {q}")
    codes = stored_codes(q)
    elements = decode(codes, scheme.element)
    if scheme.implied_zero:
        elements -= scheme.implied_zero

    inner = outer = None
    if scheme.scale_format is not None:
        scale = spread(stored_scale(q), scheme.block, codes.shape)
        inner, outer = (None, scale) if input_of(scheme).scale is None else (scale, None)
    if q.tensor_scale is not None:
        whole = lax.expand_dims(q.tensor_scale, range(q.tensor_scale.ndim, codes.ndim))
        outer = whole if outer is None else outer * whole

    def in_place(stored: jax.Array) -> jax.Array:
        return from_stored(q, jnp.broadcast_to(stored, codes.shape)).reshape(q.shape)

    return jax.tree.map(in_place, Operand(elements, inner, outer))
