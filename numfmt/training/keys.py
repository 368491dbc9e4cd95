"""The keys of stochastic rounding, held as two words of data so that any checkpoint takes them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.bits import to_bits
from numfmt.native.launch import in_mesh_order, varying


def next_key(key_data: jax.Array | None) -> jax.Array | None:
    """Return the key of a state's next use. A counter is enough, as the rounding hashes it."""
    return None if key_data is None else key_data + jnp.array([0, 1], jnp.uint32)


def for_copies(
    key_data: jax.Array, role: int, amaxes: Sequence[jax.Array], x: jax.Array
) -> list[jax.Array]:
    """Derive a key for each of the two copies of `x`, whose role has the number `role`.

    The keys differ between the `shard_map` devices and `vmap` lanes that each have a part of `x`.
    They also depend on `amaxes`. Layers whose states have one seed then round apart, and so do
    the steps of a frozen state.
    """
    devices = [lax.axis_index(axis) for axis in in_mesh_order(varying(x))]
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    for word in *map(to_bits, amaxes), *devices, 4 * _lane(x) + role:
        key = jax.random.fold_in(key, word)
    return list(jax.random.split(key))


@jax.custom_batching.custom_vmap
def _lane(x: jax.Array) -> jax.Array:
    """Return the number of this lane, counted over every `vmap` that maps `x`."""
    return jnp.zeros((), jnp.uint32)


@_lane.def_vmap
def _lane_under_vmap(size: int, batched: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:
    return _lane(x) * size + jnp.arange(size, dtype=jnp.uint32), True
