"""One pass over a bf16 matrix that gives its codes and scales along both axes.

A block of threads takes a tile, a band of 16 or 32 rows at a time. In each band a thread casts one
block along a row, and then one along a column. NVFP4's tensor scales must be known before that, so
`maxima` reads the matrix once more.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.block_scaled import blocks
from pallas_kernels.block_scaled.blocks import Recipe
from pallas_kernels.block_scaled.random import random_bits
from pallas_kernels.common import interpreter, padded
from pallas_kernels.fp8.elements import Seen, saturated, seen_in_all, store_seen
from pallas_kernels.threads import THREADS, look_up, per_thread, thread_index, thread_zeros

TILE = THREADS


class Copy(NamedTuple):
    """Bytes of codes and of scales, with blocks along the rows, and zeros up to whole tiles."""

    codes: jax.Array
    scales: jax.Array


@functools.partial(jax.jit, static_argnames=("recipe", "interpret"))
def maxima(x: jax.Array, recipe: Recipe, interpret: bool = False) -> jax.Array:
    """For each copy, the largest magnitude of all, and that of the blocks that are finite."""

    def body(x_smem: Any, shared: Any, found_gmem: Any) -> None:
        def band(index: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
            new = []
            for _, extent in _blocks(x_smem, index, shared, recipe, interpret):
                new += [extent, jnp.where(extent < blocks.INFINITY, extent, 0)]
            return list(map(jnp.maximum, found, new))

        found = lax.fori_loop(0, TILE // recipe.block, band, [thread_zeros()] * 4)
        for index, each in enumerate(found):
            found_gmem[*_position(), index] = each

    (found,) = _launched(body, x, [_by_tile(x, (4, THREADS), jnp.uint32)], [], interpret)
    return found.max((0, 1, 3)).view(jnp.float32).reshape(2, 2)


@functools.partial(jax.jit, static_argnames=("recipe", "interpret", "whole"))
def cast(
    x: jax.Array,
    settings: jax.Array,
    recipe: Recipe,
    interpret: bool = False,
    whole: tuple[int, int] | None = None,
) -> tuple[Copy, Copy, Seen]:
    """The copy of `x`, that of its transpose, and what the cast saw.

    For each copy, `settings` has five uint32: the tensor scale, the least and greatest code of a
    scale, and the seed of `random_bits`. MXFP8 reads none. If `x` is part of a matrix of the shape
    `whole`, the counters of its random words step from row to row as that matrix's do.
    """
    block, bands = recipe.block, TILE // recipe.block
    dtype, per_byte = (jnp.uint8, 2) if recipe.fp8 is None else (recipe.fp8, 1)
    width = TILE // per_byte

    def body(x_smem: Any, shared: Any, settings_gmem: Any, *refs: Any) -> None:
        *codes_gmem, scales_gmem, seen_gmem, plain, transposed = refs
        i, j = _position()
        given = [[settings_gmem[copy, index] for index in range(5)] for copy in (0, 1)]

        def band(index: jax.Array, seen: Seen) -> Seen:
            staged = (
                plain.at[pl.ds(index * block, block)],
                transposed.at[:, pl.ds(index * (block // per_byte), block // per_byte)],
            )
            places = _places(whole or x.shape, recipe, i * TILE + index * block, j * TILE)
            for copy, (bits, extent) in enumerate(
                _blocks(x_smem, index, shared, recipe, interpret)
            ):
                operands = bits, extent, places[copy], *given[copy]
                codes, scale, *counts = per_thread(
                    functools.partial(_one_block, recipe), *operands, run=block, interpret=interpret
                )
                staged[copy][...] = _as_stored(codes, dtype, interpret).reshape(staged[copy].shape)
                scales_gmem[i, j, copy, index] = scale.astype(jnp.uint8)
                if copy == recipe.counted:
                    seen = Seen(jnp.maximum(seen.amax, extent), *map(jnp.add, seen[1:], counts))
            return seen

        seen = lax.fori_loop(0, bands, band, Seen(*[thread_zeros()] * 3))
        plgpu.commit_smem()
        for staged, gmem, (a, b) in zip(
            (plain, transposed), codes_gmem, ((i, j), (j, i)), strict=True
        ):
            plgpu.copy_smem_to_gmem(staged, gmem.at[pl.ds(a * TILE, TILE), pl.ds(b * width, width)])
        store_seen(seen_gmem.at[i, j], seen)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    m, k = (pl.cdiv(size, TILE) * TILE for size in x.shape)
    outputs = [
        *(jax.ShapeDtypeStruct((a, b // per_byte), dtype) for a, b in ((m, k), (k, m))),
        _by_tile(x, (2, bands, THREADS), jnp.uint8),
        _by_tile(x, (len(Seen._fields), THREADS), jnp.uint32),
    ]
    scratch = [plgpu.SMEM((TILE, width), dtype)] * 2
    plain, transposed, scales, seen = _launched(body, x, outputs, scratch, interpret, settings)
    by_row = scales[:, :, 0].reshape(m // TILE, k // TILE, TILE, bands).transpose(0, 2, 1, 3)
    by_column = scales[:, :, 1].transpose(1, 3, 0, 2)
    return (
        Copy(plain.view(jnp.uint8), by_row.reshape(m, -1)),
        Copy(transposed.view(jnp.uint8), by_column.reshape(k, -1)),
        seen_in_all(seen),
    )


def _launched(
    body: Callable[..., None],
    x: jax.Array,
    outputs: list,
    scratch: list,
    interpret: bool,
    *more: Any,
) -> Any:
    """`body(x_smem, shared, *more, *outputs, *scratch)` for each tile of `x`."""
    if x.dtype != jnp.bfloat16 or x.ndim != 2 or not x.size:
        raise ValueError(f"expected a bf16 matrix, got {x.dtype} {x.shape}")

    def each_tile(x_gmem: Any, *refs: Any) -> None:
        *own, x_smem, shared, filled = refs
        window = tuple(pl.ds(index * TILE, TILE) for index in _position())
        plgpu.copy_gmem_to_smem(x_gmem.at[window], x_smem, filled)  # with zeros past the end
        plgpu.barrier_wait(filled)
        body(x_smem, shared, *own)

    buffers = plgpu.SMEM((TILE, TILE), x.dtype), plgpu.SMEM((THREADS,), jnp.uint32)
    return plgpu.kernel(
        each_tile,
        out_type=outputs,
        scratch_types=[*scratch, *buffers, plgpu.Barrier()],
        grid=tuple(pl.cdiv(size, TILE) for size in x.shape),
        grid_names=("row", "column"),
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        interpret=interpreter(interpret),
    )(padded(x, 1, 8), *more)  # TMA's rows start on 16 bytes


def _position() -> tuple[jax.Array, jax.Array]:
    return lax.axis_index("row"), lax.axis_index("column")


def _by_tile(x: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*(pl.cdiv(size, TILE) for size in x.shape), *shape), dtype)


def _blocks(
    x_smem: Any, band: jax.Array, shared: Any, recipe: Recipe, interpret: bool
) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Each thread's block along a row and then along a column: its bits, and its largest."""
    rows = x_smem.at[pl.ds(band * recipe.block, recipe.block)]

    def loaded(run: int, signs: int | None) -> list[jax.Array]:
        def measured(bits: jax.Array) -> list[jax.Array]:
            bits = bits if signs is None else blocks.rotated(bits, signs)
            return [bits, blocks.largest(bits)]

        values = plgpu.load(rows, layout=plgpu.Layout.WG_STRIDED(rows.shape, vec_size=run))
        bits = lax.bitcast_convert_type(values, jnp.uint16).astype(jnp.uint32) << 16
        return per_thread(measured, bits, run=run, interpret=interpret)

    both = loaded(recipe.block, None), loaded(1, recipe.signs)
    if recipe.square:
        plgpu.commit_smem()  # as a barrier, before and after
        shared[...] = both[1][1]
        plgpu.commit_smem()
    for (bits, extent), square in zip(both, (thread_index() & 7, thread_index() >> 4), strict=True):
        if recipe.square:
            columns = (look_up(shared, 16 * square + column, interpret) for column in range(16))
            extent = functools.reduce(jnp.maximum, columns)
        yield bits, extent


def _places(
    shape: tuple[int, ...], recipe: Recipe, row: jax.Array, column: jax.Array
) -> list[jax.Array]:
    """Find where each thread's two NVFP4 blocks start in their copies. Only a rotation pads one."""
    m, k = shape
    m = m if recipe.signs is None else pl.cdiv(m, 16) * 16
    thread = thread_index()
    row, column = row.astype(jnp.uint32), column.astype(jnp.uint32)
    return [(row + (thread >> 3)) * k + column + 16 * (thread & 7), (column + thread) * m + row]


def _one_block(recipe: Recipe, bits: Any, extent: Any, place: Any, *settings: Any) -> list[Any]:
    if recipe.fp8 is not None:
        return blocks.mxfp8(bits, extent, recipe.fp8)
    random = None
    if recipe.stochastic:
        random = random_bits(settings[3:], place + lax.iota(jnp.uint32, len(bits)))
    return blocks.nvfp4(bits, extent, [*settings[:3]], random)


def _as_stored(words: jax.Array, dtype: Any, interpret: bool) -> jax.Array:
    if dtype == jnp.uint8:
        return words.astype(dtype)
    return saturated(lax.bitcast_convert_type(words, jnp.float32), dtype, interpret)
