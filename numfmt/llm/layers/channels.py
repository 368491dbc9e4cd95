"""What a quantized cache takes out of keys and values before it rounds them.

A position's channels share a scale, so a large mean or gain in a few would drown the others. The
cache therefore holds `hadamard((x - centre) / gain)`, and attention makes up for that in its
queries, scores and outputs. csrc/attention/channels.cc does the same natively.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats.hadamard import hadamard
from numfmt.llm.rope import Rope, rotate

TILE = 64  # positions, as in csrc/attention/keys_values.h
_LEAST_SHARE = 1e-3  # of a head's mean power, which a channel counts as having


class Vectors(NamedTuple):
    """Each is float32 `[groups, head_dim]`. Centres of keys are those before RoPE.

    Attributes:
      first_key_centre: for position 0. Attention rests on it, and its key is unlike the others.
      key_gain: positive, and alike for the two channels that RoPE mixes.
    """

    key_centre: jax.Array
    first_key_centre: jax.Array
    key_gain: jax.Array
    value_centre: jax.Array
    value_gain: jax.Array

    @classmethod
    def neutral(cls, groups: int, head_dim: int) -> "Vectors":
        """Return the vectors that change nothing."""
        zeros = jnp.zeros((groups, head_dim), jnp.float32)
        return cls(zeros, zeros, zeros + 1, zeros, zeros + 1)

    def stacked(self) -> jax.Array:
        """Return them as one array of `[groups, 5, head_dim]`."""
        return jnp.stack(self, 1)


def fitted(known: Vectors, q: jax.Array, k: jax.Array, v: jax.Array, half: int) -> Vectors:
    """Fit the keys' centres and both gains to one sequence of `[positions, heads, head_dim]`.

    A score's error is the query's product with the key's. It is least when each channel's gain is
    the fourth root of the keys' variance over the queries' power. What is stored gets a mean square
    of one, so that narrow scales can hold it. RoPE will mix channels that are `half` apart.
    """

    def paired(power: jax.Array) -> jax.Array:
        first, second, rest = jnp.split(power, (half, 2 * half), -1)
        power = jnp.concatenate([*[(first + second) / 2] * 2, rest], -1)
        return _positive(jnp.maximum(power, _LEAST_SHARE * power.mean(-1, keepdims=True)))

    variance = paired(k[1:].var(0))
    power = paired(jnp.square(q[1:]).mean(0).reshape(len(variance), -1, q.shape[-1]).mean(1))
    gain = (variance / power) ** 0.25
    gain *= jnp.sqrt((variance / gain**2).mean(-1, keepdims=True))
    value_power = jnp.square(v[1:] - known.value_centre[None]).mean((0, 2))
    value_gain = jnp.broadcast_to(jnp.sqrt(_positive(value_power))[:, None], gain.shape)
    return Vectors(k[1:].mean(0), k[0], gain, known.value_centre, value_gain)


def _positive(x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Channels:
    """One layer's transforms. Its methods take float32 `[batch, length, heads, head_dim]`.

    Attributes:
      stacked: its `Vectors`.
      rope: what turns the keys' centres with their positions, or None.
      rotation: the block of the Hadamard rotation, or 1 for none.
      centres_keys: if false, the keys' centres count as zero.
    """

    stacked: jax.Array
    rope: Rope | None = dataclasses.field(metadata={"static": True})
    rotation: int = dataclasses.field(metadata={"static": True})
    centres_keys: bool = dataclasses.field(metadata={"static": True})

    def stored_keys(self, k: jax.Array, start: jax.Array, capacity: int) -> jax.Array:
        """Transform the keys of the positions from `start` on."""
        if self.centres_keys:
            positions = start + jnp.arange(k.shape[1], dtype=start.dtype)
            is_first = (positions == 0)[None, :, None, None]
            vectors = self._vectors(k)
            centres = jnp.where(is_first, vectors.first_key_centre, vectors.key_centre)
            k -= rotate(centres, *self._angles(positions, capacity))
        return hadamard(k / self._vectors(k).key_gain, self.rotation)

    def stored_values(self, v: jax.Array) -> jax.Array:
        """Transform values."""
        vectors = self._vectors(v)
        return hadamard((v - vectors.value_centre) / vectors.value_gain, self.rotation)

    def matched_queries(self, q: jax.Array) -> jax.Array:
        """Transform queries, so that their products with the stored keys lack only the centres."""
        return hadamard(q * self._vectors(q).key_gain, self.rotation)

    def centre_scores(self, q: jax.Array, capacity: int) -> jax.Array:
        """Return `[batch, heads, length, capacity]`: the queries' products with the centres."""
        cos, sin = self._angles(jnp.arange(capacity), capacity)
        half = cos.shape[1]
        q1, q2, q_rest = jnp.split(q, (half, 2 * half), -1)

        def with_centre(centre: jax.Array, count: int) -> jax.Array:
            c1, c2, c_rest = jnp.split(centre, (half, 2 * half), -1)
            fixed = (q_rest * c_rest).sum(-1, keepdims=True)
            weights = jnp.concatenate([q1 * c1 + q2 * c2, q2 * c1 - q1 * c2, fixed], -1)
            waves = jnp.concatenate([cos[:count], sin[:count], jnp.ones((count, 1), q.dtype)], -1)
            return jnp.einsum("bthi,si->bhts", weights, waves, precision=lax.Precision.HIGHEST)

        vectors = self._vectors(q)
        first = with_centre(vectors.first_key_centre, 1)
        is_first = (jnp.arange(capacity) == 0)[None, None, None]
        return jnp.where(is_first, first, with_centre(vectors.key_centre, capacity))

    def restored_outputs(self, mixed: jax.Array) -> jax.Array:
        """Undo `stored_values`, on a mean of stored values."""
        vectors = self._vectors(mixed)
        return hadamard(mixed, self.rotation) * vectors.value_gain + vectors.value_centre

    def turns(self, capacity: int) -> np.ndarray:
        """List RoPE's cosines and sines within a tile, and then at the start of each tile."""
        return _turns(self.rope if self.centres_keys else None, self.stacked.shape[2], capacity)

    def _angles(self, positions: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
        turns = jnp.asarray(self.turns(capacity))
        cos, sin = jnp.split(turns[positions % TILE], 2, 1)
        tile_cos, tile_sin = jnp.split(turns[TILE + positions // TILE], 2, 1)
        return cos * tile_cos - sin * tile_sin, sin * tile_cos + cos * tile_sin

    def _vectors(self, x: jax.Array) -> Vectors:
        """Return the vectors, with an entry for each of the heads of `x`."""
        by_head = self.stacked.repeat(x.shape[2] // len(self.stacked), 0)
        return Vectors(*jnp.unstack(by_head[None, None], axis=3))


@functools.lru_cache(maxsize=16)
def _turns(rope: Rope | None, head_dim: int, capacity: int) -> np.ndarray:
    # The last position settles the rates of a RoPE that depends on the length.
    positions = np.concatenate([np.arange(TILE), np.arange(0, capacity, TILE), [capacity - 1]])
    if rope is None:
        return np.zeros((len(positions) - 1, 0), np.float32)
    with jax.ensure_compile_time_eval():
        rotations: Any = rope.rotations(jnp.asarray(positions), head_dim)
        turns = np.concatenate(rotations, 1)[:-1]
    turns[:TILE] /= rope.gain  # which the start of the tile already has
    return turns
