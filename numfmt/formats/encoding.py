"""Rounding values to the codes of a format, and to its values."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.bits import INFINITY, MAGNITUDE, SIGN, to_bits
from numfmt.formats.decoding import codes_of, decode
from numfmt.formats.narrowing import within_both
from numfmt.formats.posits import posit_codes
from numfmt.formats.registry import FP16, FormatLike, get_format, native_dtype
from numfmt.formats.rounding import (
    Rounding,
    check_rounding,
    never_overflows,
    round_magnitude,
    round_to_integer,
)
from numfmt.formats.tables import table_codes
from numfmt.formats.types import (
    FixedFormat,
    FloatFormat,
    Format,
    IntFormat,
    PositFormat,
    TableFormat,
    code_dtype,
)
from numfmt.formats.widening import as_real, from_float32, is_wide, to_device, widen
from numfmt.tracing.differentiating import differentiated_as


def encode(
    x: ArrayLike,
    fmt: FormatLike,
    rounding: Rounding = "nearest_even",
    saturate: bool = True,
    key: jax.Array | None = None,
    *,
    random_bits: int | None = None,
) -> jax.Array:
    """Round `x` once, from its own precision, and return unsigned, unpacked codes.

    With `saturate`, values out of range and infinities become the nearest end of the range.
    Without it they become infinity, or else NaN; a format that has neither still clamps, and so
    does a posit for finite values.
    In a format with no NaN, NaN becomes a zero, as in ml_dtypes; `round_to` keeps it.

    Args:
      x: real numbers of any type and shape.
      fmt: a format, or its name or dtype.
      rounding: `"nearest_even"`, `"nearest_away"`, `"toward_zero"`, `"up"`, `"down"`, `"odd"` or
        `"stochastic"`.
      saturate: whether values out of range are clamped.
      key: a random key, for stochastic rounding only.
      random_bits: how many random bits stochastic rounding has for each value, from 1 to 31. They
        are the lowest of `jax.random.bits(key, x.shape, jnp.uint32)`. By default it has enough.

    Returns:
      One code for each value, in the narrowest unsigned type that holds it.

    Raises:
      ValueError: if the format or the rounding is unknown, or an option does not suit the rounding.

    Examples:
      >>> encode(jnp.array([1.5, -1000.0]), "e4m3").tolist()
      [60, 254]
    """
    fmt = get_format(fmt)
    x = as_real(x)
    check_rounding(rounding, key, random_bits)
    check_rounds_once(x, fmt, random_bits)
    return _encode(to_device(x), fmt, rounding, saturate, random_bits, key)


def round_to(
    x: ArrayLike,
    fmt: FormatLike,
    rounding: Rounding = "nearest_even",
    saturate: bool = True,
    key: jax.Array | None = None,
    *,
    random_bits: int | None = None,
) -> jax.Array:
    """Round `x` to the values that `encode` picks, with a straight-through gradient.

    NaN stays NaN in every format. Integer input gives float32. Where `x`'s dtype cannot hold an end
    of the format's range, or the reverse, the range ends at the last value that both hold.

    Args:
      x: real numbers of any type and shape.
      fmt: a format, or its name or dtype.
      rounding: one of the modes that `encode` lists.
      saturate: whether values out of range are clamped.
      key: a random key, for stochastic rounding only.
      random_bits: how many random bits stochastic rounding has for each value, as in `encode`.

    Returns:
      An array of `x`'s shape and dtype.

    Raises:
      ValueError: as `encode` does.

    Examples:
      >>> float(round_to(jnp.pi, "bf16"))
      3.140625
    """
    fmt = get_format(fmt)
    x = as_real(x)
    check_rounding(rounding, key, random_bits)
    check_rounds_once(x, fmt, random_bits)
    rounded = _round_to(to_device(x), fmt, rounding, saturate, random_bits, float_dtype(x), key)
    return from_float32(rounded, float_dtype(x)) if isinstance(x, np.ndarray) else rounded


def float_dtype(x: jax.Array | np.ndarray) -> np.dtype:
    """Return the type in which rounded values of `x` are handed back."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(x.dtype if is_float else jnp.float32)


