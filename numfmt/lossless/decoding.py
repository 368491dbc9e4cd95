"""Lossless layouts back to bf16, whole or a few rows at a time. All of it runs under `jit`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.lossless import runs
from numfmt.lossless.layouts import GROWABLE, lanes_and_runs, leaf_types, matrix_shape
from numfmt.lossless.runs import RUN
from numfmt.quant.leaves import check_dtype, check_shape

if TYPE_CHECKING:
    from numfmt.lossless.array import Compressed


def check_leaves(c: Compressed) -> None:
    """Refuse a tensor whose leaves were cast, cut or reshaped since `compress` made them."""
    owner = f"this {c.layout} lossless tensor"
    types = leaf_types(c.layout, c._shape)
    for name, (dtype, _) in types.items():
        check_dtype(owner, name, getattr(c, name), dtype)
    for name, (_, shape) in types.items():
        leaf = getattr(c, name)
        if name in GROWABLE:
            shape = leaf.shape[-1:] if name == "_stream" else (c.capacity,)
        check_shape(owner, name, leaf, (*c._base.shape, *shape))


@jax.jit
def decoded(c: Compressed) -> jax.Array:
    """Return the values of a tensor, or of each tensor of a stack."""
    check_leaves(c)
    if c._base.shape:
        return lax.map(decoded, c)
    rows, columns = matrix_shape(c._shape)
    bits = c._plain
    if c.layout != "raw":
        bits = coded_bits(c, 0, rows)[:columns].T.astype(jnp.uint16).reshape(-1)
        bits = bits.at[c._positions].set(c._values, mode="drop", indices_are_sorted=True)
    bits = bits.reshape(c._shape)
    return (bits.T if c._transposed else bits).view(jnp.bfloat16)


def decompress_on_host(c: Compressed) -> np.ndarray:
    """One coded tensor, a few rows at a time, as `decompress` takes several times its size."""
    check_leaves(c)
    rows, columns = matrix_shape(c._shape)
    bits, count = np.empty((rows, columns), np.uint16), min(max(2**21 // columns, 1), rows)
    for start in (min(start, rows - count) for start in range(0, rows, count)):
        bits[start : start + count] = _rows(c, start, count)
    positions, values = np.asarray(c._positions), np.asarray(c._values)
    used = (positions >= 0) & (positions < bits.size)
    bits.reshape(-1)[positions[used]] = values[used]
    w = bits.reshape(c._shape).view(jnp.bfloat16)
    return w.T if c._transposed else w


@functools.partial(jax.jit, static_argnums=2)
def _rows(c: Compressed, start: Any, count: int) -> jax.Array:
    return coded_bits(c, start, count)[: c._shape[-1]].T.astype(jnp.uint16)


def coded_bits(c: Compressed, start: Any, count: int) -> jax.Array:
    """uint32 `[padded columns, count]`: bf16 patterns of some rows, without the side list."""
    plain, codes = fields(c, start, count)
    exponents = jnp.where(codes == 0, 0, codes + c._base.astype(jnp.uint32))
    return (plain & 0x80) << 8 | exponents << 7 | plain & 0x7F


def fields(c: Compressed, start: Any, count: int) -> tuple[jax.Array, jax.Array]:
    """Sign-and-mantissa bytes and exponent codes, both uint32 `[padded columns, count]`."""
    plain = _split(lax.dynamic_slice_in_dim(c._plain, start, count, 1), 8)
    assert c._codes is not None
    if c.layout == "fixed":
        return plain, _split(lax.dynamic_slice_in_dim(c._codes, start, count, 1), 4)
    found = runs.codes(*windows(c, start, count), (c._codes[0], c._codes[1]))
    # As two words of nibbles, the run is decoded twice rather than once for each of its codes.
    words = [sum(code << 4 * i for i, code in enumerate(half)) for half in (found[:8], found[8:])]
    return plain, _split(
        jnp.stack(lax.optimization_barrier(words), 2).swapaxes(0, 1).reshape(-1, count), 4
    )


def windows(c: Compressed, start: Any, count: int) -> tuple[jax.Array, jax.Array]:
    """The bits of each run, `[runs in a lane, lanes, count]`. Only finding the starts is serial."""
    stream, (lanes, lane_runs) = c._stream, lanes_and_runs(c._shape[-1])
    assert c._lengths is not None and stream is not None
    lengths = c._lengths.astype(jnp.uint32)
    starts = lengths.reshape(-1).cumsum().reshape(lengths.shape) - lengths

    def word_at(index: jax.Array) -> jax.Array:
        return stream.at[index].get(mode="clip", wrap_negative_indices=False)

    def next_run(carry: tuple, _: None) -> tuple[tuple, tuple]:
        """A run ends in its second or third word, so only two need fetching."""
        step, first = carry
        second, third = (word_at((step >> 4) + i) for i in (1, 2))
        bits = runs.window((first, second, third), step)
        after = step + runs.steps(*bits)
        return (after, jnp.where((after >> 4) - (step >> 4) == 1, second, third)), bits

    step = lax.dynamic_slice_in_dim(starts, start, count).T.reshape(-1)
    high, low = lax.scan(next_run, (step, word_at(step >> 4)), length=lane_runs)[1]
    return high.reshape(lane_runs, lanes, count), low.reshape(lane_runs, lanes, count)


def plain_at(c: Compressed, index: int) -> jax.Array:
    """`[lanes, runs in a lane, rows]` words that begin with the byte at `index` of each run."""
    words = c._plain.reshape(*lanes_and_runs(c._shape[-1]), RUN // 4, -1)[:, :, index // 4]
    return words << 24 - 8 * (index % 4)


def run_codes(c: Compressed) -> list[jax.Array]:
    """For each index in a run, its codes `[lanes, runs in a lane, rows]`."""
    assert c._codes is not None
    rows = c._plain.shape[-1]
    if c.layout == "tiered":
        high, low = (bits.swapaxes(0, 1) for bits in windows(c, 0, rows))
        return runs.codes(high, low, (c._codes[0], c._codes[1]))
    words = c._codes.reshape(*lanes_and_runs(c._shape[-1]), RUN // 8, rows)
    return [words[:, :, index // 8] >> 4 * (index % 8) & 15 for index in range(RUN)]


def _split(words: jax.Array, width: int) -> jax.Array:
    shifts = np.arange(0, 32, width, dtype=np.uint32)[None, :, None]
    return (words[:, None] >> shifts & (1 << width) - 1).reshape(-1, words.shape[-1])
