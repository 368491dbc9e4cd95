"""Cast bf16 activations in registers on their way to the tensor cores.

Each column of tiles casts the activations again, so tiles are as wide as a wgmma allows. That
leaves no registers for a second sum: this kernel keeps the tensor cores' own accumulator.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import left_operand, swizzled
from pallas_kernels.fp8 import elements, launch
from pallas_kernels.fp8.config import TILE, Config
from pallas_kernels.fp8.elements import ROWS, Seen

_STAGES = 3


@functools.partial(jax.jit, static_argnames=("config", "interpret"))
def cast_matmul(
    x: jax.Array,
    w: jax.Array,
    multiplier: jax.Array,
    scale: jax.Array,
    config: Config,
    interpret: bool = False,
) -> tuple[jax.Array, Seen]:
    """`fp8(x * multiplier) @ w.T * scale` as bf16, and what the cast saw.

    `x` is bf16 `[M, K]`, and is cast to the dtype of `w`, which is `[N, K]`.
    """
    launch.check_matrices(x, w)
    (m, k), n = x.shape, len(w)
    width = 2 * TILE if config.wide and n % (2 * TILE) == 0 else TILE
    tiles, layout = (m // TILE, n // width), plgpu.Layout.WGMMA_8BIT

    def body(x_gmem: Any, w_gmem: Any, factors_gmem: Any, *refs: Any) -> None:
        y_gmem, seen_gmem, y_smem, staging = refs
        i, j, warpgroup = launch.position()
        factor = factors_gmem[0]
        accumulators: list[Any] = []  # only the computing warpgroups allocate one

        def step(index: Any, x_smem: Any, w_smem: Any, seen: Seen) -> Seen:
            rows = x_smem.at[pl.ds(warpgroup * ROWS, ROWS)]
            values = plgpu.load(rows, layout=layout, optimized=False)
            # Counting costs more than casting, so the columns of tiles take turns at it.
            seen = lax.cond(
                lax.rem(index[0], tiles[1]) == j,
                lambda: elements.also_seen(seen, values, factor, w.dtype),
                lambda: seen,
            )
            codes = elements.to_fp8(values, factor, w.dtype, interpret)
            plgpu.wgmma(accumulators[0], left_operand(codes, staging, warpgroup), w_smem.T)
            plgpu.wgmma_wait(0)  # meanwhile the other warpgroup casts
            return seen

        def compute(run: Any) -> None:
            def accumulate(acc: Any) -> jax.Array:
                accumulators.append(acc)
                elements.store_seen(
                    seen_gmem.at[i, j, warpgroup], run(elements.nothing_seen(layout))
                )
                return acc[...]

            y = pl.run_scoped(accumulate, plgpu.ACC((ROWS, width), jnp.float32)) * factors_gmem[1]
            launch.store(y, y_smem.at[warpgroup], y_gmem, i * TILE + warpgroup * ROWS, j * width)

        specs = [
            plgpu.BlockSpec((TILE, TILE), lambda s: (i, s), transforms=swizzled(x.dtype)),
            plgpu.BlockSpec((width, TILE), lambda s: (j, s), transforms=swizzled(w.dtype)),
        ]
        launch.pipeline(step, compute, specs, k // TILE, _STAGES)(x_gmem, w_gmem)

    staged = plgpu.SMEM((launch.WARPGROUPS, ROWS, TILE), w.dtype, transforms=swizzled(w.dtype))
    outputs = jax.ShapeDtypeStruct((m, n), x.dtype), elements.seen_type(*tiles, launch.WARPGROUPS)
    scratch = staged if interpret else None
    kernel = launch.tiled_kernel(body, outputs, tiles, config.band, interpret, scratch)
    y, seen = kernel(x, w, jnp.stack([multiplier, scale]))
    return y, elements.seen_in_all(seen)
