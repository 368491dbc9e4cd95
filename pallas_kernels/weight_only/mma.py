"""The body for every GPU from Ampere on: asynchronous copies ahead of `mma`, after Marlin.

Mosaic copies with `cp.async` before Hopper, and with TMA from then on. `_Copies` holds all that
differs between the two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import copy_through_registers, plain_product
from pallas_kernels.weight_only.block import Block
from pallas_kernels.weight_only.config import CHUNK_INPUTS, CHUNKS, TILE_OUTPUTS
from pallas_kernels.weight_only.plan import COPIED_WORDS, AnyLayout, Plan

# Each warp takes two rows of 64 outputs, and each thread four neighbours.
_WHOLE_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 64), (2, 64), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


class _Copies(NamedTuple):
    """`filled` has a barrier for each stage, or is None for `cp.async`."""

    filled: Any

    def start(self, source: Any, buffer: Any, slot: Any) -> None:
        barrier = None if self.filled is None else self.filled.at[slot]
        in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        plgpu.copy_gmem_to_smem(source, buffer, barrier, oob_mode=in_bounds)

    def wait(self, slot: Any, later: int, all_started: Any) -> None:
        """For a stage, and for every warp to leave the one before. `later` copies may go on."""
        if self.filled is not None:
            plgpu.commit_smem()
            plgpu.barrier_wait(self.filled.at[slot])
        else:
            waits = (lambda n=n: plgpu.wait_gmem_to_smem(n) for n in (later, 0))
            lax.cond(all_started, *waits)

    def synchronize(self) -> None:
        """The warps meet. Pallas offers that only as a part of these two."""
        if self.filled is not None:
            plgpu.commit_smem()
        else:
            plgpu.wait_gmem_to_smem(0)


def scratch(layout: AnyLayout, plan: Plan) -> list[Any]:
    filled = plgpu.Barrier(num_arrivals=_copies_a_step(layout, plan), num_barriers=plan.stages)
    return [filled if plan.tma else None]


def body(block: Block, filled: Any) -> None:
    plan, gmem, smem, count = block.plan, block.gmem, block.smem, block.count
    copies, ahead = _Copies(filled), plan.stages - 1

    def fetch(step: Any, slot: Any) -> None:
        for group in range(plan.tiles):
            tile = gmem.tiles.at[block.tile_row(step), block.first_group + group]
            for source, place in _pieces(block.layout, plan):
                copies.start(tile.at[source], smem.tiles.at[slot, group, place], slot)
        copies.start(block.activations(step), smem.x.at[slot], slot)

    lax.fori_loop(0, jnp.minimum(ahead, count), lambda step, _: fetch(step, step), None)
    if smem.table is not None:
        copy_through_registers(gmem.table, smem.table)

    def run_step(step: jax.Array, carry: tuple) -> tuple:
        slot, previous, sums = carry
        copies.wait(slot, (ahead - 1) * _copies_a_step(block.layout, plan), step + ahead <= count)
        pl.when(step + ahead < count)(lambda: fetch(step + ahead, previous))
        decoding = [block.decoded(slot, group, True) for group in range(plan.tiles)]
        for chunk in range(CHUNKS):
            x = smem.x.at[slot, :, pl.ds(chunk * CHUNK_INPUTS, CHUNK_INPUTS)]
            add = _multiplier(x, block.interpret)
            sums = [add(y, next(weights)) for y, weights in zip(sums, decoding, strict=True)]
        return jnp.where(slot == ahead, 0, slot + 1), slot, sums

    def copy_out(staged: Any, y_gmem: Any) -> None:
        copies.synchronize()
        y_gmem[...] = plgpu.load(staged, layout=_WHOLE_ROWS, optimized=False)
        copies.synchronize()

    zeros = jnp.zeros((TILE_OUTPUTS, plan.rows), jnp.float32)
    start = (
        jnp.int32(0),
        jnp.int32(ahead),
        [plgpu.layout_cast(zeros, plgpu.Layout.WGMMA)] * plan.tiles,
    )
    for group, y in enumerate(lax.fori_loop(0, count, run_step, start)[2]):
        block.store(y, group, smem.y.at[0], copy_out)


def _multiplier(x_smem: Any, interpret: bool) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`sums + weights @ x.T`. The interpreter has no mma."""
    if interpret:
        return lambda sums, weights: plain_product(sums, weights, x_smem)
    x = plgpu.load(x_smem.T, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16))
    left = plgpu.Layout.MMA_LHS(jnp.bfloat16)
    result = plgpu.ShapeDtypeStruct((TILE_OUTPUTS, CHUNK_INPUTS), jnp.bfloat16, layout=left)

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)
    def as_left(_: Any, weights: Any) -> Any:
        """Both instructions take the same registers, but Mosaic has no cast between the two."""
        kept = mgpu.optimization_barrier(weights)  # or MLIR would fold this function away
        registers = kept.registers.reshape(left.to_mgpu().registers_shape(weights.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=left.to_mgpu(), _is_signed=None)

    return lambda sums, weights: plgpu.mma(sums, as_left(weights), x)


def _pieces(layout: AnyLayout, plan: Plan) -> list[tuple[Any, Any]]:
    """Where each copy of a tile starts and lands: two words a thread, and then its last words."""
    most = layout.tile_words - layout.tile_words % (2 * COPIED_WORDS)
    last = (pl.ds(end - COPIED_WORDS, COPIED_WORDS) for end in (layout.tile_words, plan.words))
    return [(pl.ds(0, most),) * 2, *[tuple(last)] * (most < layout.tile_words)]


def _copies_a_step(layout: AnyLayout, plan: Plan) -> int:
    return plan.tiles * len(_pieces(layout, plan)) + 1
