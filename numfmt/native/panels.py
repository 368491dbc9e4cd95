"""The product's operand layout, and its call.

A `[K, N]` weight is cut into panels of two vectors' worth of columns, and K is padded to a
multiple of 32. A core reads memory half again as fast in four sequential streams as in one, so each
plane is `[streams, panels, bytes]`, where the streams share the vectors of each step evenly.

- Codes of up to 8 bits have a plane for each binary digit of their width, highest bits first. A
  vector of a plane holds four inputs of each column, a byte each, in the order that its decoder
  wants. Narrower planes keep the next inputs in the higher bits of the same bytes.
- Wider values are `[K, columns]`.
- Scales and zero points are `[blocks, columns]`. With offsets, scales are `[blocks, 2, columns]`.
- Nested scales are bytes. Each super-block has its fp16 units, `[columns]` or with offsets
  `[2, columns]`, and then its blocks' multiples of those, which lie as plain scales do.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.native import library

STEP = 16  # inputs; a block is a whole number of steps
RUN = 32


class DecoderKind(enum.IntEnum):
    """As in csrc/product.h."""

    INTEGERS = 0
    BYTE_TABLE = 1
    FLOAT_TABLE = 2
    FLOATS = 3
    TABLE = 4
    BF16 = 5
    FP16 = 6
    FP32 = 7
    FIXED = 8
    TIERED = 9


class ScaleType(enum.IntEnum):
    NONE = 0
    E4M3 = 1  # read 256 times too small
    E8M0 = 2
    BF16 = 3
    FP16 = 4
    FP32 = 5
    NESTED = 6  # each multiple is 128 too large
    NESTED_WITH_OFFSETS = 7
    NESTED_NIBBLES_WITH_OFFSETS = 8  # a block's offset lies in the high half of its scale's byte
    FP16_WITH_OFFSETS = 9
    FP32_WITH_OFFSETS = 10


class Settings(NamedTuple):
    """As in csrc/product.h."""

    decoder: DecoderKind
    bits: int
    exponent_bits: int = 0
    offset: int = 0
    largest: int = 0
    scale_type: ScaleType = ScaleType.NONE
    steps: int = 0
    block_steps: int = 0
    x_block_steps: int = 0
    factor: float = 1.0
    nested_blocks: int = 1


class Weight(NamedTuple):
    planes: tuple[jax.Array, ...]
    scale: jax.Array | None = None
    zero: jax.Array | None = None
    column_scale: jax.Array | None = None
    table: Any = None
    # Lossless layouts: the side list, by increasing place in `[panels, K, columns]`.
    positions: jax.Array | None = None
    values: jax.Array | None = None
    starts: jax.Array | None = None  # of each panel's tiers
    # Integer decoders: `[panels, 1]`, how much each panel magnifies the activations' rounding.
    norms: jax.Array | None = None


def matmul(
    x: jax.Array, x_scale: jax.Array | None, w: Weight, settings: Settings, outputs: int
) -> jax.Array:
    """For `[rows, K]` of float32 or bf16, or of int8 codes with float32 scales `[rows, blocks]`."""
    result = jax.ShapeDtypeStruct((len(x), outputs), x.dtype if x_scale is None else jnp.float32)
    return library.call("matmul", result, [x, x_scale, *_arrays(w)], settings)


def column_sums(real: jax.Array, w: Weight, settings: Settings, outputs: int) -> jax.Array:
    """`[3, outputs]`: each column's sum of squares, its sum, and its count of nonzero weights.

    The weight is one of integers. `real` is float32 `[1, K]`, and is zero where K is padded.
    """
    result = jax.ShapeDtypeStruct((3, outputs), jnp.float32)
    return library.call("column_sums", result, [real, None, *_arrays(w)], settings)


def _arrays(w: Weight) -> list[Any]:
    """In the order of `Operands` in csrc/product.h, which has room for three planes."""
    return [*(*w.planes, None, None)[:3], *w[1:]]


def by_panel(array: jax.Array, lanes: int) -> jax.Array:
    """`[N, length]` as `[panels, length * columns]`."""
    padded = jnp.pad(array, [(0, -len(array) % (2 * lanes)), (0, 0)])
    panels = len(padded) // (2 * lanes)
    return padded.reshape(panels, 2 * lanes, array.shape[1]).mT.reshape(panels, -1)


def by_column(panels: jax.Array, lanes: int) -> jax.Array:
    """Undo `by_panel`, but for its padding."""
    return panels.reshape(len(panels), -1, 2 * lanes).mT.reshape(len(panels) * 2 * lanes, -1)


def to_streams(plane: jax.Array, width: int, lanes: int) -> jax.Array:
    """`[panels, length]`, with `width` bits for each weight, as `[streams, panels, share]`."""
    streams = _streams(width)
    shares = plane.reshape(len(plane), -1, streams, _share(plane, width, lanes))
    return jnp.moveaxis(shares, 2, 0).reshape(streams, len(plane), -1)


def from_streams(plane: jax.Array, width: int, lanes: int) -> jax.Array:
    shares = plane.reshape(*plane.shape[:2], -1, _share(plane, width, lanes))
    return jnp.moveaxis(shares, 0, 2).reshape(plane.shape[1], -1)


def panels_of(array: jax.Array, first: Any, count: int) -> jax.Array:
    """Some panels of a plane, or of scales."""
    return jax.lax.dynamic_slice_in_dim(array, first, count, array.ndim - 2)


def _streams(width: int) -> int:
    return 4 if width >= 4 else 2


def _share(plane: jax.Array, width: int, lanes: int) -> int:
    """Of a step, or of two if the plane has one bit."""
    return max(width, 2) // _streams(width) * 4 * lanes // plane.dtype.itemsize


def pack(codes: jax.Array, width: int, decoder: DecoderKind, lanes: int) -> jax.Array:
    """One plane, from the low `width` bits of uint8 `[N, padded K]`."""
    codes = jnp.pad(codes & (1 << width) - 1, [(0, -len(codes) % (2 * lanes)), (0, 0)])
    fields = codes.reshape(len(codes), -1, 8 // width, 4)
    shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(1, 1, -1, 1)
    merged = (fields << shifts).sum(2, dtype=jnp.uint8)
    span, order = _byte_order(decoder, lanes)
    split = merged.reshape(-1, 2 * lanes // span, span, merged.shape[1], 2, 2)
    return to_streams(split.transpose(order).reshape(len(split), -1), width, lanes)


def unpack(plane: jax.Array, width: int, decoder: DecoderKind, lanes: int) -> jax.Array:
    """Undo `pack`, but for its padding."""
    plane, (span, order) = from_streams(plane, width, lanes), _byte_order(decoder, lanes)
    sizes = len(plane), 2 * lanes // span, span, -1, 2, 2
    split = plane.reshape([sizes[axis] for axis in order]).transpose(np.argsort(order).tolist())
    merged = split.reshape(len(plane) * 2 * lanes, -1, 1, 4)
    shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(1, 1, -1, 1)
    return (merged >> shifts & (1 << width) - 1).reshape(len(merged), -1)


def _byte_order(decoder: DecoderKind, lanes: int) -> tuple[int, tuple[int, ...]]:
    """The columns in a span, and the order of: panel, span, column, word, pair, input of a pair."""
    if decoder == DecoderKind.FLOATS:  # half a vector of float16 is one input
        return lanes, (0, 3, 1, 5, 2, 4)
    if decoder in (DecoderKind.FIXED, DecoderKind.TIERED):  # 8 bytes zip into pairs
        return 4, (0, 3, 1, 4, 2, 5)
    return 1, (0, 3, 1, 2, 5, 4)  # the low and the high bytes of a lane's halves are pairs
