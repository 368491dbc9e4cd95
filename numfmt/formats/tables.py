"""Rounding to the entries of a table."""

import functools
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.bits import SIGN, from_bits, ordered
from numfmt.formats.decoding import decode
from numfmt.formats.rounding import Rounding, goes_further
from numfmt.formats.types import TableFormat

_MOST_COMPARISONS = 255  # XLA fuses so many into one pass. A longer table is searched.


def table_codes(
    bits: jax.Array,
    fmt: TableFormat,
    rounding: Rounding,
    random: jax.Array | None,
    random_bits: int | None,
) -> jax.Array:
    """Encode float32 `bits`, none of which is NaN."""
    if rounding not in ("odd", "stochastic"):
        return _steps_passed(bits, fmt, rounding)
    below = _steps_passed(bits, fmt, "down")
    if rounding == "odd":
        return jnp.where(below % 2 == 1, below, _steps_passed(bits, fmt, "up"))
    assert random is not None
    below = jnp.minimum(below, len(fmt.values) - 2)
    low = decode(below, fmt)
    high = decode(below + 1, fmt)
    x = from_bits(bits)
    goes_up = goes_further(x - low, high - low, random, random_bits)
    if random_bits is not None:  # As in the other formats, those bits are added to the magnitude.
        goes_down = goes_further(high - x, high - low, random, random_bits)
        goes_up = jnp.where(bits >= SIGN, ~goes_down, goes_up)
    return below + goes_up.astype(jnp.int32)


def _steps_passed(bits: jax.Array, fmt: TableFormat, rounding: Rounding) -> jax.Array:
    """Count the `table_steps` that each value reaches, which gives its code."""
    position = ordered(bits)
    steps = table_steps(fmt, rounding)
    if len(steps) > _MOST_COMPARISONS:
        return jnp.searchsorted(np.array(steps, np.int32), position, "right").astype(jnp.int32)
    return functools.reduce(jnp.add, [(position >= step).astype(jnp.int32) for step in steps])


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
