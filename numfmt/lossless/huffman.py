"""Canonical Huffman codes for bytes, in chunks that decode independently.

A coded plane is three parts: each symbol's code length, or 0, in a byte; each chunk's length in
bits, as a uint16; and the codes, highest bits first, followed by eight bytes of zeros.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CHUNK = 4096  # symbols
LONGEST = 12  # bits
_ALPHABET = 256
_TOGETHER = 64  # chunks


def encode(symbols: np.ndarray) -> bytes:
    """For a flat uint8 array."""
    lengths = _code_lengths(np.bincount(symbols, minlength=_ALPHABET))
    order, spans = _canonical(lengths)
    table = np.zeros(_ALPHABET, np.uint64)
    table[order] = (spans.cumsum() - spans) // spans
    padding = 0, -len(symbols) % CHUNK
    codes, widths = np.pad(table[symbols], padding), np.pad(lengths[symbols], padding)
    for _ in range(2):  # four codes fit one word
        codes, widths = codes[::2] << widths[1::2] | codes[1::2], widths[::2] + widths[1::2]
    ends = widths.cumsum(dtype=np.uint64)
    words, used = np.zeros(int(ends[-1]) // 64 + 2, np.uint64), (ends % 64).astype(np.uint8)
    np.add.at(words, ends // 64, codes << 1 << 63 - used)
    np.add.at(words, np.maximum(ends // 64, 1) - 1, codes >> used)
    stream = words.astype(">u8").tobytes()[: -(-int(ends[-1]) // 8) + 8]
    chunks = widths.reshape(-1, CHUNK // 4).sum(1, dtype="<u2")
    return lengths.tobytes() + chunks.tobytes() + stream


def size(counts: np.ndarray) -> int:
    """The bits that the codes of symbols with these counts take."""
    return int(counts @ _code_lengths(counts))


def check(record: bytes, count: int) -> None:
    """A `ValueError` unless the parts of a record of `count` symbols fit together."""
    chunks = -(-count // CHUNK)
    bits = sum(np.frombuffer(record, "<u2", chunks, _ALPHABET).tolist())
    lengths = record[:_ALPHABET].replace(b"\0", b"")
    whole = (
        max(lengths, default=0) <= LONGEST and sum(2**LONGEST >> n for n in lengths) == 2**LONGEST
    )
    if not whole or len(record) != _ALPHABET + 2 * chunks + -(-bits // 8) + 8:
        raise ValueError("a Huffman code does not fit its stream")


def decode(record: bytes, count: int) -> np.ndarray:
    """Of a checked record, in JAX."""
    chunks, lengths = -(-count // CHUNK), np.frombuffer(record, np.uint8, _ALPHABET)
    sizes, (order, spans) = np.frombuffer(record, "<u2", chunks, _ALPHABET), _canonical(lengths)
    starts, room = sizes.cumsum(dtype=np.uint32) - sizes, _TOGETHER * CHUNK * LONGEST // 32 + 2
    table = (order.astype(np.uint32) << 8 | lengths[order]).repeat(spans)
    parts = []
    for first in range(0, chunks, _TOGETHER):  # in equal batches, which share a compilation
        own, skipped = starts[first : first + _TOGETHER], int(starts[first]) // 8
        data = bytes(memoryview(record)[_ALPHABET + 2 * chunks + skipped :][: 4 * room]).ljust(
            4 * room, b"\0"
        )
        places = np.pad(own - 8 * skipped, (0, _TOGETHER - len(own)))
        parts.append(_decode(table, places, np.frombuffer(data, ">u4").astype(np.uint32)))
    return np.concatenate(parts).reshape(-1)[:count]


@jax.jit
def _decode(table: jax.Array, starts: jax.Array, words: jax.Array) -> jax.Array:
    """`table` has the symbol and the length of the code that begins each 12 bits."""

    def at(array: jax.Array, index: jax.Array) -> jax.Array:
        return array.at[index].get(mode="clip", wrap_negative_indices=False)

    def two_symbols(place: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        shift = place % 32
        bits = at(words, place // 32) << shift | at(words, place // 32 + 1) >> 1 >> 31 - shift
        first = at(table, bits >> 32 - LONGEST)
        second = at(table, bits << (first & 255) >> 32 - LONGEST)
        return place + (first + second & 255), (first >> 8 | second & 0xFF00).astype(jnp.uint16)

    return lax.scan(two_symbols, starts, length=CHUNK // 2)[1].T.view(jnp.uint8)


def _canonical(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The symbols in the order of their codes, and how many 12-bit patterns each code begins."""
    order = lengths.argsort(kind="stable")[_ALPHABET - np.count_nonzero(lengths) :]
    return order.astype(np.uint8), 2**LONGEST >> lengths[order].astype(np.int64)


def _code_lengths(counts: np.ndarray) -> np.ndarray:
    """The best of at most 12 bits, by package-merge (Larmore and Hirschberg, 1990)."""
    if np.count_nonzero(counts) < 2:  # a code needs two symbols
        counts = counts + (np.arange(_ALPHABET) < 2)
    used = np.flatnonzero(counts)
    # A row is a package: its weight, and how often it holds each symbol.
    leaves = np.column_stack([counts[used], np.eye(len(used), dtype=np.int64)])
    packages = leaves[:0]
    for _ in range(LONGEST):
        merged = np.concatenate([leaves, packages])
        merged = merged[merged[:, 0].argsort(kind="stable")]
        packages = merged[:-1:2] + merged[1::2]
    lengths = np.zeros(_ALPHABET, np.uint8)
    lengths[used] = merged[: 2 * len(used) - 2, 1:].sum(0)
    return lengths