def straight_through(function: Callable[..., jax.Array], x: jax.Array, *rest: Any) -> jax.Array:
    """Compute `function(x, *rest)` in `x`'s dtype, and differentiate it as the identity in `x`."""

    def forward(x: jax.Array, rest: tuple) -> jax.Array:
        return from_float32(function(x, *rest), float_dtype(x))

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return forward(x, rest)
    # Not x + stop_gradient(y - x): that rounds twice, and turns infinity into NaN.
    identity = jax.custom_jvp(lambda x, rest: differentiated_as(forward(x, rest), lambda x: x, x))
    identity.defjvp(lambda primals, tangents: (identity(*primals), tangents[0]))
    return identity(x, rest)


def check_rounds_once(x: jax.Array | np.ndarray, fmt: Format, random_bits: int | None) -> None:
    """Refuse wide input if float32, which it passes through, has too few bits to spare."""
    if isinstance(fmt, TableFormat) or not is_wide(x):
        return
    spare_bits = 24 - fmt.precision
    if isinstance(fmt, FloatFormat):
        spare_bits = min(spare_bits, fmt.min_exponent - fmt.mantissa_bits + 149)
    if spare_bits < 2 + (random_bits or 0):
        with_random_bits = f" with {random_bits} random bits" if random_bits else ""
        raise ValueError(
            f"{fmt.name}{with_random_bits} is too close to float32 to round {x.dtype} input only "
            "once; convert the input to float32 first"
        )


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _round_to(
    x: jax.Array,
    fmt: Format,
    rounding: Rounding,
    saturate: bool,
    random_bits: int | None,
    dtype: np.dtype,
    key: jax.Array | None,
) -> jax.Array:
    def rounded(x: jax.Array, key: jax.Array | None) -> jax.Array:
        values = decode(_encode(x, fmt, rounding, saturate, random_bits, key), fmt)
        values = within_both(values, fmt, dtype)
        return values if fmt.has_nan else jnp.where(jnp.isnan(x), jnp.nan, values)

    return straight_through(rounded, x, key)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _encode(
    x: jax.Array,
    fmt: Format,
    rounding: Rounding,
    saturate: bool,
    random_bits: int | None,
    key: jax.Array | None,
) -> jax.Array:
    return encode_with(x, fmt, rounding, random_words(key, x.shape), saturate, random_bits)


def random_words(key: jax.Array | None, shape: tuple[int, ...]) -> jax.Array | None:
    """Draw the word of each value. Users rely on this very draw, to repeat it in other tools."""
    return None if key is None else jax.random.bits(key, shape, jnp.uint32)


@functools.partial(jax.jit, static_argnames=("fmt", "rounding", "saturate", "random_bits"))
def encode_with(
    x: jax.Array,
    fmt: Format,
    rounding: Rounding,
    random: jax.Array | None,
    saturate: bool = True,
    random_bits: int | None = None,
) -> jax.Array:
    """Encode as `encode` does, given a `random` uint32 for each value in place of a key."""
    if not saturate and x.dtype.name == str(native_dtype(fmt)):
        return codes_of(x, fmt)
    bits = to_bits(widen(x))
    if not fmt.has_nan and not isinstance(fmt, FloatFormat):
        bits = jnp.where(bits & MAGNITUDE > INFINITY, 0, bits)
    if isinstance(fmt, FloatFormat):
        # NumPy's own cast to float16 keeps a NaN's payload; those of ml_dtypes do not.
        payload = fmt == FP16 and x.dtype.itemsize >= 4
        magnitudes = _float_magnitudes(bits, fmt, rounding, random, random_bits)
        codes = _float_codes(magnitudes, bits, fmt, rounding, saturate, payload)
    elif isinstance(fmt, PositFormat):
        codes = posit_codes(bits, fmt, rounding, saturate, random, random_bits)
    elif isinstance(fmt, TableFormat):
        codes = table_codes(bits, fmt, rounding, random, random_bits)
    else:
        codes = _fixed_point_codes(bits, fmt, rounding, random, random_bits)
    return codes.astype(code_dtype(fmt.bits))


