"""Decoding codes to float32."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.bits import INFINITY, QUIET_NAN, from_bits, to_bits
from numfmt.formats.posits import posit_values
from numfmt.formats.registry import FormatLike, get_format
from numfmt.formats.types import FloatFormat, Format, PositFormat, TableFormat, code_dtype


def decode(codes: ArrayLike, fmt: FormatLike) -> jax.Array:
    """Turn codes into their float32 values.

    Args:
      codes: unpacked integers. Bits above the format's width are ignored.
      fmt: a format, or its name or dtype.

    Returns:
      A float32 array, in the shape of `codes`.

    Raises:
      TypeError: if the codes are not integers.
      ValueError: if the format is unknown.

    Examples:
      >>> float(decode(0b0_0111_100, "e4m3"))
      1.5
    """
    return _decode(as_codes(codes), get_format(fmt))


def as_codes(codes: ArrayLike) -> jax.Array:
    """Convert `codes` to an array, and refuse it unless it holds integers."""
    array = jnp.asarray(codes)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"codes must be integers, not {array.dtype}; encode values to get codes")
    return array


def codes_of(x: jax.Array, fmt: Format) -> jax.Array:
    """View an array that already has the format's own dtype, or holds codes, as its codes."""
    if fmt.bits == 4 and x.dtype != jnp.uint8:
        return x.view(jnp.uint4).astype(jnp.uint8)
    return x.view(code_dtype(fmt.bits))


@functools.partial(jax.jit, static_argnames="fmt")
def _decode(codes: jax.Array, fmt: Format) -> jax.Array:
    mask = (1 << fmt.bits) - 1
    codes = codes.astype(jnp.uint32) & np.uint32(mask)
    if isinstance(fmt, FloatFormat):
        return from_bits(_float_bits(codes, fmt))
    if isinstance(fmt, PositFormat):
        return posit_values(codes, fmt)
    if isinstance(fmt, TableFormat):
        return look_up(codes, fmt.by_code)
    least = int(fmt.min / fmt.smallest)
    above_least = (codes.astype(jnp.int32) - least) & mask
    whole = (above_least + least).astype(jnp.float32)
    return whole if fmt.smallest == 1 else whole * fmt.smallest


def look_up(index: jax.Array, table: Sequence[float]) -> jax.Array:
    """Compute `table[index]` in float32.

    A short table becomes a tree of selects, which XLA can vectorize.
    """
    if len(table) > 16:
        return jnp.asarray(table, jnp.float32)[index]
    level = [jnp.full(index.shape, value, jnp.float32) for value in table]
    bit = 1
    while len(level) > 1:
        is_set = (index & bit) != 0
        level = [jnp.where(is_set, b, a) for a, b in zip(level[::2], level[1::2], strict=True)]
        bit *= 2
    return level[0]


def _float_bits(codes: jax.Array, fmt: FloatFormat) -> jax.Array:
    """Return the float32 bits of codes, with their signs, infinities and NaNs."""
    width = fmt.exponent_bits + fmt.mantissa_bits
    magnitude = codes & np.uint32((1 << width) - 1)
    if fmt.flush_to_zero:
        magnitude = jnp.where(magnitude < 1 << fmt.mantissa_bits, 0, magnitude)
    bits = _finite_bits(magnitude.astype(jnp.int32), fmt).astype(jnp.uint32)
    if fmt.nan_replaces_negative_zero:
        bits = jnp.where(codes == np.uint32(1 << width), QUIET_NAN, bits)
    elif fmt.has_nan:
        bits = jnp.where(magnitude > fmt.max_code, QUIET_NAN, bits)
    if fmt.has_infinity:
        bits = jnp.where(magnitude == fmt.max_code + 1, INFINITY, bits)
    return bits | ((codes >> width) << 31) if fmt.signed else bits


def _finite_bits(magnitude: jax.Array, fmt: FloatFormat) -> jax.Array:
    """Return the float32 bits of unsigned codes, as if none of them were infinity or NaN."""
    mantissa_bits = fmt.mantissa_bits
    shift = 23 - mantissa_bits
    if fmt.bias == 127 and fmt.subnormals:  # The exponent field is float32's own.
        return magnitude << shift
    if fmt.smallest >= 2.0**-126:
        normal = (magnitude << shift) + ((127 - fmt.bias) << 23)
        if not fmt.subnormals:
            return normal
        subnormal = to_bits(magnitude.astype(jnp.float32) * fmt.smallest).astype(jnp.int32)
        return jnp.where(magnitude < 1 << mantissa_bits, subnormal, normal)
    # Some values are float32 subnormals, which a multiplication would flush.
    exponent = jnp.maximum(magnitude >> mantissa_bits, int(fmt.subnormals))
    significand = magnitude - ((exponent - 1) << mantissa_bits)
    power = exponent - fmt.bias - mantissa_bits
    normal = to_bits(significand.astype(jnp.float32)).astype(jnp.int32) + (power << 23)
    return jnp.where(normal >= 1 << 23, normal, significand << (power + 149))
