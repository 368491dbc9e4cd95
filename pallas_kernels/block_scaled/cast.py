"""One pass over a bf16 matrix that gives its codes and scales along either axis, or both.

A block of threads takes a tile, a band of 32 rows at a time. In each band a thread casts 32 values
along a row, and then 32 along a column. A tensor scale must be known before that, so `maxima` reads
the matrix once more.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import architectures, grid, threads
from pallas_kernels.block_scaled import blocks
from pallas_kernels.block_scaled.config import BAND, Rule, Rules
from pallas_kernels.block_scaled.instructions import INFINITY, largest_magnitude
from pallas_kernels.block_scaled.random import random_bits
from pallas_kernels.common import interpreter, padded
from pallas_kernels.fp8.elements import Seen, seen_in_all, store_seen
from pallas_kernels.threads import THREADS, per_thread, thread_index, thread_zeros

TILE = THREADS
_BANDS = TILE // BAND  # in a tile; and also the threads that share one of its rows
SETTINGS = 5  # words for each copy


class Copy(NamedTuple):
    """Bytes of codes and of scales, with blocks along the rows, and zeros up to whole tiles."""

    codes: jax.Array
    scales: jax.Array


class _Values(NamedTuple):
    """Each thread's bits for one copy, and the largest magnitude in each of its blocks."""

    bits: jax.Array
    extents: list[jax.Array]


