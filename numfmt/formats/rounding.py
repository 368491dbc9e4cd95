"""The six rounding modes, on the bits of a float32."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.bits import MAGNITUDE, SIGN, from_bits, to_bits

Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic"]


def check_mode(rounding: str) -> None:
    """Refuse an unknown rounding mode."""
    if rounding not in get_args(Rounding):
        raise ValueError(f"unknown rounding {rounding!r}; use {', '.join(get_args(Rounding))}")


def check_rounding(rounding: str, key: jax.Array | None) -> None:
    """Refuse an unknown mode, stochastic rounding with no key, and a key that is not used."""
    check_mode(rounding)
    if rounding == "stochastic" and key is None:
        raise ValueError("stochastic rounding needs a key, such as key=jax.random.key(0)")
    if rounding != "stochastic" and key is not None:
        raise ValueError(f"a key is used only by stochastic rounding, not by {rounding!r}")


def truncates(bits: jax.Array, rounding: Rounding) -> jax.Array:
    """Mark the values whose magnitude this mode never raises."""
    if rounding in ("up", "down"):
        return (bits >= SIGN) == (rounding == "up")
    return jnp.full(bits.shape, rounding == "toward_zero")


def round_magnitude(
    bits: jax.Array,
    min_exponent: int,
    mantissa_bits: int,
    rounding: Rounding,
    random: jax.Array | None,
) -> jax.Array:
    """Round |x| to a float with subnormals and no top exponent, and return its uint32 code.

    Stochastic rounding takes a `random` uint32 for each value.
    """
    magnitude = (bits & MAGNITUDE).astype(jnp.int32)
    lowest = min_exponent + 127  # the target's first normal binade, as a float32 exponent field
    if rounding == "nearest_even" and 1 <= mantissa_bits < 22 and mantissa_bits + 1 < lowest < 200:
        return _nearest_even(bits & MAGNITUDE, lowest, mantissa_bits)
    if lowest >= 1:
        exponent = jnp.clip(magnitude >> 23, 1, lowest)
    else:  # float32's subnormals are normal in the target
        normalized = to_bits(magnitude.astype(jnp.float32)).astype(jnp.int32) - (149 << 23)
        magnitude = jnp.where(magnitude < 1 << 23, normalized, magnitude)
        exponent = jnp.minimum(magnitude >> 23, lowest)
    # Below `lowest` this is the plain significand; above, the exponent's excess rides on top.
    significand = (magnitude - ((exponent - 1) << 23)).astype(jnp.uint32)
    if lowest < 1:
        significand = jnp.where((bits & MAGNITUDE) == 0, 0, significand)
    distance = (23 - mantissa_bits + lowest - exponent).astype(jnp.uint32)
    shift = jnp.minimum(distance, 31)
    dropped = (np.uint32(1) << shift) - 1

    if rounding == "nearest_even":
        is_odd = (significand >> shift) & 1
        increment = (dropped + is_odd) >> 1
    elif rounding == "nearest_away":
        increment = (dropped + 1) >> 1
    elif rounding == "stochastic":
        assert random is not None
        significand >>= distance - shift
        increment = random & dropped
    else:
        increment = jnp.where(truncates(bits, rounding), 0, dropped)
    return (significand + increment) >> shift


def _nearest_even(magnitude: jax.Array, lowest: int, mantissa_bits: int) -> jax.Array:
    """Round to nearest even in half the instructions, well inside float32's normal range."""
    shift = 23 - mantissa_bits
    just_under_half = (1 << (shift - 1)) - 1
    rebias = (lowest - 1) << 23
    offset = np.uint32((just_under_half - rebias) & 0xFFFF_FFFF)
    normal = (magnitude + offset + ((magnitude >> shift) & 1)) >> shift
    # Adding a float whose last place is the target's least value rounds to a multiple of that.
    magic = np.uint32((lowest + shift) << 23)
    subnormal = to_bits(from_bits(magnitude) + magic.view(np.float32)) - magic
    return jnp.where(magnitude < lowest << 23, subnormal, normal)


def round_to_integer(bits: jax.Array, rounding: Rounding, random: jax.Array | None) -> jax.Array:
    """Round float32 `bits` to int32.

    The result is exact up to 512, and past that only keeps growing.
    """
    # Small integers are the subnormals of a float whose last place is 1.
    magnitude = round_magnitude(bits, 8, 8, rounding, random).astype(jnp.int32)
    return jnp.where(bits >= SIGN, -magnitude, magnitude)
