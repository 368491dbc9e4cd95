"""The steps from a `QArray`'s leaves to its values, which `dequantize` takes."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from numfmt.formats import FloatFormat, Format, PositFormat, decode
from numfmt.formats.decoding import codes_of
from numfmt.formats.hadamard import hadamard
from numfmt.formats.narrowing import is_narrower, within_both
from numfmt.formats.posits import posits_around
from numfmt.quant.blocks import spread
from numfmt.quant.elements import Grid, decode_elements
from numfmt.quant.scale_codes import decode_scales
from numfmt.quant.sharding import partitioned, spec_of
from numfmt.quant.storage import from_stored, moves_inputs, stored_codes, stored_zero_codes
from numfmt.tracing.program import is_packed

if TYPE_CHECKING:
    from numfmt.quant.qarray import QArray


def decoded(q: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Return the values of `q`, sharded as its codes are."""
    stored_spec = spec_of(q.data)
    spec = []
    for axis in q._axes:
        spec.append(stored_spec[axis])
        if axis == -1:  # If it is shown as several axes, only the first of them is split.
            spec.extend(None for _ in q._span[1:])
    return partitioned(lambda q: _dequantize(q, jnp.dtype(dtype)), spec, q)


def unnested(leaf: Any) -> jax.Array:
    """Return a leaf of scales or offsets as an array, decoding it if it is itself quantized."""
    return decoded(leaf) if is_packed(leaf) else leaf


def stored_terms(q: QArray, leaf: jax.Array | QArray) -> jax.Array:
    """Decode `leaf`, which holds the scales or the offsets of `q`, to float32."""
    fmt = q.scheme.scale_format
    assert leaf is not None and fmt is not None
    return decode_scales(codes_of(unnested(leaf), fmt), fmt)


def stored_scale(q: QArray) -> jax.Array:
    """Decode the block scales to float32, without the tensor scale."""
    return stored_terms(q, q._scale)


def stored_offset(q: QArray, shape: tuple[int, ...]) -> jax.Array:
    """Return the offset of each code, in a form that broadcasts to the stored `shape`."""
    return spread(stored_terms(q, q._offset), q.scheme.block, shape)


def stored_grid(q: QArray, shape: tuple[int, ...]) -> Grid:
    """Return each code's step and zero point, in a form that broadcasts to the stored `shape`."""
    step = stored_scale(q)
    if q.tensor_scale is not None:
        step *= lax.expand_dims(q.tensor_scale, range(q.tensor_scale.ndim, step.ndim))
    zero: jax.Array | int = q.scheme.implied_zero
    if not q.scheme.symmetric:
        zero = spread(decode(stored_zero_codes(q), q.scheme.element), q.scheme.block, shape)
    return Grid(spread(step, q.scheme.block, shape), zero)


def stored_values(q: QArray) -> jax.Array:
    """Decode the codes in stored order, before any permutation, rotation or channel scale."""
    codes = stored_codes(q)
    if q.scheme.scale_format is None:
        values = decode(codes, q.scheme.element)
    else:
        values = decode_elements(codes, stored_grid(q, codes.shape), q.scheme)
    if q.scheme.offsets:
        # The select stops a fused multiply-add, which would skip a rounding.
        values = jnp.where(values == values, values, jnp.nan) - stored_offset(q, codes.shape)
    return values


def in_place(q: QArray, stored: jax.Array) -> jax.Array:
    """Permute, rotate, scale and transpose an array with an entry for each code, as `q` says."""
    if q.permutation is not None:
        index = jnp.argsort(q.permutation)
        index = lax.expand_dims(index, range(index.ndim - 1, stored.ndim - 1))
        stored = jnp.take_along_axis(stored, index, -1)
    if q.rotation > 1:
        stored = hadamard(stored, q.rotation)
    if q.channel_scale is not None:
        factors = q.channel_scale.astype(jnp.float32)
        stored *= lax.expand_dims(factors, range(factors.ndim - 1, stored.ndim - 1))
    return from_stored(q, stored).reshape(q.shape)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QArray, dtype: DTypeLike) -> jax.Array:
    values = in_place(q, stored_values(q))
    if not is_narrower(dtype):
        return values.astype(dtype)

    # A value at most one step past the end of the type's range got there by rounding, and is
    # clamped. Anything further out was never in range, and overflows as in any cast.
    element = q.scheme.element
    largest = float(jnp.finfo(dtype).max)
    top_step = _relative_step(element, largest)
    rounded_out = (jnp.abs(values) > largest) & (jnp.abs(values) / (1 + top_step) <= largest)
    if q.scheme.scale_format is None and not moves_inputs(q):
        fits = rounded_out | (jnp.abs(values) <= largest)
        return jnp.where(fits, within_both(values, element, dtype), values).astype(dtype)
    return jnp.where(rounded_out, jnp.copysign(largest, values), values).astype(dtype)


def _relative_step(element: Format, magnitude: float) -> float:
    """Bound the step between elements that round a value of this size, as a share of the value."""
    if isinstance(element, FloatFormat):
        return 2.0**-element.mantissa_bits
    if isinstance(element, PositFormat) and magnitude < element.max:
        low, high = posits_around(magnitude, element)
        return high / low - 1
    return 2.0 ** (2 - element.bits)
