"""The pipeline: copy tiles ahead, decode them in registers, and multiply on the tensor cores."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import interpreter, left_operand, swizzled
from pallas_kernels.weight_only import nvfp4
from pallas_kernels.weight_only.config import (
    CHUNK_INPUTS,
    MAX_ROWS,
    TILE_INPUTS,
    TILE_OUTPUTS,
    Config,
)

_SHARED_BYTES = 200 * 1024  # for the pipeline; a block may have 227 KiB in all
_SWIZZLED = swizzled(jnp.bfloat16)


@functools.partial(jax.jit, static_argnames=("config", "interpret"))
def matmul(
    x: jax.Array,
    tiles: jax.Array,
    scale: jax.Array,
    config: Config,
    interpret: bool = False,
) -> jax.Array:
    """`x @ weights.T * scale`, accumulated in float32.

    Args:
      x: bf16 `[rows, K]`, with 1 to 64 rows.
      tiles: from `nvfp4.pack`.
      scale: the float32 tensor scale.
      config: the launch settings.
      interpret: run on the CPU interpreter, which prints any race that it detects.

    Returns:
      bf16 `[rows, N]`, with N rounded up to a multiple of 64.
    """
    steps, groups, tile_words = tiles.shape
    rows, inputs = x.shape
    if (
        x.dtype != jnp.bfloat16
        or not 1 <= rows <= MAX_ROWS
        or pl.cdiv(inputs, TILE_INPUTS) != steps
    ):
        raise ValueError(
            f"expected 1 to {MAX_ROWS} bf16 rows of up to {steps * TILE_INPUTS} inputs, "
            f"got {x.dtype} {x.shape}"
        )
    columns = pl.cdiv(rows, 8) * 8  # of the wgmma; copies fill and drop the extra ones
    x = jnp.pad(x, [(0, -rows % 8 if rows > 8 else 0), (0, -inputs % CHUNK_INPUTS)])
    warpgroups = math.gcd(config.warpgroups, groups)
    block_steps = pl.cdiv(steps, config.split)
    split = pl.cdiv(steps, block_steps)
    stage_bytes = 4 * tile_words * warpgroups + 2 * columns * TILE_INPUTS
    stages = max(2, min(config.stages, block_steps, _SHARED_BYTES // stage_bytes))
    dtype = jnp.bfloat16 if split == 1 else jnp.float32

    def body(x_gmem: Any, w_gmem: Any, scale_gmem: Any, y_gmem: Any, *scratch: Any) -> None:
        x_smem, w_smem, y_smem, filled, released, staging = scratch
        block, part, warpgroup = map(lax.axis_index, ("block", "part", "warpgroup"))
        first = part * block_steps
        count = block_steps if steps % split == 0 else jnp.minimum(block_steps, steps - first)

        def fetch(step: Any, slot: Any) -> None:
            plgpu.copy_gmem_to_smem(
                w_gmem.at[first + step, pl.ds(block * warpgroups, warpgroups)],
                w_smem.at[slot],
                filled.at[slot],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )
            window = pl.ds(0, columns), pl.ds((first + step) * TILE_INPUTS, TILE_INPUTS)
            plgpu.copy_gmem_to_smem(x_gmem.at[window], x_smem.at[slot], filled.at[slot])

        @pl.when(warpgroup == 0)
        def _() -> None:
            lax.fori_loop(0, jnp.minimum(stages, count), lambda step, _: fetch(step, step), None)

        factor = scale_gmem[0] * nvfp4.FACTOR

        def accumulate(acc: Any) -> jax.Array:
            def run_step(step: jax.Array, slots: tuple[Any, Any]) -> tuple[Any, Any]:
                slot, previous = slots
                refills = (step > 0) & (step - 1 + stages < count)
                plgpu.barrier_wait(filled.at[slot])
                for chunk in range(TILE_INPUTS // CHUNK_INPUTS):
                    weights = nvfp4.decode(w_smem.at[slot, warpgroup], chunk, interpret)
                    window = pl.ds(chunk * CHUNK_INPUTS, CHUNK_INPUTS)
                    weights = left_operand(weights, staging, warpgroup)
                    plgpu.wgmma(acc, weights, x_smem.at[slot, :, window].T)
                    plgpu.wgmma_wait(1)
                    if chunk == 0:  # the last step's products are now done with their stage
                        pl.when(refills)(lambda: plgpu.barrier_arrive(released.at[previous]))
                    if chunk == 1:

                        @pl.when(refills & (warpgroup == 0))
                        def _() -> None:
                            plgpu.barrier_wait(released.at[previous])
                            fetch(step - 1 + stages, previous)

                return jnp.where(slot == stages - 1, 0, slot + 1), slot

            lax.fori_loop(0, count, run_step, (jnp.int32(0), jnp.int32(0)))
            return acc[...]

        y = pl.run_scoped(accumulate, plgpu.ACC((TILE_OUTPUTS, columns), jnp.float32))
        y = plgpu.layout_cast((y * factor).astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        y_smem.at[warpgroup].T[...] = y
        plgpu.commit_smem()
        outputs = pl.ds((block * warpgroups + warpgroup) * TILE_OUTPUTS, TILE_OUTPUTS)
        plgpu.copy_smem_to_gmem(y_smem.at[warpgroup, :rows], y_gmem.at[part, :, outputs])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    y = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((split, rows, groups * TILE_OUTPUTS), dtype),
        scratch_types=[
            plgpu.SMEM((stages, columns, TILE_INPUTS), jnp.bfloat16, transforms=_SWIZZLED),
            plgpu.SMEM((stages, warpgroups, tile_words), jnp.uint32),
            plgpu.SMEM((warpgroups, columns, TILE_OUTPUTS), dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages),
            plgpu.SMEM((warpgroups, 64, 64), x.dtype, transforms=_SWIZZLED) if interpret else None,
        ],
        grid=(split, groups // warpgroups),
        grid_names=("part", "block"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=interpreter(interpret),
    )(x, tiles, scale.reshape(1))
    return y[0] if split == 1 else y.sum(0).astype(jnp.bfloat16)
