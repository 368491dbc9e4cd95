"""Rounding values to the codes of a format, and to its values."""

import functools
import itertools
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.bits import INFINITY, MAGNITUDE, SIGN, ordered, to_bits
from numfmt.formats.decoding import codes_of, decode
from numfmt.formats.narrowing import within_both
from numfmt.formats.registry import FP16, FormatLike, get_format, native_dtype
from numfmt.formats.rounding import (
    Rounding,
    check_rounding,
    round_magnitude,
    round_to_integer,
    truncates,
)
from numfmt.formats.types import FloatFormat, Format, IntFormat, TableFormat, code_dtype
from numfmt.formats.widening import as_real, from_float32, is_wide, to_device, widen
from numfmt.tracing.differentiating import differentiated_as


def encode(
    x: ArrayLike,
    fmt: FormatLike,
    rounding: Rounding = "nearest_even",
    saturate: bool = True,
    key: jax.Array | None = None,
) -> jax.Array:
    """Round `x` once, from its own precision, and return unsigned, unpacked codes.

    With `saturate`, values out of range and infinities become the nearest end of the range.
    Without it they become infinity, or else NaN; a format that has neither still clamps.
    In a format with no NaN, NaN becomes a zero, as in ml_dtypes; `round_to` keeps it.

    Args:
      x: real numbers of any type and shape.
      fmt: a format, or its name or dtype.
      rounding: `"nearest_even"`, `"nearest_away"`, `"toward_zero"`, `"up"`, `"down"` or
        `"stochastic"`.
      saturate: whether values out of range are clamped.
      key: a random key, for stochastic rounding only.

    Returns:
      One code for each value, in the narrowest unsigned type that holds it.

    Raises:
      ValueError: if the format or the rounding is unknown, or `key` does not suit the rounding.

    Examples:
      >>> encode(jnp.array([1.5, -1000.0]), "e4m3").tolist()
      [60, 254]
    """
    fmt = get_format(fmt)
    x = as_real(x)
    _check(x, fmt, rounding, key)
    return _encode(to_device(x), fmt, rounding, saturate, key)


