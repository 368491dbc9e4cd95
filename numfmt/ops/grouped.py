"""Products for experts, whose rows come sorted by group in tiles that each belong to one group.

`owners[t]` is the group of tile `t`, and never decreases. `used[t]` is false for the trailing
tiles that hold only zeros. Every leaf of an operand has the leading axis of tiles or groups.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.native.launch import varying_like
from numfmt.ops.scaled import Operand

Multiply = Callable[[Operand, Operand], jax.Array]


def by_groups(
    a: Operand, b: Operand, owners: jax.Array, used: jax.Array, multiply: Multiply
) -> jax.Array:
    """Multiply each tile of `[T, h, K]` by its group's matrix of `[E, K, N]`, in float32."""

    def step(tile: jax.Array, y: jax.Array) -> jax.Array:
        product = multiply(_at(a, tile), _at(b, owners[tile]))
        return lax.dynamic_update_index_in_dim(y, product, tile, 0)

    zeros = jnp.zeros((*a.shape[:2], b.shape[2]), jnp.float32)
    if not zeros.size:
        return zeros
    return lax.fori_loop(0, used.sum(), step, varying_like((a, b, owners, used), zeros))


def summed_by_groups(
    a: Operand,
    b: Operand,
    owners: jax.Array,
    used: jax.Array,
    groups: int,
    multiply: Multiply,
    shared_scales: bool,
) -> jax.Array:
    """Multiply the tiles of `[T, K, h]` and `[T, h, N]`, and sum each group's into `[E, K, N]`."""

    def step(tile: jax.Array, y: jax.Array) -> jax.Array:
        total = _at(y, owners[tile]) + multiply(_at(a, tile), _at(b, tile))
        return lax.dynamic_update_index_in_dim(y, total, owners[tile], 0)

    zeros = jnp.zeros((groups, a.shape[1], b.shape[2]), jnp.float32)
    if not len(owners):
        return zeros
    return lax.fori_loop(0, used.sum(), step, varying_like((a, b, owners, used), zeros))


def _at(stack: Operand, index: jax.Array) -> Operand:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), stack)
