"""From a lossless tile in shared memory to the left operands of its four products."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.threads import THREADS, thread_index, thread_zeros
from pallas_kernels.weight_only.config import CHUNKS
from pallas_kernels.weight_only.fragments import Plain, Ptx, load_by_thread
from pallas_kernels.weight_only.lossless_layout import (
    BOUNDS,
    FACTORS,
    FIRST_PATCHES,
    HEADER_WORDS,
    PLAIN_WORDS,
    REGISTERS,
    LosslessLayout,
)


def operands(
    layout: LosslessLayout, tile: Any, patches: Any, interpret: bool
) -> Iterator[jax.Array]:
    """Each chunk as bf16 `[64, 64]`. `patches` is in global memory."""
    ops = Plain if interpret else Ptx

    def load(index: int) -> jax.Array:
        return load_by_thread(tile, index * THREADS, 1)

    if layout.kind == "bf16":
        for chunk in range(CHUNKS):
            yield ops.assemble([load(chunk * REGISTERS + i) for i in range(REGISTERS)], [])
        return

    header = tile.shape[0] - HEADER_WORDS  # a copy may have left a gap before it
    factors = [_everywhere(tile, header + FACTORS + index, ops) for index in range(2)]
    for chunk, codes in enumerate(_exponents(load)):
        plain = [load(8 * chunk + index) for index in range(8)]
        plain = [word for w in plain for word in (w, w << 8 | w >> 24)]
        pairs = [a & np.uint32(0x807F_807F) | b for a, b in zip(plain, codes, strict=True)]
        for factor in factors:
            pairs = [ops.pairwise("mul", pair, factor) for pair in pairs]
        yield ops.assemble(_patched(pairs, tile, header, chunk, patches), [])


def _exponents(load: Any) -> Iterator[list[jax.Array]]:
    """For each chunk, each register's two codes in the exponent fields."""
    for chunk in range(CHUNKS):
        words = (load(PLAIN_WORDS // THREADS + 4 * chunk + index) for index in range(4))
        yield [x & np.uint32(0x0780_0780) for w in words for x in (w << 7, w << 3, w >> 1, w >> 5)]


def _everywhere(tile: Any, place: int, ops: Any) -> jax.Array:
    """One word of the tile, in every thread."""
    return ops.look_up(tile, thread_zeros() + place)


def _patched(pairs: list, tile: Any, header: int, chunk: int, patches: Any) -> list[jax.Array]:
    """Set the values that no code fits. Until now they are +0."""
    first, start, end = (tile[header + BOUNDS + i].astype(jnp.int32) for i in (0, chunk, chunk + 1))
    own = thread_index() * REGISTERS

    def patch(index: jax.Array, pairs: list[jax.Array]) -> list[jax.Array]:
        place = FIRST_PATCHES + index - first
        entry = lax.cond(place < HEADER_WORDS, lambda: tile[header + place], lambda: patches[index])
        pattern, register = entry >> 16 << 16 * (entry & 1), (entry >> 1 & 0x7FF) - own
        return [jnp.where(register == i, pair | pattern, pair) for i, pair in enumerate(pairs)]

    return lax.fori_loop(start, end, patch, pairs)
