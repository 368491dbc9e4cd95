"""The geometry of blocks. Throughout, the quantized axis is the last."""

import math

import jax
import jax.numpy as jnp

from numfmt.formats.packing import pad_axis
from numfmt.quant.scheme import Block


def block_shape(block: Block, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the extent of one block along each axis, cut to the tensor's own size."""
    if block == "tensor":
        extents = shape
    elif block == "channel":
        extents = shape[-1:]
    else:
        extents = block if isinstance(block, tuple) else (block,)
    extents = ((1,) * len(shape) + extents)[-len(shape) :]
    return tuple(
        max(1, min(int(extent), size)) for extent, size in zip(extents, shape, strict=True)
    )


def scale_shape(block: Block, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Count the blocks along each axis."""
    return tuple(-(-a // b) for a, b in zip(shape, block_shape(block, shape), strict=True))


def to_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Reshape `x` to `[*scale_shape, values in a block]`. Zeros fill any partial block."""
    extents = block_shape(block, x.shape)
    counts = scale_shape(block, x.shape)
    for axis, extent in enumerate(extents):
        x = pad_axis(x, extent, axis)
    x = x.reshape([size for pair in zip(counts, extents, strict=True) for size in pair])
    x = x.transpose([*range(0, x.ndim, 2), *range(1, x.ndim, 2)])
    return x.reshape(*counts, math.prod(extents))


def from_blocks(blocks: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """Undo `to_blocks`."""
    extents = block_shape(block, shape)
    counts = blocks.shape[:-1]
    rank = len(shape)
    x = blocks.reshape(*counts, *extents)
    x = x.transpose([axis for i in range(rank) for axis in (i, rank + i)])
    x = x.reshape([a * b for a, b in zip(counts, extents, strict=True)])
    return x[tuple(slice(size) for size in shape)]


def spread(per_block: jax.Array, block: Block, shape: tuple[int, ...]) -> jax.Array:
    """Repeat one entry a block until it broadcasts to `shape`.

    An axis that is already full is left alone, which keeps stacked tensors right.
    """
    for axis, extent in enumerate(block_shape(block, shape)):
        if per_block.shape[axis] not in (1, shape[axis]):
            repeated = jnp.repeat(per_block, extent, axis)
            per_block = jax.lax.slice_in_dim(repeated, 0, shape[axis], axis=axis)
    return per_block
