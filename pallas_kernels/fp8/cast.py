"""One pass over a matrix that gives its FP8 copy, the transposed copy, and its amax."""

import functools
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import grid
from pallas_kernels.common import in_whole_swizzles, interpreter, swizzled
from pallas_kernels.fp8 import elements
from pallas_kernels.fp8.config import TILE
from pallas_kernels.fp8.elements import ROWS, Seen
from pallas_kernels.fp8.launch import check_matrices


@functools.partial(jax.jit, static_argnames=("dtype", "interpret"))
def cast_transpose(
    x: jax.Array, multiplier: jax.Array, dtype: Any, interpret: bool = False
) -> tuple[jax.Array, jax.Array, Seen]:
    """`x * multiplier` as `dtype`, its transpose, and what the cast saw.

    `x` is bf16. Both copies are padded with zeros to whole tiles, as the products take them.
    """
    check_matrices(x)
    tiles = pl.cdiv(x.shape[0], TILE), pl.cdiv(x.shape[1], TILE)

    def body(x_gmem: Any, multiplier_gmem: Any, *refs: Any) -> None:
        plain_gmem, transposed_gmem, seen_gmem, x_smem, plain_smem, transposed_smem, filled = refs
        i, j = grid.position(*tiles)
        rows, columns = pl.ds(i * TILE, TILE), pl.ds(j * TILE, TILE)
        # Three blocks fit on an SM, and each hides the others' wait.
        plgpu.copy_gmem_to_smem(x_gmem.at[rows, columns], x_smem, filled)
        factor = multiplier_gmem[0]
        plgpu.barrier_wait(filled)
        seen = elements.nothing_seen(plgpu.Layout.WGMMA)
        for start in range(0, TILE, ROWS):
            half = pl.ds(start, ROWS)
            plain = plgpu.load(x_smem.at[half], layout=plgpu.Layout.WGMMA)
            seen = elements.also_seen(seen, plain, factor, dtype)
            plain_smem[half] = elements.to_fp8(plain, factor, dtype, interpret)
            transposed_smem[half] = elements.transposed_fp8(
                x_smem.at[:, half], factor, dtype, interpret
            )
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(plain_smem, plain_gmem.at[rows, columns])
        plgpu.copy_smem_to_gmem(transposed_smem, transposed_gmem.at[columns, rows])
        elements.store_seen(seen_gmem.at[i, j], seen)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    copies = [jax.ShapeDtypeStruct((a * TILE, b * TILE), dtype) for a, b in (tiles, tiles[::-1])]
    buffers = [plgpu.SMEM((TILE, TILE), t, transforms=swizzled(t)) for t in (x.dtype, dtype, dtype)]
    plain, transposed, seen = plgpu.kernel(
        body,
        out_type=[*copies, elements.seen_type(*tiles)],
        scratch_types=[*buffers, plgpu.Barrier()],
        **grid.flat(*tiles),
        interpret=interpreter(interpret),
    )(in_whole_swizzles(x), multiplier.reshape(1))
    return plain, transposed, elements.seen_in_all(seen)
