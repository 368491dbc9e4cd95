"""Rounding to a float format whose widths are traced, so that a sweep compiles once."""

import functools
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.bits import INFINITY, MAGNITUDE, QUIET_NAN, SIGN, from_bits, to_bits
from numfmt.formats.decoding import decode
from numfmt.formats.encoding import (
    check_rounds_once,
    encode_with,
    float_dtype,
    random_words,
    straight_through,
)
from numfmt.formats.narrowing import is_narrower
from numfmt.formats.registry import get_format
from numfmt.formats.rounding import Rounding, check_rounding, never_overflows, round_magnitude
from numfmt.formats.types import FloatFormat, Specials, reserved_codes
from numfmt.formats.widening import as_real, from_float32, is_wide, to_device, widen


def round_to_bits(
    x: ArrayLike,
    *,
    exponent_bits: ArrayLike,
    mantissa_bits: ArrayLike,
    specials: Specials = "ieee",
    rounding: Rounding = "nearest_even",
    saturate: bool = True,
    key: jax.Array | None = None,
    random_bits: int | None = None,
) -> jax.Array:
    """Round `x` as `round_to` does, to a float format whose widths may be traced.

    The format is `FloatFormat(exponent_bits, mantissa_bits, specials=specials)`. Traced widths
    cannot raise an error, so those that `round_to` would refuse make every result NaN.

    Args:
      x: real numbers of any type and shape.
      exponent_bits: one integer, from 1 to 8.
      mantissa_bits: one integer, from 0 to 23. With `specials="ieee"` the least is 1.
      specials: which codes are not numbers, as in `FloatFormat`.
      rounding: one of the modes that `encode` lists.
      saturate: whether values out of range are clamped.
      key: a random key, for stochastic rounding only.
      random_bits: how many random bits stochastic rounding has for each value, as in `encode`.

    Returns:
      An array of `x`'s shape and dtype, with a straight-through gradient.

    Raises:
      TypeError: unless each width is one integer.
      ValueError: as `round_to` does, and for widths that are not traced, as `FloatFormat` does.

    Examples:
      >>> rounded = lambda m: round_to_bits(jnp.float32(0.3), exponent_bits=5, mantissa_bits=m)
      >>> jax.vmap(rounded)(jnp.array([1, 2, 5])).tolist()
      [0.25, 0.3125, 0.296875]
    """
    x = as_real(x)
    check_rounding(rounding, key, random_bits)
    if specials not in get_args(Specials):
        raise ValueError(f"specials must be one of {get_args(Specials)}, not {specials!r}")
    exponent = _as_width(exponent_bits, "exponent_bits")
    mantissa = _as_width(mantissa_bits, "mantissa_bits")
    if not any(isinstance(width, jax.core.Tracer) for width in (exponent, mantissa)):
        fmt = FloatFormat(int(exponent), int(mantissa), specials=specials)
        check_rounds_once(x, fmt, random_bits)
    spare_bits = 2 + (random_bits or 0) if is_wide(x) else 0
    settings = _Settings(specials, rounding, saturate, random_bits, spare_bits, float_dtype(x))
    rounded = _round_to_bits(to_device(x), exponent, mantissa, key, settings)
    return from_float32(rounded, float_dtype(x)) if isinstance(x, np.ndarray) else rounded


class _Settings(NamedTuple):
    """What is static in a call."""

    specials: Specials
    rounding: Rounding
    saturate: bool
    random_bits: int | None
    spare_bits: int  # that float32 must have, for the input to be rounded only once
    dtype: np.dtype


class _Fields(NamedTuple):
    """The properties of a `FloatFormat`, as int32 arrays."""

    min_exponent: jax.Array
    mantissa_bits: jax.Array
    max_code: jax.Array


def _as_width(width: ArrayLike, name: str) -> jax.Array | np.ndarray:
    array = width if isinstance(width, jax.Array) else np.asarray(width)
    if array.ndim or not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be one integer, not {array.dtype}{list(array.shape)}; "
            "use jax.vmap to sweep it"
        )
    return array


