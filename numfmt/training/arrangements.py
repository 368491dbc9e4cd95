"""The two arrangements of a product's operands: a pair of matrices, and experts."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.ops import grouped
from numfmt.quant import QArray
from numfmt.quant.qarray import static
from numfmt.training import backends, counters, operands
from numfmt.training.amaxes import Context
from numfmt.training.backends import Backends
from numfmt.training.casting import Matrix
from numfmt.training.casts import follows_from_maxima
from numfmt.training.dot_state import Role
from numfmt.training.operands import Operands
from numfmt.training.recipes import AXES, Recipe

_TILES = "numfmt_tiles"  # the name of the `vmap` over tiles


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pair:
    """`x` is `[M, K]` and `w` is `[K, N]`."""

    def dense(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w

    def cast(
        self, x: jax.Array, role: Role, context: Context, recipe: Recipe, *settings: Any
    ) -> Operands:
        return operands.cast(x, role, recipe, context, *settings)

    def each(self, function: Callable[[Matrix], jax.Array], copy: Matrix) -> jax.Array:
        return function(copy)

    def multiply(
        self, name: str, a: Matrix, b: Matrix, dtype: jnp.dtype, choice: Backends
    ) -> jax.Array:
        a, b = _contracting(name, a, b)
        if isinstance(a, jax.Array) and isinstance(b, QArray) and b.axis != -2:
            return backends.multiply_by_decoded(a, b, dtype)
        return backends.multiply(a, b, dtype, choice)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """`x` is `[tiles, height, K]` and `w` is `[groups, K, N]`. Each tile belongs to one group.

    Each weight is cast once. A scale that spans a tensor, or all of a column, spans one group.

    Attributes:
      owners: the group of each tile.
      used: whether each tile holds any rows.
      rows: how many rows the tiles hold, without their padding.
      groups: how many groups there are.
      shared_scales: whether the tiles of a group agree on the scales that span them.
    """

    owners: jax.Array
    used: jax.Array
    rows: int = static()
    groups: int = static()
    shared_scales: bool = static()

    def dense(self, x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w[self.owners]

    def cast(
        self, x: jax.Array, role: Role, context: Context, recipe: Recipe, *settings: Any
    ) -> Operands:
        def one(matrix: jax.Array, owner: jax.Array | None) -> Operands:
            own = context
            if owner is not None:
                own = own._replace(over_tiles=functools.partial(self._largest_in_group, owner))
            return operands.cast(matrix, role, recipe, own, *settings)

        owners = None if role == "weights" else self.owners
        copies, counts = jax.vmap(one, axis_name=_TILES)(x, owners)
        counts = counters.of_parts(counts)
        if role != "weights":
            counts = counts.at[counters.VALUES].set(self.rows * x.shape[-1])
        return Operands(copies, counts)

    def each(self, function: Callable[[Matrix], jax.Array], copy: Matrix) -> jax.Array:
        return jax.vmap(function)(copy)

    def multiply(
        self, name: str, a: Matrix, b: Matrix, dtype: jnp.dtype, choice: Backends
    ) -> jax.Array:
        a, b = _contracting(name, a, b)
        one = functools.partial(backends.multiply, dtype=jnp.float32, choice=choice)
        loops = choice.accumulator is not None
        if name != "weight_gradient":
            return grouped.by_groups(a, b, self.owners, self.used, one, loops).astype(dtype)
        tiles = self.owners, self.used, self.groups
        return grouped.summed_by_groups(a, b, *tiles, one, self.shared_scales, loops).astype(dtype)

    def _largest_in_group(self, owner: jax.Array, amaxes: jax.Array) -> jax.Array:
        of_all_tiles = lax.all_gather(amaxes, _TILES)
        return jax.ops.segment_max(of_all_tiles, self.owners, self.groups)[owner]


def tile_height(rows: int, groups: int, recipe: Recipe) -> int:
    """Choose the rows in a tile of `Experts`, so that no block or transform crosses its edge."""
    unit = 8
    for role in "activations", "gradients":
        for name, cast in recipe._casts(role).items():
            block = cast.scheme.block if cast.scheme else 1
            extents = block if isinstance(block, tuple) else (1, block)
            contracts_rows = AXES[role][name] == 0
            along_rows = extents[contracts_rows]
            points = cast.hadamard.points if cast.hadamard and contracts_rows else 1
            unit = math.lcm(unit, points, along_rows if isinstance(along_rows, int) else 1)
    # On average a group then ends with a quarter of its mean size in padding.
    return max(-(-rows // (2 * groups * unit)), 1) * unit


def has_shared_scales(recipe: Recipe) -> bool:
    """Say whether the tiles of a group agree on the weight gradient's scales that span them."""
    casts = [recipe._casts(role).get("weight_gradient") for role in ("activations", "gradients")]
    return all(cast is not None and follows_from_maxima(cast.scheme) for cast in casts)


def _contracting(name: str, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    """Transpose the operand that the product `name` takes transposed, if there is one."""
    return a.mT if name == "weight_gradient" else a, b.mT if name == "input_gradient" else b
