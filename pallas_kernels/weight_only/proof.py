"""A kernel that only decodes, to prove that a float type's two decoders agree on every input."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import copy_through_registers, interpreter, padded
from pallas_kernels.threads import THREADS
from pallas_kernels.weight_only import decoders
from pallas_kernels.weight_only.block import chunks
from pallas_kernels.weight_only.config import CHUNK_INPUTS, TILE_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.layout import Kind, Layout, pack
from pallas_kernels.weight_only.plan import AnyLayout


def every_pattern(layout: Layout) -> tuple[np.ndarray, np.ndarray | None]:
    """`[256, 256]` codes and their scale bytes: each code with each scale, in each place."""
    row, column = np.indices((256, TILE_INPUTS))
    if layout.group is None:
        return (row + column).astype(np.uint8), None
    scales = (row + 37 * column)[:, : TILE_INPUTS // layout.group]
    return ((column + column // 16) % 16).astype(np.uint8), scales.astype(np.uint8)


def decoders_agree(kind: Kind, interpret: bool = False, mma: bool = False) -> jax.Array:
    codes, terms = jax.device_put(every_pattern(Layout(kind)))
    computed, looked_up = (
        decoded(pack(layout, codes, terms)[0], None, layout, mma, interpret)
        for layout in (Layout(kind), Layout(kind, lookup=True))
    )
    if mma and kind == "fp8":  # its column's scale carries a NaN
        computed = jnp.where(codes & 0x7F == 0x7F, jnp.nan, computed)
    return jnp.array_equal(computed, looked_up, equal_nan=True)


@functools.partial(jax.jit, static_argnames=("layout", "mma", "interpret"))
def decoded(
    tiles: jax.Array, patches: jax.Array | None, layout: AnyLayout, mma: bool, interpret: bool
) -> jax.Array:
    """The float32 weights that the product would use, from the tiles of one step."""
    table = decoders.table_of(layout)
    tiles = padded(tiles, 1, THREADS)

    def body(sources: list[Any], patches: Any, y_gmem: Any, buffers: list[Any]) -> None:
        group = lax.axis_index("group")
        for source, buffer in zip(sources, buffers, strict=True):
            if source is not None:
                copy_through_registers(source.at[group] if source.ndim == 2 else source, buffer)
        tile, table = buffers
        tile = tile.at[pl.ds(0, layout.tile_words)]
        for chunk, weights in enumerate(chunks(layout, tile, table, patches, mma, interpret)):
            columns = pl.ds(chunk * CHUNK_INPUTS, CHUNK_INPUTS)
            y_gmem[group, :, columns] = weights.astype(jnp.float32)

    sources = [tiles, table]
    weights = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(tiles), TILE_OUTPUTS, TILE_INPUTS), jnp.float32),
        scratch_types=[jax.tree.map(lambda a: plgpu.SMEM(a.shape[-1:], a.dtype), sources)],
        grid=(len(tiles),),
        grid_names=("group",),
        interpret=interpreter(interpret),
    )(sources, patches)
    return weights.reshape(-1, TILE_INPUTS) * layout.factor
