"""The `archive` code: floats entropy-coded for storage, a piece at a time.

A 16-bit float's magnitude is nearly its logarithm, so subtracting an offset for its row and one for
its column divides out their scales. The difference is rotated until the exponent and the top
mantissa bits fill the low byte, and each plane of bytes gets Huffman codes, as a Zstandard frame.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

MOST_VALUES = 2**22  # in a piece
# For bf16, 5 would save 0.01 bits, but longer codes in the high plane decode a third slower.
ROTATIONS = {"bfloat16": 4, "float16": 7}
_IN_CACHE = 2**17
_FEWEST_SHARING = 32  # values; an offset for fewer costs more than it saves
_CENTRE = 192  # most of a log-magnitude's spread lies below its mean


def pieces(w: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive matrices: whole rows where they fit."""
    flat = w.reshape(-1)
    columns = w.shape[-1] if w.ndim > 1 and 0 < w.shape[-1] <= MOST_VALUES else 1
    step = MOST_VALUES // columns * columns
    for start in range(0, flat.size, step):
        yield flat[start : start + step].reshape(-1, columns)


def encode(piece: np.ndarray) -> list[bytes]:
    """For a 16-bit float, its offsets and two planes; for an 8-bit one, its bytes."""
    if piece.itemsize == 1:
        return [_deflated(piece)]
    bits, rotation = piece.view(np.uint16), ROTATIONS[piece.dtype.name]
    offsets = _offsets((bits & 0x7FFF) >> rotation)
    by_row, by_column = _spread(offsets, piece.shape, rotation)
    rest = bits - by_row - by_column
    planes = rest >> rotation, rest >> rotation + 8 | rest << 8 - rotation
    stored = offsets.view(np.uint8).reshape(-1, 2).T
    return [_deflated(stored), *(_deflated(plane.astype(np.uint8)) for plane in planes)]


def decode(parts: Sequence[bytes], shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    rows, columns = shape
    if not (min(shape) > 0 and rows * columns <= MOST_VALUES):
        raise ValueError(f"a piece cannot have the shape {shape}")
    if dtype.itemsize == 1:
        return _inflated(parts[0], shape).view(dtype)
    rotation = ROTATIONS[dtype.name]
    stored = _inflated(parts[0], (2, 1 + sum(_offset_counts(shape))))
    by_row, by_column = _spread(stored.T.copy().view(np.uint16)[:, 0], shape, rotation)
    low, high = (_inflated(part, shape) for part in parts[1:])
    bits, step = np.empty(shape, np.uint16), max(1, _IN_CACHE // columns)
    # NumPy is twice as fast with whole operands as broadcast ones, and multiplying as shifting.
    tiled = np.tile(by_column, (min(step, rows), 1))
    for start in range(0, rows, step):
        block = slice(start, start + step)
        out, wide = bits[block], low[block].astype(np.uint16)
        out[...] = by_row[block]
        out += tiled[: len(out)]
        wide *= 1 << rotation
        out += wide
        wide[...] = high[block]
        out += wide >> 8 - rotation
        wide *= 1 << rotation + 8
        out += wide
    return bits.view(dtype)


def _offset_counts(shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = shape
    return rows * (columns >= _FEWEST_SHARING), columns * (rows >= _FEWEST_SHARING)


def _offsets(logs: np.ndarray) -> np.ndarray:
    """uint16: one for the piece, then those for rows, then those for columns."""
    nonzero = np.count_nonzero(logs)
    mean = logs.sum(dtype=np.uint64) / max(nonzero, 1)
    offsets: list[Any] = [[mean - _CENTRE]]
    for axis, count in zip((1, 0), _offset_counts(logs.shape), strict=True):
        # Offsets would scatter zeros, which otherwise share one short code.
        useful = count and nonzero > 0.99 * logs.size
        offsets.append(logs.mean(axis, np.float32) - mean if useful else np.zeros(count))
    # Biased, so that the high byte is nearly constant.
    return (np.rint(np.concatenate(offsets)) + 128).astype(np.int16).view(np.uint16)


def _spread(offsets: np.ndarray, shape: tuple[int, ...], rotation: int) -> tuple[np.ndarray, ...]:
    """`[rows, 1]` and `[columns]`, whose sum is each value's offset modulo 2^16."""
    whole, by_row, by_column = np.split(
        offsets - 128 << rotation, [1, 1 + _offset_counts(shape)[0]]
    )
    by_row = by_row if by_row.size else np.zeros(shape[0], np.uint16)
    by_column = by_column if by_column.size else np.zeros(shape[1], np.uint16)
    return by_row[:, None], whole + by_column


def _deflated(plane: np.ndarray) -> bytes:
    import zstandard  # here, so that `make gpu` runs on a machine without it

    # Matches are chance in such data, and cost more than literals, so look for as few as possible.
    huffman = zstandard.ZstdCompressionParameters(
        strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
    )
    return zstandard.ZstdCompressor(compression_params=huffman).compress(plane.tobytes())


def _inflated(frame: bytes, shape: tuple[int, int]) -> np.ndarray:
    import zstandard

    try:
        if (size := zstandard.frame_content_size(frame)) != shape[0] * shape[1]:
            raise ValueError(f"a frame of {size} bytes cannot have the shape {shape}")
        return np.frombuffer(zstandard.decompress(frame), np.uint8).reshape(shape)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error
