"""The operand layouts of the lossless kernels: `[input tiles, output tiles, words]` of uint32.

In each chunk of 64 inputs a thread holds a run of 16 neighbours from each of two outputs, so the
activations are reordered to match. Words are `[index, 128 threads]`. A tile holds:

- `bf16`: 16 words a chunk, which are the wgmma's registers.
- `fixed`: 8 words of signs and mantissas a chunk, then 4 words of exponent codes a chunk.
- Last, for `fixed`, a header: where each chunk's patches start and the last's end, two factors, and
  the first patches. A patch is `pattern << 16 | thread << 5 | register << 1 | half`. All of a
  matrix's patches are also in one list, since they do not fit in tiles of one size.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.weight_only.config import CHUNK_INPUTS, CHUNKS, TILE_INPUTS, TILE_OUTPUTS

THREADS, REGISTERS = 128, 16
PLAIN_WORDS = CHUNKS * 8 * THREADS
HEADER_WORDS = 32
BOUNDS, FACTORS, FIRST_PATCHES = 0, 5, 7  # places in the header


@dataclasses.dataclass(frozen=True)
class LosslessLayout:
    kind: Literal["bf16", "fixed"]
    factor = 1.0

    @property
    def header(self) -> int:
        return PLAIN_WORDS + PLAIN_WORDS // 2

    @property
    def tile_words(self) -> int:
        return 2 * PLAIN_WORDS if self.kind == "bf16" else self.header + HEADER_WORDS


def reordered(x: jax.Array) -> jax.Array:
    """Activations in the order of the wgmma's columns."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % CHUNK_INPUTS)])
    return x.reshape(len(x), -1, 4, 8, 2).swapaxes(2, 3).reshape(x.shape)


def pack_bf16(patterns: jax.Array) -> jax.Array:
    """Tiles from bf16 patterns `[N, K]`."""
    pairs = _registers(patterns)
    return pairs.reshape(*pairs.shape[:2], -1)


def pack_fixed(
    plain: Any, codes: Any, base: Any, positions: Any, patterns: Any
) -> tuple[jax.Array, jax.Array]:
    """Tiles and patches, from `[N, K]` sign-and-mantissa bytes and codes, and the side list."""
    pairs = _registers(codes)
    nibbles = sum(pairs[:, :, :, i::4] << 4 * i for i in range(4))
    header, patches = _header(plain.shape, base, positions, patterns)
    return _joined(_plain_words(plain), nibbles, header), patches


def _padded(matrix: jax.Array, width: int) -> jax.Array:
    return jnp.pad(matrix, [(0, -len(matrix) % TILE_OUTPUTS), (0, -matrix.shape[1] % width)])


def _registers(halves: jax.Array) -> jax.Array:
    """`[input tile, output tile, chunk, register, thread]`, with two values in each word."""
    halves = _padded(halves.astype(jnp.uint32), TILE_INPUTS)
    steps, groups = halves.shape[1] // TILE_INPUTS, len(halves) // TILE_OUTPUTS
    # output tile, warp, row half, quad | input tile, chunk, lane, pair in the run
    pairs = (halves[:, ::2] | halves[:, 1::2] << 16).reshape(groups, 4, 2, 8, steps, CHUNKS, 4, 8)
    return pairs.transpose(4, 0, 5, 7, 2, 1, 3, 6).reshape(
        steps, groups, CHUNKS, REGISTERS, THREADS
    )


def _plain_words(plain: jax.Array) -> jax.Array:
    """Two registers' signs and mantissas a word; the second's are rotated by a byte."""
    pairs = _registers((plain & 0x80).astype(jnp.uint32) << 8 | plain & 0x7F)
    return pairs[:, :, :, ::2] | pairs[:, :, :, 1::2] >> 8 | pairs[:, :, :, 1::2] << 24


def _joined(*parts: Any) -> jax.Array:
    return jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], -1)


def _header(shape: Any, base: Any, positions: Any, patterns: Any) -> tuple[Any, Any]:
    steps, groups = -(-shape[1] // TILE_INPUTS), -(-shape[0] // TILE_OUTPUTS)
    row, column = jnp.divmod(positions, shape[1])
    tile = column // TILE_INPUTS * groups + row // TILE_OUTPUTS
    chunk = tile * CHUNKS + column // CHUNK_INPUTS % CHUNKS
    chunk = jnp.where(row < shape[0], chunk, steps * groups * CHUNKS)  # the list's padding
    thread = row // 16 % 4 * 32 + row % 8 * 4 + column // 16 % 4
    register = column % 16 // 2 * 2 + row // 8 % 2
    place = (thread << 5 | register << 1 | column % 2).astype(jnp.uint32)
    chunk, patches = jax.lax.sort((chunk, patterns.astype(jnp.uint32) << 16 | place), num_keys=1)

    edges = CHUNKS * np.arange(steps * groups)[:, None] + np.arange(CHUNKS + 1)
    bounds = jnp.searchsorted(chunk, edges)
    first = patches.at[bounds[:, :1] + np.arange(HEADER_WORDS - FIRST_PATCHES)[None]].get(
        mode="clip"
    )
    # Codes decode as the exponent fields 1 to 15; `2^base` can take two bf16 factors.
    factors = (jnp.stack([base // 2, base - base // 2]).astype(jnp.uint32) + 127 << 7) * 0x1_0001
    constants = jnp.broadcast_to(factors, (len(bounds), 2))
    header = jnp.hstack([bounds.astype(jnp.uint32), constants, first])
    return header.reshape(steps, groups, HEADER_WORDS), patches


def unpack(layout: LosslessLayout, tiles: jax.Array, patches: jax.Array | None) -> jax.Array:
    """The bf16 patterns as uint32 `[N, K]`, both padded to whole tiles."""
    steps, groups, _ = tiles.shape
    pairs = (
        tiles if patches is None else _decoded(layout, tiles.reshape(steps * groups, -1), patches)
    )
    pairs = pairs.reshape(steps, groups, CHUNKS, 8, 2, 4, 8, 4).transpose(1, 5, 4, 6, 0, 2, 7, 3)
    return jnp.stack([pairs & 0xFFFF, pairs >> 16], -1).reshape(groups * TILE_OUTPUTS, -1)


def _decoded(layout: LosslessLayout, tiles: jax.Array, patches: jax.Array) -> jax.Array:
    """The registers of all tiles, flat."""
    plain, middle, header = jnp.split(tiles, [PLAIN_WORDS, layout.header], 1)
    plain = plain.reshape(-1, THREADS)
    plain = jnp.stack([plain, plain << 8 | plain >> 24], 1).reshape(-1) & np.uint32(0x807F_807F)
    words = middle.reshape(-1, THREADS)
    codes = jnp.stack([words >> 4 * i & 0xF_000F for i in range(4)], 1)
    base = (header[0, FACTORS : FACTORS + 2] >> 23).sum() - 2 * 127
    coded = codes + 0xF_000F >> 4 & 0x1_0001  # 1 in each half whose code is not 0
    pairs = plain | (codes + coded * base).reshape(-1) << 7

    ends = header[:, BOUNDS + 1 : BOUNDS + 1 + CHUNKS].reshape(-1)
    chunk = jnp.searchsorted(ends, jnp.arange(len(patches), dtype=jnp.uint32), side="right")
    place = ((patches >> 1 & 15) * THREADS + (patches >> 5 & 127)).astype(jnp.int32)
    patterns = patches >> 16 << 16 * (patches & 1)
    return pairs.at[chunk * REGISTERS * THREADS + place].add(patterns, mode="drop")
