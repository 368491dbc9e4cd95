"""The launch: tiles are copied ahead, decoded in registers, and multiplied on the tensor cores.

With up to 8 rows this is a matrix-vector product, on the narrowest instruction. The same code
covers prefill, where each decoded tile serves many rows, and experts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import architectures, grid
from pallas_kernels.common import interpreter, padded, swizzled
from pallas_kernels.weight_only import decoders, mma, wgmma
from pallas_kernels.weight_only.block import Block, Buffers, Operands, Position
from pallas_kernels.weight_only.config import CHUNK_INPUTS, TILE_INPUTS, TILE_OUTPUTS, Config
from pallas_kernels.weight_only.layout import Layout
from pallas_kernels.weight_only.lossless_layout import LosslessLayout, reordered
from pallas_kernels.weight_only.plan import STORED_ROWS, AnyLayout, fitted


def matmul(
    x: jax.Array,
    tiles: jax.Array,
    scale: jax.Array,
    layout: AnyLayout,
    config: Config,
    interpret: bool = False,
    patches: jax.Array | None = None,
) -> jax.Array:
    """`x @ weights.T * scale` as bf16, accumulated in float32.

    Args:
      x: bf16 `[rows, K]`.
      tiles: from `layout.pack`.
      scale: float32 `[N]`, with N rounded up to a multiple of 64, as the result is.
      layout: what the tiles hold.
      config: the launch settings.
      interpret: run on the CPU interpreter.
      patches: for the `fixed` layout.
    """
    settings = layout, config, interpret, architectures.target(interpret)
    return _product(x[None], tiles, scale, patches, None, *settings)[0]


def grouped_matmul(
    x: jax.Array,
    owners: jax.Array,
    tiles: jax.Array,
    scale: jax.Array,
    layout: Layout,
    config: Config,
    interpret: bool = False,
) -> jax.Array:
    """As `matmul`, for `x[i]` by matrix `owners[i]` of a stack, in one launch.

    Each block reads its owner on the device. Where that is negative, it reads no weights, and the
    result is zero.
    """
    settings = layout, config, interpret, architectures.target(interpret)
    return _product(x, tiles, scale, None, owners, *settings)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _product(
    x: jax.Array,
    tiles: jax.Array,
    scale: jax.Array,
    patches: jax.Array | None,
    owners: jax.Array | None,
    layout: AnyLayout,
    config: Config,
    interpret: bool,
    architecture: int,
) -> jax.Array:
    (steps, groups, words), (count, rows, inputs) = tiles.shape[-3:], x.shape
    if x.dtype != jnp.bfloat16 or not rows or pl.cdiv(inputs, TILE_INPUTS) != steps:
        raise ValueError(
            f"expected bf16 rows of up to {steps * TILE_INPUTS} inputs, got {x.dtype} {x.shape[1:]}"
        )
    if isinstance(layout, LosslessLayout):
        x = reordered(x[0])[None]
    plan = fitted(config, layout, rows, steps, groups, architecture)
    form, row_blocks = mma if config.mma else wgmma, pl.cdiv(rows, plan.rows)
    # TMA pads by itself, with zeros; `cp.async` reads whatever is there.
    height = plan.rows if config.mma or count > 1 else 8 if rows > 8 else 1
    width = TILE_INPUTS if config.mma else CHUNK_INPUTS
    x = lax.collapse(padded(x, 1, height, width), 0, 2)
    # From jax 0.12, Mosaic finds no layout for a copy of only some of the staged rows.
    shape = plan.split, count * row_blocks * plan.rows, groups * TILE_OUTPUTS
    dtype = jnp.bfloat16 if plan.split == 1 else jnp.float32
    table = decoders.table_of(layout)
    # Blocks that share weights are neighbours, so that the L2 cache serves all but the first.
    blocks = plan.split, groups // plan.groups, count * row_blocks

    def body(gmem: Operands, y_gmem: Any, smem: Buffers, own: list[Any]) -> None:
        position = Position(*grid.position(*blocks))

        def run(matrix: Any) -> None:
            form.body(Block(layout, plan, interpret, gmem, smem, y_gmem, position, matrix), *own)

        if gmem.owners is None:
            run(0)
        else:
            owner = gmem.owners[lax.div(position.rows, jnp.int32(row_blocks))]
            pl.when(owner >= 0)(lambda: run(owner))

    buffers = Buffers(
        plgpu.SMEM((plan.stages, plan.rows, TILE_INPUTS), x.dtype, transforms=swizzled(x.dtype)),
        plgpu.SMEM((plan.stages, plan.groups, plan.words), jnp.uint32),
        plgpu.SMEM((plan.warpgroups, min(plan.rows, STORED_ROWS), TILE_OUTPUTS), dtype),
        None if table is None else plgpu.SMEM(table.shape, table.dtype),
    )
    y = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[buffers, form.scratch(layout, plan)],
        **grid.flat(*blocks),
        num_threads=plan.warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=interpreter(interpret, plan.warpgroups),
    )(Operands(x, tiles.reshape(-1, groups, words), scale.reshape(-1), table, patches, owners))
    y = y.reshape(plan.split, count, -1, shape[2])[:, :, :rows]
    # The parts are added in order. A reduction would leave the order, and so the last bit, to XLA.
    y = functools.reduce(jnp.add, y).astype(jnp.bfloat16)
    return y if owners is None else jnp.where(owners[:, None, None] < 0, 0, y)
