"""Hopper's body: TMA copies tiles ahead, and each wgmma runs while the next chunk is decoded."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import new_stand_in, total, wgmma_from_registers
from pallas_kernels.weight_only.block import Block
from pallas_kernels.weight_only.config import CHUNK_INPUTS, CHUNKS, TILE_OUTPUTS
from pallas_kernels.weight_only.plan import AnyLayout, Plan


def scratch(layout: AnyLayout, plan: Plan) -> list[Any]:
    return [
        plgpu.Barrier(num_arrivals=2, num_barriers=plan.stages),
        plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=plan.stages),
        plgpu.Barrier(),
    ]


def body(block: Block, filled: Any, released: Any, table_filled: Any) -> None:
    plan, gmem, smem, count = block.plan, block.gmem, block.smem, block.count
    warpgroup = lax.axis_index("warpgroup")

    def fetch(step: Any, slot: Any) -> None:
        tiles = gmem.tiles.at[block.tile_row(step), pl.ds(block.first_group, plan.groups)]
        in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        plgpu.copy_gmem_to_smem(tiles, smem.tiles.at[slot], filled.at[slot], oob_mode=in_bounds)
        # Rows and inputs past the end arrive as zeros.
        plgpu.copy_gmem_to_smem(block.activations(step), smem.x.at[slot], filled.at[slot])

    @pl.when(warpgroup == 0)
    def _() -> None:
        if smem.table is not None:
            plgpu.copy_gmem_to_smem(gmem.table, smem.table, table_filled)
        lax.fori_loop(0, jnp.minimum(plan.stages, count), lambda step, _: fetch(step, step), None)

    if smem.table is not None:
        plgpu.barrier_wait(table_filled)
    own = [warpgroup * plan.tiles + tile for tile in range(plan.tiles)]

    def run_step(accumulators: tuple, step: jax.Array, carry: tuple) -> tuple:
        slot, previous, *stand_ins = carry
        refills = (step > 0) & (step - 1 + plan.stages < count)

        def release() -> None:
            plgpu.commit_smem()  # the decoders' loads must end before a copy overwrites them
            plgpu.barrier_arrive(released.at[previous])

        def refill() -> None:
            plgpu.barrier_wait(released.at[previous])
            fetch(step - 1 + plan.stages, previous)

        plgpu.barrier_wait(filled.at[slot])
        decoding = [block.decoded(slot, group, False) for group in own]
        for turn in range(CHUNKS * plan.tiles):
            chunk, tile = divmod(turn, plan.tiles)
            x = smem.x.at[slot, :, pl.ds(chunk * CHUNK_INPUTS, CHUNK_INPUTS)]
            weights = next(decoding[tile])
            stand_ins[tile] = wgmma_from_registers(accumulators[tile], weights, x, stand_ins[tile])
            plgpu.wgmma_wait(1)
            if turn == 0:  # the last step's products are now done with their stage
                pl.when(refills)(release)
            if turn == 1:
                pl.when(refills & (warpgroup == 0))(refill)

        return jnp.where(slot == plan.stages - 1, 0, slot + 1), slot, *stand_ins

    def accumulate(*accumulators: Any) -> list[jax.Array]:
        start = (
            jnp.int32(0),
            jnp.int32(0),
            *(new_stand_in(a, block.interpret) for a in accumulators),
        )
        end = lax.fori_loop(0, count, functools.partial(run_step, accumulators), start)
        return list(map(total, accumulators, end[2:]))

    accumulator = plgpu.ACC((TILE_OUTPUTS, plan.rows), jnp.float32)
    for group, y in zip(own, pl.run_scoped(accumulate, *[accumulator] * plan.tiles), strict=True):
        block.store(y, group, smem.y.at[warpgroup], _copy_out)


def _copy_out(staged: Any, y_gmem: Any) -> None:
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, y_gmem)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
