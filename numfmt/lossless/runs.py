"""The tiered code, in uint32 arithmetic.

A run is 16 ranks in at most 64 bits, highest bits first. Rank `r` is `r // 3` steps of `11` and
then a step that holds `r % 3`. Rank 15 is a zero, and so is any rank that starts past the 64th bit.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RUN = 16
ONES = np.uint32(0xFFFF_FFFF)


def window(words: Sequence[jax.Array], step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The 64 bits that start `step` two-bit steps into a stream, from words `step // 16` on."""
    first, second, third = words
    shift = (step & 15) * 2
    return first << shift | second >> 1 >> 31 - shift, second << shift | third >> 1 >> 31 - shift


def codes(high: jax.Array, low: jax.Array, table: Sequence[Any]) -> list[jax.Array]:
    """Each rank's 4-bit code. `table` is two words of nibbles, rank 0 in the lowest."""
    high, low, found = ~high, ~low, []
    for _ in range(RUN):
        code, _, high, low = next_code(high, low, *table)
        found.append(code)
    return found


def next_code(high: Any, low: Any, *table: Any) -> tuple[jax.Array, ...]:
    """The first code of inverted bits, its length, and the bits after it.

    Inverted, shifts bring in escapes. In XLA a shift of 32 or more gives zero.
    """
    skipped = lax.clz(high) & 0x3E
    place, length = 6 * skipped + (~(high << skipped) >> 28 & 12), skipped + 2
    code = (table[0] >> place | table[1] >> place - 32) & 15
    return code, length, high << length | low >> 30 - skipped, low << length


def steps(high: jax.Array, low: jax.Array) -> jax.Array:
    """How many steps a run takes: the place of the 16th that is not `11`, by bisection."""
    ends = [(word & word >> 1 ^ ONES) & 0x5555_5555 for word in (high, low)]
    missing, rest, taken = RUN - _count(ends[0]), ends[1], jnp.full_like(high, 17)
    exactly_one_word = missing == 0
    for width in 16, 8, 4, 2:
        inside = _count(rest >> 32 - width)
        beyond = inside < missing
        missing = jnp.where(beyond, missing - inside, missing)
        rest = jnp.where(beyond, rest << width, rest)
        taken = jnp.where(beyond, taken + width // 2, taken)
    return jnp.where(exactly_one_word, 16, taken)


def _count(ends: jax.Array) -> jax.Array:
    """Of bits in even places."""
    pairs = ends + (ends >> 2) & 0x3333_3333
    return (pairs + (pairs >> 4) & 0x0F0F_0F0F) * 0x0101_0101 >> 24


def stream(high: jax.Array, low: jax.Array, starts: jax.Array, words: int) -> jax.Array:
    """Runs written at the steps `starts`; the bits past each run's end are dropped."""
    length = 2 * steps(high, low) - 32
    low &= ~(ONES >> length // 2 >> length // 2)
    index, shift = starts >> 4, (starts & 15) * 2
    parts = high >> shift, high << 1 << 31 - shift | low >> shift, low << 1 << 31 - shift
    written = jnp.zeros(words, jnp.uint32)
    for offset, part in enumerate(parts):
        written = written.at[index + offset].add(part)
    return written
