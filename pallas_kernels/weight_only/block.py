"""What the wgmma and mma bodies share: a block's operands, their decoding, and the way out."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.weight_only import decoders
from pallas_kernels.weight_only import lossless_decoders as lossless
from pallas_kernels.weight_only.config import CHUNKS, TILE_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.layout import Layout
from pallas_kernels.weight_only.plan import AnyLayout, Plan


def chunks(
    layout: AnyLayout, tile: Any, table: Any, patches: Any, mma: bool, interpret: bool
) -> Iterator[jax.Array]:
    """Each chunk of one tile, as bf16 `[64, 64]`."""
    if not isinstance(layout, Layout):
        return lossless.operands(layout, tile, patches, interpret)
    return (decoders.decode(layout, tile, i, table, mma, interpret) for i in range(CHUNKS))


class Operands(NamedTuple):
    """In global memory. `tiles` and `scale` run through every matrix of a stack."""

    x: Any
    tiles: Any
    scale: Any
    table: Any
    patches: Any
    owners: Any


class Buffers(NamedTuple):
    """In shared memory. `x` and `tiles` have a slot for each stage."""

    x: Any
    tiles: Any
    y: Any
    table: Any


class Position(NamedTuple):
    """A block's place in the grid: among the parts of a split, the outputs and the rows."""

    part: Any
    outputs: Any
    rows: Any


class Block(NamedTuple):
    """One block's share of the product."""

    layout: AnyLayout
    plan: Plan
    interpret: bool
    gmem: Operands
    smem: Buffers
    y_gmem: Any
    position: Position
    matrix: Any  # in the stack

    @property
    def count(self) -> Any:
        """Of its steps."""
        each, steps = self.plan.steps, self._all_steps
        return jnp.minimum(each, steps - self._first_step) if steps % each else each

    @property
    def first_group(self) -> jax.Array:
        return self.position.outputs * self.plan.groups

    @property
    def first_row(self) -> jax.Array:
        return self.position.rows * self.plan.rows

    def tile_row(self, step: Any) -> jax.Array:
        """The index of a step's weights in `gmem.tiles`."""
        return self.matrix * self._all_steps + self._first_step + step

    def activations(self, step: Any) -> Any:
        inputs = pl.ds((self._first_step + step) * TILE_INPUTS, TILE_INPUTS)
        return self.gmem.x.at[pl.ds(self.first_row, self.plan.rows), inputs]

    def decoded(self, slot: Any, group: Any, mma: bool) -> Iterator[jax.Array]:
        tile = self.smem.tiles.at[slot, group]
        return chunks(self.layout, tile, self.smem.table, self.gmem.patches, mma, self.interpret)

    def store(self, y: jax.Array, group: Any, staged: Any, copy: Callable[..., None]) -> None:
        """Scale a group's sums, which are `[outputs, rows]`, and write them transposed."""
        first = (self.first_group + group) * TILE_OUTPUTS
        own = pl.ds(self.matrix * self.y_gmem.shape[-1] + first, TILE_OUTPUTS)
        by_row = plgpu.Layout.WGMMA.reduce(1)
        scale = plgpu.load(self.gmem.scale.at[own], layout=by_row, optimized=False)
        scale = lax.broadcast_in_dim(scale * self.layout.factor, y.shape, [0])
        y *= plgpu.layout_cast(scale, plgpu.Layout.WGMMA)
        at_once = staged.shape[0]
        for start in range(0, y.shape[1], at_once):
            piece = y[:, start : start + at_once].astype(staged.dtype)
            staged.T[...] = plgpu.layout_cast(piece, plgpu.Layout.WGMMA_TRANSPOSED)
            window = pl.ds(self.first_row + start, at_once), pl.ds(first, TILE_OUTPUTS)
            copy(staged, self.y_gmem.at[self.position.part, *window])

    @property
    def _all_steps(self) -> int:
        return pl.cdiv(self.gmem.x.shape[1], TILE_INPUTS)

    @property
    def _first_step(self) -> jax.Array:
        return self.position.part * self.plan.steps