@functools.partial(jax.jit, static_argnums=4)
def _round_to_bits(
    x: jax.Array,
    exponent_bits: jax.Array,
    mantissa_bits: jax.Array,
    key: jax.Array | None,
    settings: _Settings,
) -> jax.Array:
    fields, is_valid = _fields(exponent_bits, mantissa_bits, settings)

    def rounded(x: jax.Array, fields: _Fields, is_valid: jax.Array, key: jax.Array) -> jax.Array:
        bits = _rounded_bits(to_bits(widen(x)), fields, random_words(key, x.shape), settings)
        return jnp.where(is_valid, from_bits(bits), jnp.nan)

    return straight_through(rounded, x, fields, is_valid, key)


def _fields(
    exponent_bits: jax.Array, mantissa_bits: jax.Array, settings: _Settings
) -> tuple[_Fields, jax.Array]:
    """Describe the format, and say whether there is one with these widths."""
    least_mantissa_bits = 1 if settings.specials == "ieee" else 0
    is_valid = (exponent_bits >= 1) & (exponent_bits <= 8)
    is_valid &= mantissa_bits >= least_mantissa_bits
    is_valid &= mantissa_bits <= 23
    exponent_bits = exponent_bits.astype(jnp.int32)
    mantissa_bits = mantissa_bits.astype(jnp.int32)
    is_valid &= 23 - mantissa_bits >= settings.spare_bits
    bias = (1 << (exponent_bits - 1)) - 1
    magnitudes = 1 << (exponent_bits + mantissa_bits)
    max_code = magnitudes - 1 - reserved_codes(settings.specials, mantissa_bits, signed=True)
    is_valid &= (max_code > 0) & ((max_code >> mantissa_bits) - bias <= 127)
    return _Fields(1 - bias, mantissa_bits, max_code), is_valid


def _rounded_bits(
    bits: jax.Array, fields: _Fields, random: jax.Array | None, settings: _Settings
) -> jax.Array:
    """Round float32 `bits`, and return the float32 bits of the result."""
    specials = settings.specials
    rounding = settings.rounding
    max_code = fields.max_code.astype(jnp.uint32)
    codes = round_magnitude(
        bits, fields.min_exponent, fields.mantissa_bits, rounding, random, settings.random_bits
    )
    result = _decoded(jnp.minimum(codes, max_code), fields)
    if is_narrower(settings.dtype):
        result = jnp.minimum(result, _largest_of_both(fields, settings.dtype))
    if not settings.saturate and specials != "finite":
        overflows = (codes > max_code) & ~never_overflows(bits, rounding, max_code)
        beyond = INFINITY if specials in ("ieee", "extended") else QUIET_NAN
        result = jnp.where(overflows, beyond, result)
    result = jnp.where(bits & MAGNITUDE > INFINITY, QUIET_NAN, result)
    sign = bits & SIGN
    if specials in ("fnuz", "extended"):
        sign = jnp.where(result == 0, 0, sign)
    return result | sign


def _decoded(codes: jax.Array, fields: _Fields) -> jax.Array:
    """Return the float32 bits of unsigned codes that are numbers."""
    min_exponent, mantissa_bits, _ = fields
    codes = codes.astype(jnp.int32)
    normal = (codes << (23 - mantissa_bits)) + ((min_exponent + 126) << 23)
    smallest = from_bits((min_exponent - mantissa_bits + 127) << 23)
    subnormal = to_bits(codes.astype(jnp.float32) * smallest)
    # With float32's own exponent field, the shift alone gives the subnormals too.
    is_subnormal = (codes < 1 << mantissa_bits) & (min_exponent > -126)
    return jnp.where(is_subnormal, subnormal, normal.astype(jnp.uint32))


def _largest_of_both(fields: _Fields, dtype: np.dtype) -> jax.Array:
    """Return the float32 bits of the largest value that both the format and `dtype` hold."""
    held = get_format(dtype)
    largest = _decoded(fields.max_code, fields)
    in_dtype = decode(encode_with(from_bits(largest), held, "toward_zero", None), held)
    codes = round_magnitude(
        to_bits(in_dtype), fields.min_exponent, fields.mantissa_bits, "toward_zero", None
    )
    return _decoded(codes, fields)
