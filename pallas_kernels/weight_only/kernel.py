"""The pipeline: copy tiles ahead, decode them in registers, and multiply on the tensor cores.

With up to 8 rows this is a matrix-vector product, on the narrowest wgmma. The same code covers
prefill, where each decoded tile serves 128 rows.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import interpreter, left_operand, swizzled
from pallas_kernels.lossless import decoders as lossless
from pallas_kernels.lossless.layout import STREAM_WINDOW, Lists, LosslessLayout, reordered
from pallas_kernels.weight_only import decoders
from pallas_kernels.weight_only.config import (
    BLOCK_ROWS,
    CHUNK_INPUTS,
    CHUNKS,
    TILE_INPUTS,
    TILE_OUTPUTS,
    Config,
)
from pallas_kernels.weight_only.layout import Layout

AnyLayout = Layout | LosslessLayout
_SHARED_BYTES = 224 * 1024  # a block may have 227 KiB in all
_STORED_ROWS = 64  # written out at a time


class _Plan(NamedTuple):
    """A `Config` fitted to the operands."""

    rows: int  # in a block; copies fill those past the end with zeros
    warpgroups: int
    tiles: int
    stages: int
    split: int
    steps: int  # in each part of the split but the last


@functools.partial(jax.jit, static_argnames=("layout", "config", "interpret"))
def matmul(
    x: jax.Array,
    tiles: jax.Array,
    scale: jax.Array,
    layout: AnyLayout,
    config: Config,
    interpret: bool = False,
    lists: Lists | None = None,
) -> jax.Array:
    """`x @ weights.T * scale` as bf16, accumulated in float32.

    Args:
      x: bf16 `[rows, K]`.
      tiles: from `layout.pack`.
      scale: float32 `[N]`, with N rounded up to a multiple of 64, as the result is.
      layout: what the tiles hold.
      config: the launch settings.
      interpret: run on the CPU interpreter.
      lists: for a lossless layout that has them.
    """
    (steps, groups, _), (rows, inputs) = tiles.shape, x.shape
    if x.dtype != jnp.bfloat16 or not rows or pl.cdiv(inputs, TILE_INPUTS) != steps:
        raise ValueError(
            f"expected bf16 rows of up to {steps * TILE_INPUTS} inputs, got {x.dtype} {x.shape}"
        )
    if isinstance(layout, LosslessLayout):
        x = reordered(x)
    plan = _fitted(config, layout, rows, steps, groups)
    x = jnp.pad(x, [(0, -rows % 8 if rows > 8 else 0), (0, -inputs % CHUNK_INPUTS)])
    # From jax 0.12, Mosaic finds no layout for a copy of only some of the staged rows.
    padded_rows = pl.cdiv(rows, plan.rows) * plan.rows
    dtype = jnp.bfloat16 if plan.split == 1 else jnp.float32
    looks_up = isinstance(layout, Layout) and decoders.needs_table(layout)
    tables = [jnp.asarray(decoders.E4M3_TABLE)] * looks_up
    groups_in_block, streamed = plan.warpgroups * plan.tiles, layout.kind == "tiered"
    operand = swizzled(x.dtype)
    y = plgpu.kernel(
        functools.partial(_body, layout, plan, interpret),
        out_type=jax.ShapeDtypeStruct((plan.split, padded_rows, groups * TILE_OUTPUTS), dtype),
        scratch_types=[
            plgpu.SMEM((plan.stages, plan.rows, TILE_INPUTS), x.dtype, transforms=operand),
            plgpu.SMEM((plan.stages, groups_in_block, layout.tile_words), jnp.uint32),
            plgpu.SMEM((plan.stages, groups_in_block, STREAM_WINDOW), jnp.uint32)
            if streamed
            else None,
            plgpu.SMEM((plan.warpgroups, min(plan.rows, _STORED_ROWS), TILE_OUTPUTS), dtype),
            plgpu.Barrier(num_arrivals=2 + streamed * groups_in_block, num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=plan.stages),
            [(plgpu.SMEM(table.shape, table.dtype), plgpu.Barrier()) for table in tables],
            plgpu.SMEM((plan.warpgroups, 64, 64), x.dtype, transforms=operand)
            if interpret
            else None,
        ],
        # Blocks that share weights are neighbours, so that the L2 cache serves all but the first.
        grid=(plan.split, groups // groups_in_block, pl.cdiv(rows, plan.rows)),
        grid_names=("part", "outputs", "rows"),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=interpreter(interpret, plan.warpgroups),
    )(x, tiles, scale, tables, lists)
    return y[0, :rows] if plan.split == 1 else y[:, :rows].sum(0).astype(jnp.bfloat16)


def _fitted(config: Config, layout: AnyLayout, rows: int, steps: int, groups: int) -> _Plan:
    block_rows = pl.cdiv(rows, 8) * 8 if rows <= _STORED_ROWS else BLOCK_ROWS
    part_steps = pl.cdiv(steps, config.split)
    split = pl.cdiv(steps, part_steps)
    warpgroups = math.gcd(config.warpgroups, groups)
    tiles = math.gcd(config.tiles, groups // warpgroups)

    words = layout.tile_words + STREAM_WINDOW * (layout.kind == "tiered")

    def stages_that_fit() -> int:
        staged = (
            warpgroups * min(block_rows, _STORED_ROWS) * TILE_OUTPUTS * (2 if split == 1 else 4)
        )
        stage = 4 * words * warpgroups * tiles + 2 * block_rows * TILE_INPUTS
        return (_SHARED_BYTES - staged) // stage

    while stages_that_fit() < 2 or tiles * block_rows > 256:  # the second is 128 registers
        warpgroups, tiles = (warpgroups, tiles // 2) if tiles > 1 else (warpgroups // 2, 1)
    stages = max(2, min(config.stages, part_steps, stages_that_fit()))
    return _Plan(block_rows, warpgroups, tiles, stages, split, part_steps)


def _body(layout: AnyLayout, plan: _Plan, interpret: bool, *refs: Any) -> None:
    x_gmem, w_gmem, scale_gmem, table_gmem, lists, y_gmem, *scratch = refs
    x_smem, w_smem, stream_smem, y_smem, filled, released, tables, staging = scratch
    part, outputs, rows, warpgroup = map(lax.axis_index, ("part", "outputs", "rows", "warpgroup"))
    first, groups, steps = part * plan.steps, plan.warpgroups * plan.tiles, w_gmem.shape[0]
    count = jnp.minimum(plan.steps, steps - first) if steps % plan.steps else plan.steps

    in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS

    def fetch(step: Any, slot: Any) -> None:
        plgpu.copy_gmem_to_smem(
            w_gmem.at[first + step, pl.ds(outputs * groups, groups)],
            w_smem.at[slot],
            filled.at[slot],
            oob_mode=in_bounds,
        )
        window = (
            pl.ds(rows * plan.rows, plan.rows),
            pl.ds((first + step) * TILE_INPUTS, TILE_INPUTS),
        )
        plgpu.copy_gmem_to_smem(x_gmem.at[window], x_smem.at[slot], filled.at[slot])
        for group in range(0 if stream_smem is None else groups):
            start = 4 * lists.stream_starts[first + step, outputs * groups + group]
            source = lists.stream.at[pl.ds(start, STREAM_WINDOW)]
            plgpu.copy_gmem_to_smem(
                source, stream_smem.at[slot, group], filled.at[slot], oob_mode=in_bounds
            )

    @pl.when(warpgroup == 0)
    def _() -> None:
        for source, (table, arrived) in zip(table_gmem, tables, strict=True):
            plgpu.copy_gmem_to_smem(source, table, arrived)
        lax.fori_loop(0, jnp.minimum(plan.stages, count), lambda step, _: fetch(step, step), None)

    table = None
    if tables:
        ((table, arrived),) = tables
        plgpu.barrier_wait(arrived)

    def operands(slot: jax.Array, group: jax.Array) -> Iterator[jax.Array]:
        tile = w_smem.at[slot, group]
        if isinstance(layout, Layout):
            return (decoders.decode(layout, tile, i, table, interpret) for i in range(CHUNKS))
        stream = None if stream_smem is None else stream_smem.at[slot, group]
        return lossless.operands(layout, tile, stream, lists and lists.patches, interpret)

    def run_step(accumulators: tuple, step: jax.Array, slots: tuple[Any, Any]) -> tuple[Any, Any]:
        slot, previous = slots
        refills = (step > 0) & (step - 1 + plan.stages < count)
        plgpu.barrier_wait(filled.at[slot])
        decoding = [operands(slot, warpgroup * plan.tiles + tile) for tile in range(plan.tiles)]
        for turn in range(CHUNKS * plan.tiles):
            chunk, tile = divmod(turn, plan.tiles)
            weights = next(decoding[tile])
            activations = x_smem.at[slot, :, pl.ds(chunk * CHUNK_INPUTS, CHUNK_INPUTS)]
            plgpu.wgmma(
                accumulators[tile], left_operand(weights, staging, warpgroup), activations.T
            )
            plgpu.wgmma_wait(1)
            if turn == 0:  # the last step's products are now done with their stage
                pl.when(refills)(lambda: plgpu.barrier_arrive(released.at[previous]))
            if turn == 1:

                @pl.when(refills & (warpgroup == 0))
                def _() -> None:
                    plgpu.barrier_wait(released.at[previous])
                    fetch(step - 1 + plan.stages, previous)

        return jnp.where(slot == plan.stages - 1, 0, slot + 1), slot

    def accumulate(*accumulators: Any) -> list[jax.Array]:
        start = jnp.int32(0), jnp.int32(0)
        lax.fori_loop(0, count, functools.partial(run_step, accumulators), start)
        return [accumulator[...] for accumulator in accumulators]

    sums = pl.run_scoped(
        accumulate, *[plgpu.ACC((TILE_OUTPUTS, plan.rows), jnp.float32)] * plan.tiles
    )
    for tile, y in enumerate(sums):
        group = outputs * groups + warpgroup * plan.tiles + tile
        window = pl.ds(group * TILE_OUTPUTS, TILE_OUTPUTS)
        y = _scaled(y, scale_gmem.at[window], layout.factor)
        _store(y, y_smem.at[warpgroup], y_gmem.at[part, :, window], rows * plan.rows)


def _scaled(y: jax.Array, scale_gmem: Any, factor: float) -> jax.Array:
    scale = plgpu.load(scale_gmem, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False) * factor
    return y * plgpu.layout_cast(lax.broadcast_in_dim(scale, y.shape, [0]), plgpu.Layout.WGMMA)


def _store(y: jax.Array, y_smem: Any, y_gmem: Any, first_row: jax.Array) -> None:
    """Write `y`, which is `[outputs, rows]`, transposed."""
    at_once = y_smem.shape[0]
    for start in range(0, y.shape[1], at_once):
        piece = y[:, start : start + at_once].astype(y_smem.dtype)
        y_smem.T[...] = plgpu.layout_cast(piece, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(y_smem, y_gmem.at[pl.ds(first_row + start, at_once)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