def _fixed_point_codes(
    bits: jax.Array,
    fmt: IntFormat | FixedFormat,
    rounding: Rounding,
    random: jax.Array | None,
    random_bits: int | None,
) -> jax.Array:
    """Encode float32 `bits`, none of which is NaN, as a whole number of the format's steps."""
    fraction_bits = fmt.fraction_bits if isinstance(fmt, FixedFormat) else 0
    steps = round_to_integer(
        bits, rounding, random, random_bits, width=fmt.bits, fraction_bits=fraction_bits
    )
    least = int(fmt.min / fmt.smallest)
    most = int(fmt.max / fmt.smallest)
    return jnp.clip(steps, least, most) & ((1 << fmt.bits) - 1)


def _float_magnitudes(
    bits: jax.Array,
    fmt: FloatFormat,
    rounding: Rounding,
    random: jax.Array | None,
    random_bits: int | None,
) -> jax.Array:
    """Round float32 `bits` to unsigned codes, as if the format's range had no upper end."""
    mantissa_bits = fmt.mantissa_bits
    min_exponent = fmt.min_exponent
    first_normal = 1 << mantissa_bits
    is_like_e8m0 = not fmt.subnormals and mantissa_bits == 0
    if is_like_e8m0 and rounding == "nearest_even":
        rounding = "nearest_away"  # This follows ml_dtypes: the only significand, 1, is odd.
    elif is_like_e8m0 and rounding == "odd":
        # With one more binade, an even number of codes is taken off below, so odd ones stay odd.
        min_exponent -= 1
        first_normal += 1
    codes = round_magnitude(bits, min_exponent, mantissa_bits, rounding, random, random_bits)
    if not fmt.subnormals:
        return jnp.maximum(codes, first_normal) - first_normal
    return jnp.where(codes < first_normal, 0, codes) if fmt.flush_to_zero else codes


def _float_codes(
    codes: jax.Array,
    bits: jax.Array,
    fmt: FloatFormat,
    rounding: Rounding,
    saturate: bool,
    keep_payload: bool,
) -> jax.Array:
    """Finish the `_float_magnitudes` of float32 `bits`: limit the range, then add sign and NaN."""
    mantissa_bits = fmt.mantissa_bits
    magnitude = bits & MAGNITUDE
    largest = np.uint32(fmt.max_code)
    clamps = saturate or not fmt.has_nan
    if fmt.min_exponent + (fmt.max_code >> mantissa_bits) > 127:
        # In so wide a format, infinity need not have rounded out of range.
        codes = jnp.where(magnitude == INFINITY, largest + 1, codes)
    if clamps:
        codes = jnp.minimum(codes, largest)
    else:  # The code after the largest is infinity, or else NaN.
        stays_finite = never_overflows(bits, rounding, fmt.max_code)
        codes = jnp.minimum(codes, jnp.where(stays_finite, largest, largest + 1))

    invalid = magnitude > INFINITY
    if not fmt.signed and fmt.has_nan:
        invalid |= bits > SIGN
    elif not fmt.signed:
        codes = jnp.where(bits > SIGN, 0, codes)
    if not fmt.subnormals and not clamps:
        invalid |= magnitude == 0

    sign_place = fmt.exponent_bits + mantissa_bits
    sign = (bits >> 31) << sign_place if fmt.signed else jnp.zeros_like(bits)
    if fmt.specials == "finite":  # As in ml_dtypes, NaN becomes the zero of the other sign.
        sign_bit = np.uint32(1 << sign_place if fmt.signed else 0)
        return jnp.where(invalid, sign ^ sign_bit, codes | sign)
    if fmt.nan_replaces_negative_zero:
        return jnp.where(
            invalid, np.uint32(1 << sign_place), jnp.where(codes == 0, 0, codes | sign)
        )
    nan: jax.Array | np.uint32 = largest + 1
    if fmt.specials == "ieee" and keep_payload:
        nan += jnp.maximum((bits & 0x7F_FFFF) >> (23 - mantissa_bits), 1)
    elif fmt.specials == "ieee":
        nan += 1 << (mantissa_bits - 1)
    elif fmt.specials == "extended":
        nan += 1
    return jnp.where(invalid, nan, codes) | sign
