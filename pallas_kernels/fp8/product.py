"""FP8 times FP8. Tensor cores keep few bits of a sum, so it moves to float32 every 128 inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import padded, swizzled
from pallas_kernels.fp8 import launch
from pallas_kernels.fp8.config import TILE, Config
from pallas_kernels.fp8.elements import ROWS

_PART = ROWS, TILE
_STAGES = 4


@functools.partial(jax.jit, static_argnames=("config", "interpret"))
def matmul(
    a: jax.Array, b: jax.Array, scale: jax.Array, config: Config, interpret: bool = False
) -> jax.Array:
    """`a @ b.T * scale` as bf16, for FP8 `[M, K]` and `[N, K]`."""
    return _product(a, b, scale, (), config, interpret)


@functools.partial(jax.jit, static_argnames=("config", "interpret"))
def block_matmul(
    a: jax.Array,
    b: jax.Array,
    a_scale: jax.Array,
    b_scale: jax.Array,
    config: Config,
    interpret: bool = False,
) -> jax.Array:
    """As `matmul`, with float32 scales `[blocks, M]` and `[blocks, N]`, one for each 128 of K."""
    return _product(a, b, jnp.float32(1), (a_scale, b_scale), config, interpret)


def _product(
    a: jax.Array,
    b: jax.Array,
    scale: jax.Array,
    block_scales: Sequence[jax.Array],
    config: Config,
    interpret: bool,
) -> jax.Array:
    launch.check_matrices(a, b)
    shape = len(a), len(b)
    a, b = padded(a, TILE, TILE), padded(b, TILE, TILE)
    block_scales = [padded(each, 1, TILE) for each in block_scales]
    (m, k), n = a.shape, len(b)
    parts = 2 if config.wide and m % (2 * TILE) == 0 else 1  # for each warpgroup
    height = parts * launch.WARPGROUPS * ROWS

    def body(i: jax.Array, j: jax.Array, warpgroup: jax.Array, scale_gmem: Any, *refs: Any) -> None:
        *operands, y_gmem, y_smem = refs
        starts = [(warpgroup * parts + part) * ROWS for part in range(parts)]

        def step(_: Any, a_smem: Any, b_smem: Any, *rest: Any) -> list[jax.Array]:
            *scales, sums = rest
            totals = []
            for start, total in zip(starts, sums, strict=True):
                partial = _partial_product(a_smem.at[pl.ds(start, ROWS)], b_smem)
                if scales:
                    partial *= _along(0, scales[0].at[pl.ds(start, ROWS)])
                    partial *= _along(1, scales[1])
                totals.append(total + partial)
            if scales:  # their loads must end before a copy overwrites them
                plgpu.commit_smem()
            return totals

        def compute(run: Any) -> None:
            zeros = plgpu.layout_cast(jnp.zeros(_PART, jnp.float32), plgpu.Layout.WGMMA)
            for start, total in zip(starts, run([zeros] * parts), strict=True):
                y = total * scale_gmem[0]
                launch.store(y, y_smem.at[warpgroup], y_gmem, i * height + start, j * TILE)

        specs = [
            plgpu.BlockSpec((height, TILE), lambda s: (i, s), transforms=swizzled(a.dtype)),
            plgpu.BlockSpec((TILE, TILE), lambda s: (j, s), transforms=swizzled(b.dtype)),
            plgpu.BlockSpec((None, height), lambda s: (s, i)),
            plgpu.BlockSpec((None, TILE), lambda s: (s, j)),
        ]
        launch.pipeline(step, compute, specs[: len(operands)], k // TILE, _STAGES)(*operands)

    y = jax.ShapeDtypeStruct((m, n), jnp.bfloat16)
    kernel = launch.tiled_kernel(body, y, (m // height, n // TILE), config.band, interpret)
    return kernel(scale.reshape(1), a, b, *block_scales)[: shape[0], : shape[1]]


def _partial_product(a_smem: Any, b_smem: Any) -> jax.Array:
    def multiply(acc: Any) -> jax.Array:
        plgpu.wgmma(acc, a_smem, b_smem.T)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC(_PART, jnp.float32))


def _along(axis: int, ref: Any) -> jax.Array:
    vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, _PART, [axis]), plgpu.Layout.WGMMA)
