"""The FP8 kernels' launch: shapes, the order of tiles, and the way out to memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import grid
from pallas_kernels.common import interpreter, swizzled
from pallas_kernels.fp8.config import TILE
from pallas_kernels.fp8.elements import ROWS

WARPGROUPS = 2  # that compute; one more only issues copies
_STORED_COLUMNS = 64


def check_matrices(*matrices: jax.Array) -> None:
    """A width may have been padded to whole tiles already, as a cast's copies are."""
    shapes = [matrix.shape for matrix in matrices]
    filled = all(len(shape) == 2 and all(shape) for shape in shapes)
    widths = {shape[1] for shape in shapes} if filled else set()
    if not filled or not widths <= {min(widths), pl.cdiv(min(widths), TILE) * TILE}:
        raise ValueError(f"expected matrices of one width, and not empty; got {shapes}")


def tiled_kernel(
    body: Callable[..., None],
    out_type: Any,
    tiles: tuple[int, int],
    band: int,
    interpret: bool,
) -> Callable[..., Any]:
    """Run `body(row, column, warpgroup, *refs, y_smem)` for each tile of outputs."""
    band = math.gcd(band, tiles[0])
    blocks = tiles[0] // band, tiles[1], band

    def at_its_tile(*refs: Any) -> None:
        which_band, column, row = grid.position(*blocks)
        body(which_band * band + row, column, lax.axis_index("warpgroup"), *refs)

    staging = plgpu.SMEM(
        (WARPGROUPS, ROWS, _STORED_COLUMNS), jnp.bfloat16, transforms=swizzled(jnp.bfloat16)
    )
    return plgpu.kernel(
        at_its_tile,
        out_type=out_type,
        scratch_types=[staging],
        **grid.flat(*blocks),
        num_threads=WARPGROUPS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=interpreter(interpret, WARPGROUPS + 1),
    )


def pipeline(
    step: Callable[..., Any], compute: Callable[..., None], specs: list, steps: int, stages: int
) -> Callable[..., None]:
    return plgpu.emit_pipeline_warp_specialized(
        step,
        grid=(steps,),
        in_specs=specs,
        max_concurrent_steps=stages,
        memory_registers=40,
        wg_axis="warpgroup",
        num_compute_wgs=WARPGROUPS,
        compute_context=compute,
    )


def store(y: jax.Array, y_smem: Any, y_gmem: Any, row: jax.Array, column: jax.Array) -> None:
    """Write 64 rows as bf16, a piece at a time: the pipeline leaves little shared memory."""
    y = y.astype(jnp.bfloat16)
    for start in range(0, y.shape[1], _STORED_COLUMNS):
        y_smem[...] = y[:, start : start + _STORED_COLUMNS]
        plgpu.commit_smem()
        window = pl.ds(row, ROWS), pl.ds(column + start, _STORED_COLUMNS)
        plgpu.copy_smem_to_gmem(y_smem, y_gmem.at[window])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
