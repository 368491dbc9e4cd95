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

from pallas_kernels.common import (
    in_whole_swizzles,
    new_stand_in,
    padded,
    swizzled,
    total,
    wgmma_from_registers,
)
from pallas_kernels.fp8 import elements, launch
from pallas_kernels.fp8.config import TILE, Config
from pallas_kernels.fp8.elements import ROWS, Seen

_STAGES = 3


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
    y, _, seen = forward(x, w, multiplier, scale, config, False, interpret)
    return y, seen


@functools.partial(jax.jit, static_argnames=("config", "keep", "interpret"))
def forward(
    x: jax.Array,
    w: jax.Array,
    multiplier: jax.Array,
    scale: jax.Array,
    config: Config,
    keep: bool,
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array | None, Seen]:
    """`cast_matmul`, and with `keep` the transposed FP8 copy that the weight's gradient takes."""
    launch.check_matrices(x, w)
    shape, w = (len(x), len(w)), padded(w, TILE, TILE)
    m, (n, k) = pl.cdiv(len(x), TILE) * TILE, w.shape
    width = 2 * TILE if config.wide and n % (2 * TILE) == 0 else TILE
    tiles, layout = (m // TILE, n // width), plgpu.Layout.WGMMA_8BIT

    def body(x_gmem: Any, w_gmem: Any, factors_gmem: Any, *refs: Any) -> None:
        y_gmem, seen_gmem, *kept, y_smem, copy_smem = refs
        i, j, warpgroup = launch.position()
        factor = factors_gmem[0]
        accumulators: list[Any] = []  # only the computing warpgroups allocate one

        own = pl.ds(warpgroup * ROWS, ROWS)

        def write_copy(x_smem: Any, step: jax.Array) -> None:
            staged = copy_smem.at[warpgroup]
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staged[...] = elements.transposed_fp8(x_smem.at[:, own], factor, w.dtype, interpret)
            plgpu.commit_smem()
            window = pl.ds(step * TILE + warpgroup * ROWS, ROWS), pl.ds(i * TILE, TILE)
            plgpu.copy_smem_to_gmem(staged, kept[0].at[window])

        def step(index: Any, x_smem: Any, w_smem: Any, carry: tuple[Seen, Any]) -> tuple:
            seen, stand_in = carry
            # Counting and copying cost more than casting, so the columns of tiles take turns.
            its_turn = lax.rem(index[0], tiles[1]) == j
            if keep:
                pl.when(its_turn)(lambda: write_copy(x_smem, index[0]))
            values = plgpu.load(x_smem.at[own], layout=layout, optimized=False)
            seen = lax.cond(
                its_turn, lambda: elements.also_seen(seen, values, factor, w.dtype), lambda: seen
            )
            codes = elements.to_fp8(values, factor, w.dtype, interpret)
            stand_in = wgmma_from_registers(accumulators[0], codes, w_smem, stand_in)
            plgpu.commit_smem()  # the loads must end before a copy overwrites them
            plgpu.wgmma_wait(0)  # meanwhile the other warpgroup casts
            return seen, stand_in

        def compute(run: Any) -> None:
            def accumulate(acc: Any) -> jax.Array:
                accumulators.append(acc)
                seen, stand_in = run((elements.nothing_seen(layout), new_stand_in(acc, interpret)))
                elements.store_seen(seen_gmem.at[i, j, warpgroup], seen)
                return total(acc, stand_in)

            y = pl.run_scoped(accumulate, plgpu.ACC((ROWS, width), jnp.float32)) * factors_gmem[1]
            launch.store(y, y_smem.at[warpgroup], y_gmem, i * TILE + warpgroup * ROWS, j * width)

        specs = [
            plgpu.BlockSpec((TILE, TILE), lambda s: (i, s), transforms=swizzled(x.dtype)),
            plgpu.BlockSpec((width, TILE), lambda s: (j, s), transforms=swizzled(w.dtype)),
        ]
        launch.pipeline(step, compute, specs, k // TILE, _STAGES)(x_gmem, w_gmem)

    staged = plgpu.SMEM((launch.WARPGROUPS, ROWS, TILE), w.dtype, transforms=swizzled(w.dtype))
    outputs = [
        jax.ShapeDtypeStruct((m, n), x.dtype),
        elements.seen_type(*tiles, launch.WARPGROUPS),
        *[jax.ShapeDtypeStruct((k, m), w.dtype)] * keep,
    ]
    kernel = launch.tiled_kernel(
        body, outputs, tiles, config.band, interpret, staged if keep else None
    )
    y, seen, *kept = kernel(in_whole_swizzles(x), w, jnp.stack([multiplier, scale]))
    return y[: shape[0], : shape[1]], kept[0] if keep else None, elements.seen_in_all(seen)