def round_to(
    x: ArrayLike,
    fmt: FormatLike,
    rounding: Rounding = "nearest_even",
    saturate: bool = True,
    key: jax.Array | None = None,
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
    _check(x, fmt, rounding, key)
    rounded = _round_to(to_device(x), fmt, rounding, saturate, float_dtype(x), key)
    return from_float32(rounded, float_dtype(x)) if isinstance(x, np.ndarray) else rounded


def float_dtype(x: jax.Array | np.ndarray) -> np.dtype:
    """Return the type in which rounded values of `x` are handed back."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(x.dtype if is_float else jnp.float32)


def straight_through(
    function: Callable[..., jax.Array], x: jax.Array, key: jax.Array | None
) -> jax.Array:
    """Compute `function(x, key)` in `x`'s dtype, and differentiate it as the identity."""

    def forward(x: jax.Array, key: jax.Array | None) -> jax.Array:
        return from_float32(function(x, key), float_dtype(x))

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return forward(x, key)
    # Not x + stop_gradient(y - x): that rounds twice, and turns infinity into NaN.
    identity = jax.custom_jvp(lambda x, key: differentiated_as(forward(x, key), lambda x: x, x))
    identity.defjvp(lambda primals, tangents: (identity(*primals), tangents[0]))
    return identity(x, key)


def _check(x: jax.Array | np.ndarray, fmt: Format, rounding: str, key: jax.Array | None) -> None:
    """Refuse a bad rounding mode, and input that could not be rounded just once."""
    check_rounding(rounding, key)
    if isinstance(fmt, FloatFormat) and is_wide(x):
        spare_bits = min(23, fmt.min_exponent + 149) - fmt.mantissa_bits
        if spare_bits < 2:
            raise ValueError(
                f"{fmt.name} is too close to float32 to round {x.dtype} input only once; "
                "convert the input to float32 first"
            )


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _round_to(
    x: jax.Array,
    fmt: Format,
    rounding: Rounding,
    saturate: bool,
    dtype: np.dtype,
    key: jax.Array | None,
) -> jax.Array:
    def rounded(x: jax.Array, key: jax.Array | None) -> jax.Array:
        values = decode(_encode(x, fmt, rounding, saturate, key), fmt)
        values = within_both(values, fmt, dtype)
        return values if fmt.has_nan else jnp.where(jnp.isnan(x), jnp.nan, values)

    return straight_through(rounded, x, key)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _encode(
    x: jax.Array, fmt: Format, rounding: Rounding, saturate: bool, key: jax.Array | None
) -> jax.Array:
    random = None if key is None else jax.random.bits(key, x.shape, jnp.uint32)
    return encode_with(x, fmt, rounding, random, saturate)


@functools.partial(jax.jit, static_argnames=("fmt", "rounding", "saturate"))
def encode_with(
    x: jax.Array, fmt: Format, rounding: Rounding, random: jax.Array | None, saturate: bool = True
) -> jax.Array:
    """Encode as `encode` does, given a `random` uint32 for each value in place of a key."""
    if not saturate and x.dtype.name == str(native_dtype(fmt)):
        return codes_of(x, fmt)
    bits = to_bits(widen(x))
    if isinstance(fmt, FloatFormat):
        # NumPy's own cast to float16 keeps a NaN's payload; those of ml_dtypes do not.
        payload = fmt == FP16 and x.dtype.itemsize >= 4
        codes = _float_codes(bits, fmt, rounding, saturate, random, payload)
    else:
        bits = jnp.where(bits & MAGNITUDE > INFINITY, 0, bits)
        if isinstance(fmt, IntFormat):
            value = round_to_integer(bits, rounding, random)
            codes = jnp.clip(value, fmt.min, fmt.max) & ((1 << fmt.bits) - 1)
        else:
            codes = _table_codes(bits, fmt, rounding, random)
    return codes.astype(code_dtype(fmt.bits))


def _float_codes(
    bits: jax.Array,
    fmt: FloatFormat,
    rounding: Rounding,
    saturate: bool,
    random: jax.Array | None,
    keep_payload: bool,
) -> jax.Array:
    """Encode float32 `bits` in a float format: round, limit the range, then add sign and NaN."""
    mantissa_bits = fmt.mantissa_bits
    magnitude = bits & MAGNITUDE
    if not fmt.subnormals and mantissa_bits == 0 and rounding == "nearest_even":
        rounding = "nearest_away"  # This follows ml_dtypes: the only significand, 1, is odd.
    codes = round_magnitude(bits, fmt.min_exponent, mantissa_bits, rounding, random)
    if not fmt.subnormals:
        first_normal = 1 << mantissa_bits
        codes = jnp.maximum(codes, first_normal) - first_normal

    largest = np.uint32(fmt.max_code)
    clamps = saturate or not fmt.has_nan
    if fmt.min_exponent + (fmt.max_code >> mantissa_bits) > 127:
        # In so wide a format, infinity need not have rounded out of range.
        codes = jnp.where(magnitude == INFINITY, largest + 1, codes)
    if clamps:
        codes = jnp.minimum(codes, largest)
    else:  # The code after the largest is infinity, or else NaN.
        stays_finite = truncates(bits, rounding) & (magnitude < INFINITY)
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
    if fmt.specials == "fnuz":
        return jnp.where(invalid, largest + 1, jnp.where(codes == 0, 0, codes | sign))
    nan: jax.Array | np.uint32 = largest + 1
    if fmt.specials == "ieee" and keep_payload:
        nan += jnp.maximum((bits & 0x7F_FFFF) >> (23 - mantissa_bits), 1)
    elif fmt.specials == "ieee":
        nan += 1 << (mantissa_bits - 1)
    return jnp.where(invalid, nan, codes) | sign


def _table_codes(
    bits: jax.Array, fmt: TableFormat, rounding: Rounding, random: jax.Array | None
) -> jax.Array:
    """Encode float32 `bits` in a table, by counting the thresholds that each value passes."""

    def steps_passed(mode: Rounding) -> jax.Array:
        position = ordered(bits)
        passed = [(position >= step).astype(jnp.int32) for step in table_steps(fmt, mode)]
        return functools.reduce(jnp.add, passed)

    if rounding != "stochastic":
        return steps_passed(rounding)
    assert random is not None
    below = jnp.minimum(steps_passed("down"), len(fmt.values) - 2)
    low = decode(below, fmt)
    high = decode(below + 1, fmt)
    chance = (random >> 9).astype(jnp.float32) * 2.0**-23
    return below + (chance * (high - low) < bits.view(jnp.float32) - low).astype(jnp.int32)


@functools.cache
def table_steps(fmt: TableFormat, rounding: Rounding) -> list[int]:
    """List, for each code but the first, the least float32 that rounds to it or to one above.

    Each is given as `ordered` gives it. Fractions keep the midpoints exact.
    """
    steps = []
    for code, (low, high) in enumerate(itertools.pairwise(fmt.values), start=1):
        middle = (Fraction(low) + Fraction(high)) / 2
        if rounding.startswith("nearest"):
            edge = middle
            inclusive = code % 2 == 0 if rounding == "nearest_even" else middle > 0
        elif rounding == "down" or (rounding == "toward_zero" and middle > 0):
            edge = Fraction(high)
            inclusive = True
        else:
            edge = Fraction(low)
            inclusive = False
        near = np.float32(float(edge))
        position = int(np.abs(near).view(np.int32)) * (-1 if near < 0 else 1)
        reaches = Fraction(float(near)) > edge or (inclusive and Fraction(float(near)) == edge)
        steps.append(position if reaches else position + 1)
    return steps
