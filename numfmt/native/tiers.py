"""The tiered lossless code, sorted by tier so that it decodes a vector at a time.

A rank is a 2-bit field in each of up to five tiers: 3 adds the next tier's field to it. A panel's
first tier has a field for each weight, and each later one a field for each 3 in the one before.
These are the very bits of the stored code. Tiers are padded to units of 64 fields in 16 bytes,
where field `i` is in byte `i % 16`. Ranks come in the order of an 8-bit plane's bytes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TIERS = 5
UNIT_BYTES, UNIT_FIELDS = 16, 64
_SHIFTS = np.arange(0, 8, 2, dtype=np.uint8)[None, :, None]


def encode(by_panel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stream, and `[panels, TIERS + 1]` starts in units, for ranks `[panels, weights]`."""
    tiers, counts = [], []
    for ranks in by_panel:
        for _ in range(TIERS):
            tiers += [np.minimum(ranks, 3), np.zeros(-len(ranks) % UNIT_FIELDS, np.uint8)]
            counts.append(-(-len(ranks) // UNIT_FIELDS))
            ranks = ranks.compress(ranks >= 3) - 3
    fields = np.concatenate(tiers).reshape(-1, 4, UNIT_BYTES)
    starts = np.cumsum([0, *counts]).astype(np.uint32)
    index = TIERS * np.arange(len(by_panel))[:, None] + np.arange(TIERS + 1)
    return np.bitwise_or.reduce(fields << _SHIFTS, 1).reshape(-1), starts[index]


def decode(stream: jax.Array, starts: jax.Array, weights: int) -> jax.Array:
    """The ranks of the panels that `starts` lists."""
    ranks = jnp.zeros((len(starts), weights), jnp.uint8)
    for tier in range(TIERS):
        going_on = ranks == 3 * tier
        place = lax.cumsum(going_on.astype(jnp.uint32), 1) - going_on.astype(jnp.uint32)
        byte = (starts[:, tier, None] + place // UNIT_FIELDS) * UNIT_BYTES + place % UNIT_BYTES
        shift = (place % UNIT_FIELDS // UNIT_BYTES * 2).astype(jnp.uint8)
        ranks += jnp.where(going_on, stream.at[byte].get(mode="clip") >> shift & 3, 0)
    return ranks
