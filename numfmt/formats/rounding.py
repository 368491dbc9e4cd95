"""The rounding modes, on the bits of a float32."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.bits import INFINITY, MAGNITUDE, SIGN, from_bits, to_bits

Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd", "stochastic"]
_MOST_RANDOM_BITS = 31


def check_mode(rounding: str) -> None:
    """Refuse an unknown rounding mode."""
    if rounding not in get_args(Rounding):
        raise ValueError(f"unknown rounding {rounding!r}; use {', '.join(get_args(Rounding))}")


def check_rounding(rounding: str, key: jax.Array | None, random_bits: int | None = None) -> None:
    """Refuse an unknown mode, stochastic rounding with no key, and an option that is not used."""
    check_mode(rounding)
    if rounding == "stochastic" and key is None:
        raise ValueError("stochastic rounding needs a key, such as key=jax.random.key(0)")
    if rounding != "stochastic" and key is not None:
        raise ValueError(f"a key is used only by stochastic rounding, not by {rounding!r}")
    if random_bits is None:
        return
    if rounding != "stochastic":
        raise ValueError(f"random_bits is used only by stochastic rounding, not by {rounding!r}")
    if not isinstance(random_bits, int | np.integer) or not 1 <= random_bits <= _MOST_RANDOM_BITS:
        raise ValueError(
            f"random_bits is a Python integer from 1 to {_MOST_RANDOM_BITS}, not {random_bits!r}"
        )


def truncates(bits: jax.Array, rounding: Rounding) -> jax.Array:
    """Mark the values whose magnitude this mode never raises."""
    if rounding in ("up", "down"):
        return (bits >= SIGN) == (rounding == "up")
    return jnp.full(bits.shape, rounding == "toward_zero")


def never_overflows(bits: jax.Array, rounding: Rounding, max_code: Any) -> jax.Array:
    """Mark the values that stop at the largest finite code, even without saturation."""
    stops = max_code % 2 == 1 if rounding == "odd" else truncates(bits, rounding)
    return stops & (bits & MAGNITUDE < INFINITY)


def round_magnitude(
    bits: jax.Array,
    min_exponent: Any,
    mantissa_bits: Any,
    rounding: Rounding,
    random: jax.Array | None,
    random_bits: int | None = None,
) -> jax.Array:
    """Round |x| to a float with subnormals and no top exponent, and return its uint32 code.

    Stochastic rounding takes a `random` uint32 for each value, and uses only its lowest
    `random_bits` if that is given. The exponent and the width are both integers or both int32
    arrays. An array of exponents must not go below float32's own.
    """
    magnitude = (bits & MAGNITUDE).astype(jnp.int32)
    lowest = min_exponent + 127  # the target's first normal binade, as a float32 exponent field
    is_static = not isinstance(lowest, jax.Array)
    is_well_inside = is_static and 1 <= mantissa_bits < 22 and mantissa_bits + 1 < lowest < 200
    reaches_lower = is_static and lowest < 1
    if rounding == "nearest_even" and is_well_inside:
        return _nearest_even(bits & MAGNITUDE, lowest, mantissa_bits)
    if not reaches_lower:
        exponent = jnp.clip(magnitude >> 23, 1, lowest)
    else:  # float32's subnormals are normal in the target
        normalized = to_bits(magnitude.astype(jnp.float32)).astype(jnp.int32) - (149 << 23)
        magnitude = jnp.where(magnitude < 1 << 23, normalized, magnitude)
        exponent = jnp.minimum(magnitude >> 23, lowest)
    # Below `lowest` this is the plain significand; above, the exponent's excess rides on top.
    significand = (magnitude - ((exponent - 1) << 23)).astype(jnp.uint32)
    if reaches_lower:
        significand = jnp.where((bits & MAGNITUDE) == 0, 0, significand)
    distance = (23 - mantissa_bits + lowest - exponent).astype(jnp.uint32)
    if random_bits is not None:
        assert random is not None
        return _drop_with_few_random_bits(significand, distance, random, random_bits)
    return drop_bits(significand, distance, rounding, truncates(bits, rounding), random)


def drop_bits(
    significand: jax.Array,
    count: jax.Array | np.uint32,
    rounding: Rounding,
    truncated: jax.Array | bool = False,
    random: jax.Array | None = None,
) -> jax.Array:
    """Round away the lowest `count` bits. A directed mode raises all but the `truncated` values."""
    shift = jnp.minimum(count, 31)
    dropped = (np.uint32(1) << shift) - 1
    is_odd = (significand >> shift) & 1
    if rounding == "nearest_even":
        increment = (dropped + is_odd) >> 1
    elif rounding == "nearest_away":
        increment = (dropped + 1) >> 1
    elif rounding == "odd":
        increment = jnp.where(is_odd == 1, 0, dropped)
    elif rounding == "stochastic":
        assert random is not None
        significand >>= count - shift
        increment = random & dropped
    else:
        increment = jnp.where(truncated, 0, dropped)
    return (significand + increment) >> shift


def _drop_with_few_random_bits(
    significand: jax.Array, count: jax.Array, random: jax.Array, random_bits: int
) -> jax.Array:
    """Round to `random_bits` places below the last, add that many random bits, and truncate.

    The first step is to nearest even. Truncating there would bias the mean towards zero.
    """
    width = np.uint32(random_bits)
    places = jnp.minimum(count, width)
    shortened = drop_bits(significand, count - places, "nearest_even")
    increment = _lowest_bits(random, random_bits) >> (width - places)
    return (shortened + increment) >> places


def goes_further(
    distance: jax.Array, gap: jax.Array, random: jax.Array, random_bits: int | None
) -> jax.Array:
    """Draw whether values that lie `distance` into a `gap` of any size round to its far end."""
    if random_bits is None:
        chance = (random >> 9).astype(jnp.float32) * 2.0**-23
        return chance * gap < distance
    places = jnp.round(jnp.clip(distance / gap, 0, 1) * 2.0**random_bits).astype(jnp.uint32)
    return places + _lowest_bits(random, random_bits) >= np.uint32(2**random_bits)


def _lowest_bits(random: jax.Array, count: int) -> jax.Array:
    return random & np.uint32(2**count - 1)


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


def round_to_integer(
    bits: jax.Array,
    rounding: Rounding,
    random: jax.Array | None,
    random_bits: int | None = None,
    *,
    width: int = 8,
    fraction_bits: int = 0,
) -> jax.Array:
    """Round float32 `bits` to an int32 count of units of `2**-fraction_bits`.

    The result is exact up to `2**(width + 1)`, and past that only keeps growing.
    """
    # Small integers are the subnormals of a float whose last place is the unit.
    min_exponent = width - fraction_bits
    codes = round_magnitude(bits, min_exponent, width, rounding, random, random_bits)
    magnitude = codes.astype(jnp.int32)
    return jnp.where(bits >= SIGN, -magnitude, magnitude)
