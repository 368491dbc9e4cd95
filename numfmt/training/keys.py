"""The keys of stochastic rounding, held as two words of data so that any checkpoint takes them."""

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.bits import to_bits
from numfmt.native.launch import in_mesh_order, varying


def as_key(key_data: jax.Array) -> jax.Array:
    """Turn two words of data into a JAX key."""
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def next_key(key_data: jax.Array | None) -> jax.Array | None:
    """Return the key of a state's next use. A counter is enough, as the rounding hashes it."""
    return None if key_data is None else key_data + jnp.array([0, 1], jnp.uint32)


def for_operands(key_data: jax.Array | None, amaxes: list[jax.Array]) -> jax.Array | None:
    """Derive a key that also depends on the amaxes of a product's operands.

    Layers whose states have one seed then round apart, and so do the steps of a frozen state.
    """
    return None if key_data is None else _folded(key_data, [to_bits(amax) for amax in amaxes])


def for_part(key_data: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """Derive a separate key for each `shard_map` device and `vmap` lane that has part of `x`."""
    if key_data is None:
        return None
    devices = [lax.axis_index(axis) for axis in in_mesh_order(varying(x))]
    return _folded(key_data, [*devices, _lane(x)])


def _folded(key_data: jax.Array, words: list[jax.Array]) -> jax.Array:
    key = as_key(key_data)
    for word in words:
        key = jax.random.fold_in(key, word)
    return jax.random.key_data(key)


@jax.custom_batching.custom_vmap
def _lane(x: jax.Array) -> jax.Array:
    """Return the number of this lane, counted over every `vmap` that maps `x`."""
    return jnp.zeros((), jnp.uint32)


@_lane.def_vmap
def _lane_under_vmap(size: int, batched: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:
    return _lane(x) * size + jnp.arange(size, dtype=jnp.uint32), True
