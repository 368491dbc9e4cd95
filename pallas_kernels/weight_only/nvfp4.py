"""The NVFP4 operand layout, and its decoder.

A tile covers 64 outputs and 256 inputs in 2,304 uint32 words, so the layout is
`[input tiles, output tiles, 2304]` and has no more bytes than NVFP4 itself.

- Four chunks of 512 code words. Word `4 * thread + block` of a chunk holds the eight weights that
  this thread gives to the wgmma for that block of 16 inputs, so activations keep their order.
  Each 16-bit half holds four codes, spread so that a shift and a mask make each a bf16 equal to
  `value * 2^-126`.
- Four chunks of 64 scale words, a word for each output and a byte for each block. A byte is bits
  4 to 11 of the bf16 `scale * 2^118`, whose other bits are fixed. Signs and zeros of scales are
  folded into the codes.

One bf16 multiplication then gives `value * scale * 2^-8` exactly, for two weights at once.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.weight_only.config import CHUNK_INPUTS, TILE_INPUTS, TILE_OUTPUTS

BLOCK = 16
FACTOR = 2.0**8  # undoes the 2^-8 in decoded weights
CHUNKS = TILE_INPUTS // CHUNK_INPUTS
CODE_WORDS = TILE_OUTPUTS * CHUNK_INPUTS // 8
TILE_WORDS = CHUNKS * (CODE_WORDS + TILE_OUTPUTS)

# For each of a thread's four registers, where bits 0 to 3 of its code lie in a half word.
_BIT_PLACES = np.array([[6, 7, 8, 15], [3, 4, 5, 12], [0, 1, 2, 9], [10, 11, 13, 14]], np.uint32)
# output tile, warp, row half, quad | input tile, chunk, block, column half, lane, pair
_SPLIT = (-1, 4, 2, 8), (-1, CHUNKS, 4, 2, 4, 2)
# input tile, output tile, chunk, warp, quad, lane, block | column half, row half, pair
_ORDER = (4, 0, 5, 1, 3, 8, 6, 7, 2, 9)


def pack(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """Tiles from unpacked E2M1 codes, uint8 `[N, K]`, and E4M3 scales, `[N, ceil(K / 16)]`."""
    padding = -len(codes) % TILE_OUTPUTS, -codes.shape[1] % TILE_INPUTS
    codes = jnp.pad(codes, [(0, amount) for amount in padding])
    outputs, inputs = codes.shape
    scales = jnp.pad(scales, [(0, padding[0]), (0, inputs // BLOCK - scales.shape[1])])
    tiles = inputs // TILE_INPUTS, outputs // TILE_OUTPUTS

    raw = jnp.repeat(scales.view(jnp.uint8), BLOCK, axis=1)
    codes = jnp.where(raw & 0x7F == 0, 0, codes ^ (raw >> 7 << 3))
    codes = codes.reshape(tiles[1], *_SPLIT[0][1:], *_SPLIT[1]).transpose(_ORDER)
    codes = codes.reshape(*tiles, -1, 8).astype(jnp.uint32)
    spread = sum((codes >> bit & 1) << _places(bit) for bit in range(4))
    code_words = jnp.sum(spread, -1, jnp.uint32)

    scales = scales.astype(jnp.float32)
    fields = jnp.where(jnp.isnan(scales), 0xFF, (scales * 2.0**118).view(jnp.uint32) >> 20)
    fields = fields.astype(jnp.uint8).reshape(tiles[1], TILE_OUTPUTS, tiles[0], CHUNKS, 4)
    scale_words = fields.transpose(2, 0, 3, 1, 4).reshape(*tiles, -1).view(jnp.uint32)
    return jnp.concatenate([code_words, scale_words], -1)


def unpack(tiles: jax.Array, outputs: int, inputs: int) -> tuple[jax.Array, jax.Array]:
    """Codes and scales with the same values as those that `pack` was given."""
    steps, groups, _ = tiles.shape
    words = tiles[..., : CHUNKS * CODE_WORDS, None]
    codes = jnp.asarray(sum((words >> _places(bit) & 1) << bit for bit in range(4)), jnp.uint8)
    codes = codes.reshape(steps, groups, CHUNKS, 4, 8, 4, 4, 2, 2, 2)
    codes = codes.transpose(np.argsort(_ORDER).tolist()).reshape(groups * TILE_OUTPUTS, -1)

    fields = tiles[..., CHUNKS * CODE_WORDS :].view(jnp.uint8)
    fields = fields.reshape(steps, groups, CHUNKS, TILE_OUTPUTS, 4).transpose(1, 3, 0, 2, 4)
    scales = (fields.astype(jnp.uint32) << 20 | 0x7000_0000).view(jnp.float32) * 2.0**-118
    scales = scales.astype(jnp.float8_e4m3fn).reshape(len(codes), -1)
    return codes[:outputs, :inputs], scales[:outputs, : -(-inputs // BLOCK)]


def _places(bit: int) -> np.ndarray:
    return (_BIT_PLACES[:, bit, None] + np.array([0, 16], np.uint32)).reshape(1, 1, 1, 8)


def decode(tile: Any, chunk: int, interpret: bool) -> jax.Array:
    """One chunk of a tile in shared memory, as bf16 `[64, 64]` in the wgmma layout."""
    from pallas_kernels.weight_only import fragments

    words = fragments.load_by_thread(tile, chunk * CODE_WORDS, 4)
    scales = fragments.load_by_row(tile, CHUNKS * CODE_WORDS + chunk * TILE_OUTPUTS)

    def field(x: jax.Array, mask: int) -> jax.Array:
        return x & np.uint32(mask * 0x1_0001)

    values: Sequence[jax.Array] = [
        field(words, 0x81C0),
        field(words << 3, 0x81C0),
        field(words << 6, 0x81C0),
        field(words << 1, 0x8000) | field(words >> 5, 0x0100) | field(words >> 4, 0x00C0),
    ]
    factors = [field(x, 0x0FF0) | np.uint32(0x7000_7000) for x in (scales << 4, scales >> 4)]
    scaled = fragments.scaled_plain if interpret else fragments.scaled
    return scaled(values, factors)
