"""The operand layouts: `[input tiles, output tiles, words]` of uint32.

A tile covers 64 outputs and 256 inputs. It holds four chunks of codes and then the terms.

- Codes. Word `4 * thread + block` of a plane holds weights that this thread gives to the wgmma for
  that block of 16 inputs, so activations keep their order. There are eight such weights, in one
  plane for 4-bit codes and two for 8-bit codes. `_FIELDS` says where their bits lie.
- Terms, as `[words, 64 outputs]`. For NVFP4 and MXFP4 they are the scales, a byte each. For INT4 a
  word is a 16-bit scale under the bf16 of `128 + zero point`, and for NF4 a float32 scale. FP8
  and INT8 have none.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.weight_only.config import CHUNK_INPUTS, CHUNKS, TILE_INPUTS, TILE_OUTPUTS

Kind = Literal["nvfp4", "mxfp4", "int4", "fp8", "int8", "nf4"]
PLANE_WORDS = TILE_OUTPUTS * CHUNK_INPUTS // 8
FLOAT_KINDS: tuple[Kind, ...] = "nvfp4", "mxfp4", "fp8"  # each has a table decoder too
_NF4 = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, -0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], jnp.bfloat16)  # fmt: skip
# NF4's codes are renumbered, so that entries 8 apart agree in the high bit of each of their bytes.
_NF4_ORDER = np.argsort(_NF4.view(np.uint16) & 0x8080, kind="stable").reshape(8, 2).T.ravel()
NF4_ENTRIES = _NF4[_NF4_ORDER]


def _in_both_halves(*places: int) -> list[int]:
    return [place + half for place in places for half in (0, 16)]


# For each field of a code, from the lowest: its width, and its place for each of the eight weights.
_FIELDS = {
    # A shift and a mask make each half word a bf16 equal to `value * 2^-126`.
    "spread": [
        (2, _in_both_halves(6, 3, 0, 10)),
        (1, _in_both_halves(8, 5, 2, 13)),
        (1, _in_both_halves(15, 12, 9, 14)),
    ],
    # Magnitudes are the selectors of a byte permutation, and signs lie over its result.
    "selectors": [(3, list(range(0, 32, 4))), (1, [7, 15, 23, 31, 3, 11, 19, 27])],
    "nibbles": [(4, _in_both_halves(0, 4, 8, 12))],
    "indices": [(4, list(range(0, 32, 4)))],
    "bytes": [(8, list(range(0, 64, 8)))],
    "alternate bytes": [(8, _in_both_halves(0, 8, 32, 40))],
}
# output tile, warp, row half, quad | input tile, chunk, block, column half, lane, pair
_SPLIT = (4, 2, 8), (CHUNKS, 4, 2, 4, 2)
# input tile, output tile, chunk, warp, quad, lane, block | column half, row half, pair
_ORDER = (4, 0, 5, 1, 3, 8, 6, 7, 2, 9)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A type of weight, and which of its decoders the bits are arranged for.

    Attributes:
      kind: the type. `fp8` is E4M3.
      lookup: tables rather than arithmetic or the hardware's conversion.
      int4_group: inputs that share an INT4 scale: 32, 64 or 128.
      float16_scales: whether INT4 scales are float16 rather than bf16.
    """

    kind: Kind
    lookup: bool = False
    int4_group: int = 128
    float16_scales: bool = False

    @property
    def planes(self) -> int:
        return 2 if self.kind in ("fp8", "int8") else 1

    @property
    def group(self) -> int | None:
        """Inputs that share a term."""
        return {"nvfp4": 16, "mxfp4": 32, "int4": self.int4_group, "nf4": 64}.get(self.kind)

    @property
    def code_words(self) -> int:
        return CHUNKS * self.planes * PLANE_WORDS

    @property
    def tile_words(self) -> int:
        terms = 0 if self.group is None else TILE_OUTPUTS * TILE_INPUTS // self.group
        return self.code_words + terms // (1 if self.has_word_terms else 4)

    @property
    def has_word_terms(self) -> bool:
        return self.kind in ("int4", "nf4")

    @property
    def has_shifted_scales(self) -> bool:
        """Whether a scale byte is bits 4 to 11 of the bf16 `scale * 2^118`, rather than E4M3.

        The other bits are fixed, and signs and zeros are folded into the codes. One multiplication
        then gives `value * scale * 2^-8` exactly.
        """
        return self.kind == "nvfp4" and not self.lookup

    @property
    def factor(self) -> float:
        """What decoded weights must still be multiplied by."""
        return 2.0**8 if self.has_shifted_scales else 1.0

    @property
    def _fields(self) -> list[tuple[int, list[int]]]:
        names = {"int4": "nibbles", "nf4": "indices", "fp8": "bytes", "int8": "alternate bytes"}
        return _FIELDS[names.get(self.kind, "selectors" if self.lookup else "spread")]


