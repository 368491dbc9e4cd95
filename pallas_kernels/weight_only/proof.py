"""A kernel that only decodes, to prove that a float type's two decoders agree on every input."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import interpreter
from pallas_kernels.weight_only import decoders
from pallas_kernels.weight_only.config import CHUNK_INPUTS, CHUNKS, TILE_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.layout import Kind, Layout, pack


def every_pattern(layout: Layout) -> tuple[np.ndarray, np.ndarray | None]:
    """`[256, 256]` codes and their scale bytes: each code with each scale, in each place."""
    row, column = np.indices((256, TILE_INPUTS))
    if layout.group is None:
        return (row + column).astype(np.uint8), None
    scales = (row + 37 * column)[:, : TILE_INPUTS // layout.group]
    return ((column + column // 16) % 16).astype(np.uint8), scales.astype(np.uint8)


def decoders_agree(kind: Kind, interpret: bool = False) -> jax.Array:
    computed, looked_up = (
        decoded(layout, *every_pattern(layout), interpret)
        for layout in (Layout(kind), Layout(kind, lookup=True))
    )
    return jnp.array_equal(computed, looked_up, equal_nan=True)


@functools.partial(jax.jit, static_argnums=(0, 3))
def decoded(layout: Layout, codes: Any, terms: Any, interpret: bool) -> jax.Array:
    """The float32 weights that the product would use, for 256 inputs."""
    (tiles,) = pack(layout, codes, terms)

    def body(w_gmem: Any, table_gmem: Any, y_gmem: Any, tile: Any, table: Any, filled: Any) -> None:
        group = lax.axis_index("group")
        plgpu.copy_gmem_to_smem(w_gmem.at[group], tile, filled)
        plgpu.copy_gmem_to_smem(table_gmem, table, filled)
        plgpu.barrier_wait(filled)
        for chunk in range(CHUNKS):
            weights = decoders.decode(layout, tile, chunk, table, interpret)
            y_gmem[group, :, pl.ds(chunk * CHUNK_INPUTS, CHUNK_INPUTS)] = weights.astype(
                jnp.float32
            )

    weights = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(tiles), TILE_OUTPUTS, TILE_INPUTS), jnp.float32),
        scratch_types=[
            plgpu.SMEM((layout.tile_words,), jnp.uint32),
            plgpu.SMEM(decoders.E4M3_TABLE.shape, jnp.uint32),
            plgpu.Barrier(num_arrivals=2),
        ],
        grid=(len(tiles),),
        grid_names=("group",),
        interpret=interpreter(interpret),
    )(tiles, jnp.asarray(decoders.E4M3_TABLE))
    return weights.reshape(-1, TILE_INPUTS) * layout.factor
