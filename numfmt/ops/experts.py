"""Rows sorted by group, each group by its own matrix of a stack, in one launch of a kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.ops.layouts.tiles import Routed, Tiles
from numfmt.ops.prepared import Prepared, check_leaves, with_layout
from numfmt.tracing.matrices import in_tiles
from pallas_kernels.weight_only.config import BLOCK_ROWS


def has_grouped_kernel(w: object) -> bool:
    """Say whether `w` is a stack that one launch of a GPU kernel can serve."""
    return isinstance(w, Prepared) and isinstance(w._layout, Tiles) and len(w.shape) == 3


def expert(stacks: Any, owner: jax.Array) -> Any:
    """Take one entry of each stack in a tree. What the grouped kernel reads is not copied out."""

    def entry(stack: Any) -> Any:
        if not has_grouped_kernel(stack):
            return jax.tree.map(lambda leaf: leaf[owner] if leaf.ndim else leaf, stack)
        check_leaves(stack)
        rest = jax.tree.map(lambda leaf: leaf[owner], dataclasses.replace(stack, _layout=None))
        return with_layout(rest, Routed(owner, stack._layout), stack_axes=0)

    return jax.tree.map(entry, stacks, is_leaf=has_grouped_kernel)


def by_group(
    function: Callable[[Any, jax.Array], jax.Array], stacks: Any, x: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Compute `function(expert, rows)` for each group of `x`. The sizes never leave the device."""
    # Twice the mean, so that most groups take one tile, and their weights are read once.
    height = min(-(-2 * len(x) // (8 * len(sizes))) * 8, BLOCK_ROWS)
    tiles = in_tiles(x, sizes, height)
    owners = jnp.where(tiles.used, tiles.owners, -1)
    each = jax.vmap(lambda owner, rows: function(expert(stacks, owner), rows))
    return tiles.restored(each(owners, tiles.rows))