def pack(layout: Layout, codes: jax.Array, terms: jax.Array | None) -> jax.Array:
    """Tiles from unpacked uint8 codes `[N, K]`, and terms `[N, ceil(K / group)]`."""
    if layout.kind == "nf4":
        codes = jnp.asarray(np.argsort(_NF4_ORDER), jnp.uint8)[codes]
    padding = -len(codes) % TILE_OUTPUTS, -codes.shape[1] % TILE_INPUTS
    codes = jnp.pad(codes, [(0, amount) for amount in padding])
    steps, groups = codes.shape[1] // TILE_INPUTS, len(codes) // TILE_OUTPUTS
    term_words = jnp.zeros((steps, groups, 0), jnp.uint32)
    if terms is not None and layout.group is not None:
        missing = codes.shape[1] // layout.group - terms.shape[1]
        terms = jnp.pad(terms, [(0, padding[0]), (0, missing)])
        if layout.has_shifted_scales:
            codes, terms = _with_shifted_scales(codes, terms)
        term_words = terms.view(jnp.uint32).reshape(groups, TILE_OUTPUTS, steps, -1)
        term_words = term_words.transpose(2, 0, 3, 1).reshape(steps, groups, -1)

    codes = codes.reshape(groups, *_SPLIT[0], steps, *_SPLIT[1]).transpose(_ORDER)
    codes = codes.reshape(steps, groups, CHUNKS, PLANE_WORDS, layout.planes, -1).astype(jnp.uint32)
    fields = ((codes >> low & mask) << places for low, mask, places in _moves(layout))
    words = jnp.sum(sum(fields), -1, jnp.uint32).mT.reshape(steps, groups, -1)
    return jnp.concatenate([words, term_words], -1)


def unpack(
    layout: Layout, tiles: jax.Array, outputs: int, inputs: int
) -> tuple[jax.Array, jax.Array | None]:
    """Codes and terms with the same values as those that `pack` was given."""
    steps, groups, _ = tiles.shape
    words = tiles[..., : layout.code_words].reshape(steps, groups, CHUNKS, layout.planes, -1)
    fields = ((words.mT[..., None] >> places & mask) << low for low, mask, places in _moves(layout))
    codes = jnp.asarray(sum(fields), jnp.uint8).reshape(steps, groups, CHUNKS, 4, 8, 4, 4, 2, 2, 2)
    codes = codes.transpose(np.argsort(_ORDER).tolist()).reshape(groups * TILE_OUTPUTS, -1)
    if layout.kind == "nf4":
        codes = jnp.asarray(_NF4_ORDER, jnp.uint8)[codes]
    if layout.group is None:
        return codes[:outputs, :inputs], None

    terms = tiles[..., layout.code_words :].reshape(steps, groups, -1, TILE_OUTPUTS)
    terms = terms.transpose(1, 3, 0, 2).reshape(len(codes), -1)
    terms = terms if layout.has_word_terms else terms.view(jnp.uint8)
    if layout.has_shifted_scales:
        scales = (terms.astype(jnp.uint32) << 20 | 0x7000_0000).view(jnp.float32) * 2.0**-118
        terms = scales.astype(jnp.float8_e4m3fn).view(jnp.uint8)
    return codes[:outputs, :inputs], terms[:outputs, : -(-inputs // layout.group)]


def _moves(layout: Layout) -> list[tuple[int, int, np.ndarray]]:
    """Each field's lowest bit in a code, its mask, and its places in the words of each plane."""
    moves, low = [], 0
    for width, places in layout._fields:
        shifts = np.array(places, np.uint32).reshape(1, 1, 1, 1, layout.planes, -1) % 32
        moves.append((low, (1 << width) - 1, shifts))
        low += width
    return moves


def _with_shifted_scales(codes: jax.Array, scale_bytes: jax.Array) -> tuple[jax.Array, jax.Array]:
    each = jnp.repeat(scale_bytes, 16, axis=1)
    scales = scale_bytes.view(jnp.float8_e4m3fn).astype(jnp.float32)
    shifted = jnp.where(jnp.isnan(scales), 0xFF, (scales * 2.0**118).view(jnp.uint32) >> 20)
    return jnp.where(each & 0x7F == 0, 0, codes ^ (each >> 7 << 3)), shifted.astype(jnp.uint8)