@functools.partial(jax.jit, static_argnames=("rules", "interpret"))
def maxima(x: jax.Array, rules: Rules, interpret: bool = False) -> jax.Array:
    """Find each copy's largest magnitude among its finite blocks. One that is left out has 0."""

    def body(tile: list[jax.Array], x_smem: Any, shared: Any, found_gmem: Any) -> None:
        def band(index: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
            found = [*found]
            for copy, values in _loaded(x_smem, index, shared, rules, interpret).items():
                for extent in values.extents:
                    found[copy] = jnp.maximum(found[copy], jnp.where(extent < INFINITY, extent, 0))
            return found

        for copy, each in enumerate(lax.fori_loop(0, _BANDS, band, [thread_zeros()] * 2)):
            found_gmem[*tile, copy] = each

    (found,) = _launched(body, x, [_by_tile(x, (2, THREADS), jnp.uint32)], [], interpret)
    return found.max((0, 1, 3)).view(jnp.float32)


def cast(
    x: jax.Array,
    settings: jax.Array,
    rules: Rules,
    counted: int,
    interpret: bool = False,
    whole: tuple[int, int] | None = None,
) -> tuple[dict[int, Copy], Seen]:
    """Return copy 0, of `x`, and copy 1, of its transpose; and what the cast of one of them saw.

    Args:
      x: a bf16 matrix.
      settings: for each copy, five uint32: its `blocks.Scaling`, and the seed of `random_bits`.
      rules: how each copy is cast.
      counted: the copy that the counts are of.
      interpret: run on the CPU interpreter.
      whole: if `x` is part of a matrix of this shape, the counters of its random words step from
        row to row as that matrix's do.
    """
    converts_fp4 = architectures.converts_fp4(architectures.target(interpret))
    return _cast(x, settings, rules, counted, interpret, whole or x.shape, converts_fp4)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _cast(
    x: jax.Array,
    settings: jax.Array,
    rules: Rules,
    counted: int,
    interpret: bool,
    whole: tuple[int, int],
    converts_fp4: bool,
) -> tuple[dict[int, Copy], Seen]:
    made = {copy: rule for copy, rule in enumerate(rules) if rule}

    def body(tile: list[jax.Array], x_smem: Any, shared: Any, *refs: Any) -> None:
        settings_gmem, copies_gmem, seen_gmem, staged = refs
        given = {copy: [settings_gmem[copy, index] for index in range(SETTINGS)] for copy in made}

        def band(index: jax.Array, seen: Seen) -> Seen:
            for copy, values in _loaded(x_smem, index, shared, rules, interpret).items():
                rule = made[copy]
                row, column = tile[0] * TILE + index * BAND, tile[1] * TILE
                place = _place(copy, whole, rule, row, column)
                words, saturated, flushed, *scales = per_thread(
                    functools.partial(_one_thread, rule, converts_fp4),
                    *(values.bits, place, *given[copy], *values.extents),
                    run=BAND,
                    interpret=interpret,
                )
                length = BAND * rule.width // 8
                own = (
                    (slice(None), pl.ds(index * length, length))
                    if copy
                    else pl.ds(index * BAND, BAND)
                )
                window = staged[copy].at[own]
                window[...] = threads.as_bytes(words, interpret).reshape(window.shape)
                for number, scale in enumerate(scales):
                    copies_gmem[copy].scales[*tile, index, number] = scale.astype(jnp.uint8)
                if copy == counted:
                    amax = functools.reduce(jnp.maximum, values.extents, seen.amax)
                    seen = Seen(amax, seen.saturated + saturated, seen.flushed + flushed)
            return seen

        seen = lax.fori_loop(0, _BANDS, band, Seen(*[thread_zeros()] * 3))
        plgpu.commit_smem()
        for copy in made:
            corner = tile[::-1] if copy else tile
            window = (pl.ds(i * n, n) for i, n in zip(corner, staged[copy].shape, strict=True))
            plgpu.copy_smem_to_gmem(staged[copy], copies_gmem[copy].codes.at[*window])
        store_seen(seen_gmem.at[*tile], seen)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    outputs = [
        {copy: _copy_type(x, copy, rule) for copy, rule in made.items()},
        _by_tile(x, (len(Seen._fields), THREADS), jnp.uint32),
    ]
    staging = {
        copy: plgpu.SMEM((TILE, TILE * rule.width // 8), jnp.uint8) for copy, rule in made.items()
    }
    copies, seen = _launched(body, x, outputs, [staging], interpret, settings)
    return {copy: _in_order(each, copy) for copy, each in copies.items()}, seen_in_all(seen)


def _copy_type(x: jax.Array, copy: int, rule: Rule) -> Any:
    """Describe a copy as it is written. Its scales are by tile, band, block and thread."""
    rows, length = (TILE * count for count in (_tiles(x)[::-1] if copy else _tiles(x)))
    codes = jax.ShapeDtypeStruct((rows, length * rule.width // 8), jnp.uint8)
    return Copy(codes, _by_tile(x, (_BANDS, BAND // rule.block, THREADS), jnp.uint8))  # type: ignore[arg-type]


def _in_order(written: Copy, copy: int) -> Copy:
    scales = written.scales
    if copy:
        scales = scales.transpose(1, 4, 0, 2, 3)
    else:
        scales = scales.reshape(*scales.shape[:-1], BAND, _BANDS).transpose(0, 2, 4, 1, 5, 3)
    return written._replace(scales=scales.reshape(len(written.codes), -1))


def _launched(
    body: Callable[..., None],
    x: jax.Array,
    outputs: list,
    scratch: list,
    interpret: bool,
    *more: Any,
) -> Any:
    """Run `body(tile, x_smem, shared, *more, *outputs, *scratch)` for each tile of `x`."""
    if x.dtype != jnp.bfloat16 or x.ndim != 2 or not x.size:
        raise ValueError(f"expected a bf16 matrix, got {x.dtype} {x.shape}")

    def each_tile(x_gmem: Any, *refs: Any) -> None:
        *own, x_smem, shared, filled = refs
        tile = grid.position(*_tiles(x))
        window = tuple(pl.ds(index * TILE, TILE) for index in tile)
        plgpu.copy_gmem_to_smem(x_gmem.at[window], x_smem, filled)  # with zeros past the end
        plgpu.barrier_wait(filled)
        body(tile, x_smem, shared, *own)

    buffers = plgpu.SMEM((TILE, TILE), x.dtype), plgpu.SMEM((2 * THREADS,), jnp.uint32)
    return plgpu.kernel(
        each_tile,
        out_type=outputs,
        scratch_types=[*scratch, *buffers, plgpu.Barrier()],
        **grid.flat(*_tiles(x)),
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
        interpret=interpreter(interpret),
    )(padded(x, 1, 8), *more)  # TMA's rows start on 16 bytes


def _tiles(x: jax.Array) -> list[int]:
    return [pl.cdiv(size, TILE) for size in x.shape]


def _by_tile(x: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*_tiles(x), *shape), dtype)


def _loaded(
    x_smem: Any, band: jax.Array, shared: Any, rules: Rules, interpret: bool
) -> dict[int, _Values]:
    """Load each thread's values of one band, for each copy that is made."""
    rows = x_smem.at[pl.ds(band * BAND, BAND)]

    @functools.cache
    def load(copy: int, rule: Rule) -> _Values:
        def measured(bits: jax.Array) -> list[jax.Array]:
            bits = blocks.rotated(bits, rule)
            return [bits, *map(largest_magnitude, _in_blocks(bits, rule))]

        run = 1 if copy else BAND
        values = plgpu.load(rows, layout=plgpu.Layout.WG_STRIDED(rows.shape, vec_size=run))
        bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.uint32)
        bits, *extents = per_thread(measured, bits, run=run, interpret=interpret)
        return _Values(bits, extents)

    @functools.cache
    def squares(rule: Rule) -> list[jax.Array]:
        """Find the largest magnitude in each square that a thread's column crosses."""
        columns = load(1, rule).extents
        return [threads.largest_among_neighbours(each, rule.block, interpret) for each in columns]

    def with_squares(copy: int, rule: Rule) -> _Values:
        extents = squares(rule) if copy else _along_rows(squares(rule), shared, rule, interpret)
        return load(copy, rule)._replace(extents=extents)

    made = ((copy, rule) for copy, rule in enumerate(rules) if rule)
    return {copy: (with_squares if rule.square else load)(copy, rule) for copy, rule in made}


def _along_rows(
    by_column: list[jax.Array], shared: Any, rule: Rule, interpret: bool
) -> list[jax.Array]:
    """Hand the squares' magnitudes from the threads of their columns to those of their rows."""
    plgpu.commit_smem()  # as a barrier, before and after
    for number, each in enumerate(by_column):
        shared[pl.ds(number * THREADS, THREADS)] = each
    plgpu.commit_smem()
    row, column = _row_and_column()
    first = (row >> rule.block.bit_length() - 1) * THREADS + column
    return [threads.look_up(shared, first + i, interpret) for i in range(0, BAND, rule.block)]


def _row_and_column() -> tuple[jax.Array, jax.Array]:
    """Find where, within a band, each thread's values along a row start."""
    return thread_index() >> 2, BAND * (thread_index() & _BANDS - 1)


def _place(
    copy: int, shape: tuple[int, int], rule: Rule, row: jax.Array, column: jax.Array
) -> jax.Array:
    """Find where each thread's values start in their copy, whose rows only a transform pads."""
    length = pl.cdiv(shape[1 - copy], rule.points) * rule.points
    row, column = row.astype(jnp.uint32), column.astype(jnp.uint32)
    if copy:
        return (column + thread_index()) * length + row
    own_row, own_column = _row_and_column()
    return (row + own_row) * length + column + own_column


def _one_thread(
    rule: Rule, converts_fp4: bool, bits: jax.Array, place: jax.Array, *words: jax.Array
) -> list[Any]:
    """Return a thread's packed codes, its two counts, and the scale of each of its blocks."""
    scaling, seed, extents = blocks.Scaling(*words[:3]), words[3:SETTINGS], words[SETTINGS:]

    def cast_block(number: int, own: jax.Array) -> blocks.Block:
        counters = place + number * rule.block + lax.iota(jnp.uint32, rule.block)
        draw = functools.partial(random_bits, seed, counters)
        return blocks.cast(own, extents[number], rule, scaling, draw, converts_fp4)

    done = [cast_block(*each) for each in enumerate(_in_blocks(bits, rule))]
    codes, scales, saturated, flushed = zip(*done, strict=True)
    return [jnp.concatenate(codes), sum(saturated), sum(flushed), *scales]


def _in_blocks(values: jax.Array, rule: Rule) -> list[jax.Array]:
    return [values[start : start + rule.block] for start in range(0, BAND, rule.block)]
