"""Products for experts, whose rows come sorted by group in tiles that each belong to one group.

`owners[t]` is the group of tile `t`, and never decreases. `used[t]` is false for the trailing
tiles that hold only zeros. Every leaf of an operand has the leading axis of tiles or groups.

A CPU loops over the used tiles, and a TPU takes a ragged dot. For a GPU, XLA would expand a ragged
dot into a masked product of every row with every group, so the tiles are multiplied as a batch.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.native.launch import varying_like
from numfmt.ops import factors, narrow
from numfmt.ops.factors import Operand
from numfmt.ops.scaled import is_wide, xla_product
from numfmt.quant import QArray, platforms

Multiply = Callable[[Operand, Operand], jax.Array]

_RAGGED_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), [0], [0])
_RAGGED_SUMS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
# A batch holds a matrix for each of its tiles, so this bounds it by the size of the stack.
_TILES_PER_GROUP = 2


def by_groups(
    a: Operand,
    b: Operand,
    owners: jax.Array,
    used: jax.Array,
    multiply: Multiply,
    loops: bool = False,
) -> jax.Array:
    """Multiply each tile of `[T, h, K]` by its group's matrix of `[E, K, N]`, into float32.

    An unused tile gives zeros. `multiply` is the product of two matrices that a CPU takes. With
    `loops`, every platform takes it.
    """
    shape = (*a.shape[:2], b.shape[2])

    def looped(a: Operand, b: Operand, owners: jax.Array, used: jax.Array) -> jax.Array:
        def step(tile: jax.Array, y: jax.Array) -> jax.Array:
            product = multiply(_at(a, tile), _at(b, owners[tile]))
            return lax.dynamic_update_index_in_dim(y, product, tile, 0)

        return lax.fori_loop(0, used.sum(), step, _zeros(shape, a, b, owners, used))

    if not a.size * b.size:
        return _zeros(shape, a, b, owners, used)
    operands = a, b, owners, used
    if loops:
        return looped(*operands)
    return platforms.on_platforms(*operands, cpu=looped, tpu=_ragged_rows, default=_batched_rows)


def summed_by_groups(
    a: Operand,
    b: Operand,
    owners: jax.Array,
    used: jax.Array,
    groups: int,
    multiply: Multiply,
    shared_scales: bool,
    loops: bool = False,
) -> jax.Array:
    """Multiply the tiles of `[T, K, h]` and `[T, h, N]`, and sum each group's into `[E, K, N]`.

    An empty group gives zeros. `shared_scales` promises that the used tiles of a group have equal
    scales for the tensor or the channel, which can then wait until after the sum.
    """
    shape = groups, a.shape[1], b.shape[2]

    def looped(a: Operand, b: Operand, owners: jax.Array, used: jax.Array) -> jax.Array:
        def step(tile: jax.Array, y: jax.Array) -> jax.Array:
            total = y[owners[tile]] + multiply(_at(a, tile), _at(b, tile))
            return lax.dynamic_update_index_in_dim(y, total, owners[tile], 0)

        return lax.fori_loop(0, used.sum(), step, _zeros(shape, a, b, owners, used))

    if not a.size * b.size * groups:
        return _zeros(shape, a, b, owners, used)
    if loops:
        return looped(a, b, owners, used)
    ragged = functools.partial(_ragged_sums, groups=groups, shared_scales=shared_scales)
    batched = functools.partial(_batched_sums, groups=groups)
    return platforms.on_platforms(a, b, owners, used, cpu=looped, tpu=ragged, default=batched)


@jax.jit
def _batched_rows(a: Operand, b: Operand, owners: jax.Array, used: jax.Array) -> jax.Array:
    def product(tile: tuple[Operand, jax.Array]) -> jax.Array:
        rows, owner = tile
        return xla_product(rows, _at(b, owner))

    most = _TILES_PER_GROUP * len(b)
    if len(a) <= most:
        y = jax.vmap(product)((a, owners))
    else:
        y = lax.map(product, (a, owners), batch_size=most)
    return jnp.where(used[:, None, None], y, 0)


@functools.partial(jax.jit, static_argnames="groups")
def _batched_sums(
    a: Operand, b: Operand, owners: jax.Array, used: jax.Array, groups: int
) -> jax.Array:
    def added(y: jax.Array, tiles: tuple[Operand, Operand, jax.Array]) -> jax.Array:
        left, right, targets = tiles
        products = jax.vmap(xla_product)(left, right)
        return y.at[targets].add(products, indices_are_sorted=True, mode="drop")

    # An unused tile is sent past the last group, and dropped.
    tiles = a, b, jnp.where(used, owners, groups)
    y = _zeros((groups, a.shape[1], b.shape[2]), a, b, owners, used)
    most = _TILES_PER_GROUP * groups
    looped = (len(a) - 1) // most * most
    if looped:
        batches = jax.tree.map(lambda x: x[:looped].reshape(-1, most, *x.shape[1:]), tiles)
        y, _ = lax.scan(lambda y, batch: (added(y, batch), None), y, batches)
    return added(y, jax.tree.map(lambda x: x[looped:], tiles))


@jax.jit
def _ragged_rows(a: Operand, b: Operand, owners: jax.Array, used: jax.Array) -> jax.Array:
    pair = _ragged_pair(a, b, terms=a.shape[2])
    if pair is None:
        return _batched_rows(a, b, owners, used)
    left, right = pair
    tiles, height, _ = a.shape
    sizes = height * _tile_counts(owners, used, len(b))
    y = _ragged_dot(lax.collapse(left.elements, 0, 2), right.elements, sizes, _RAGGED_ROWS)
    right_scale = None if right.scale is None else right.scale[owners]
    y = factors.rescaled(y.reshape(tiles, height, -1), left.scale, right_scale)
    return jnp.where(used[:, None, None], y, 0)


@functools.partial(jax.jit, static_argnames=("groups", "shared_scales"))
def _ragged_sums(
    a: Operand, b: Operand, owners: jax.Array, used: jax.Array, groups: int, shared_scales: bool
) -> jax.Array:
    tiles, _, height = a.shape
    pair = _ragged_pair(a, b, terms=tiles * height)
    if pair is None or not all(
        each.scale is None or (shared_scales and not _has_block_for_each_tile(q, axis))
        for each, q, axis in zip(pair, (a, b), (-1, -2), strict=True)
    ):
        return _batched_sums(a, b, owners, used, groups)
    left, right = pair
    counts = _tile_counts(owners, used, groups)
    left_rows, right_rows = (lax.collapse(x, 0, 2) for x in (left.elements.mT, right.elements))
    y = _ragged_dot(left_rows, right_rows, height * counts, _RAGGED_SUMS)
    first_tiles = jnp.minimum(jnp.cumsum(counts) - counts, tiles - 1)
    scales = (None if each.scale is None else each.scale[first_tiles] for each in pair)
    return jnp.where(counts[:, None, None] > 0, factors.rescaled(y, *scales), 0)


def _has_block_for_each_tile(q: Operand, axis: int) -> bool:
    """Say whether a block of fixed length covers a tile. No other tile shares its scale."""
    if not isinstance(q, QArray) or isinstance(q.scheme.block, str):
        return False
    return factors.has_one_block(q, axis)


def _ragged_pair(
    a: Operand, b: Operand, terms: int
) -> tuple[factors.Factors, factors.Factors] | None:
    """Factor the operands for one ragged dot with sums of so many terms, if one will do."""
    # JAX cannot infer the explicit sharding of a ragged dot.
    if is_wide(a) or is_wide(b) or jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    pair = narrow.exact_pair(a, b)
    overflows = pair and pair[0].elements.dtype == jnp.int8 and terms >= narrow.INT32_TERMS
    return None if overflows else pair


def _ragged_dot(
    a: jax.Array, b: jax.Array, sizes: jax.Array, dimensions: lax.RaggedDotDimensionNumbers
) -> jax.Array:
    # JAX can batch a ragged dot only if all three operands have the batch as their first axis.
    @jax.custom_batching.sequential_vmap
    def dot(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
        return lax.ragged_dot_general(a, b, sizes, dimensions, *narrow.dot_options(a.dtype))

    operands = a, b, sizes
    return dot(*varying_like(operands, operands)).astype(jnp.float32)


def _tile_counts(owners: jax.Array, used: jax.Array, groups: int) -> jax.Array:
    belongs = owners[None] == jnp.arange(groups)[:, None]
    return (belongs & used[None]).sum(1, dtype=jnp.int32)


def _zeros(shape: tuple[int, ...], *operands: Operand) -> jax.Array:
    return varying_like(operands, jnp.zeros(shape, jnp.float32))


def _at(stack: Operand, index: jax.Array) -> Operand:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False), stack)
