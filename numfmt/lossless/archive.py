"""The `archive` layout: floats entropy-coded for storage, a piece at a time.

A 16-bit float's magnitude is nearly its logarithm, so subtracting an offset for its row and one for
its column divides out their scales. What is left has one of two codes:

- `archive`: it is rotated until the exponent and the top mantissa bits fill the low byte, and each
  plane of bytes is a Zstandard frame. This suits any data.
- `huffman`, for bf16: bits 6 to 13 get a Huffman code, the sign and the low six are kept raw, and
  the few values with bit 14 are listed. This decodes several times as fast. A chunk's raw bits take
  seven eighths of a byte each: the last eighth of its values lie in the top bits of the others.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numfmt.lossless import huffman
from numfmt.lossless.huffman import CHUNK
from numfmt.native import library

MOST_VALUES = 2**22  # in a piece
ROTATIONS = {"bfloat16": 4, "float16": 7}
_IN_CACHE = 2**17
_FEWEST_SHARING = 32  # values; an offset for fewer costs more than it saves
_CENTRE = 192  # most of a log-magnitude's spread lies below its mean
_RAISED = (_CENTRE << 6) - (_CENTRE << 4)  # moves the mean to the same symbol in the `huffman` code
_WORTH_THE_SPEED = 1.002  # times the size


def pieces(w: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive matrices: whole rows where they fit."""
    flat = w.reshape(-1)
    columns = w.shape[-1] if w.ndim > 1 and 0 < w.shape[-1] <= MOST_VALUES else 1
    step = MOST_VALUES // columns * columns
    for start in range(0, flat.size, step):
        yield flat[start : start + step].reshape(-1, columns)


def part_count(code: str, dtype: np.dtype) -> int:
    return 4 if code == "huffman" else 1 if dtype.itemsize == 1 else 3


def encode(piece: np.ndarray) -> tuple[str, list[bytes]]:
    """The code that suits a piece, and its parts: for a 16-bit float, the offsets come first."""
    if piece.itemsize == 1:
        return "archive", [_deflated(piece)]
    bits, rotation = piece.view(np.uint16), ROTATIONS[piece.dtype.name]
    offsets = _offsets((bits & 0x7FFF) >> rotation)
    by_row, by_column = _spread(offsets, piece.shape, rotation)
    rest = bits - by_row - by_column
    planes = rest >> rotation, rest >> rotation + 8 | rest << 8 - rotation
    general = [_deflated(plane.astype(np.uint8)) for plane in planes]
    if piece.dtype.name == "bfloat16":
        shift = _best_shift(rest := rest.reshape(-1) + _RAISED)
        fast = _huffman_parts(rest - (shift << rotation))
        if sum(map(len, fast)) <= _WORTH_THE_SPEED * sum(map(len, general)):
            offsets[0] += shift
            return "huffman", [_stored(offsets), *fast]
    return "archive", [_stored(offsets), *general]


def decode(
    code: str, parts: Sequence[bytes], shape: tuple[int, int], dtype: np.dtype
) -> np.ndarray:
    rows, columns = shape
    if not (min(shape) > 0 and rows * columns <= MOST_VALUES):
        raise ValueError(f"a piece cannot have the shape {shape}")
    if code == "huffman" and dtype.name != "bfloat16":
        raise ValueError(f"{dtype} cannot have the code {code!r}")
    if dtype.itemsize == 1:
        return _inflated(parts[0], shape).view(dtype)
    rotation = ROTATIONS[dtype.name]
    stored = _inflated(parts[0], (2, 1 + sum(_offset_counts(shape))))
    if code == "huffman":
        return _from_huffman(stored, parts[1:], shape).view(dtype)
    by_row, by_column = _spread(_offsets_in(stored), shape, rotation)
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


def _stored(offsets: np.ndarray) -> bytes:
    return _deflated(offsets.view(np.uint8).reshape(-1, 2).T)


def _offsets_in(planes: np.ndarray) -> np.ndarray:
    return planes.T.copy().view(np.uint16)[:, 0]


def _best_shift(rest: np.ndarray) -> int:
    """In quarters of a symbol: where their edges fall decides how well whole bits fit them."""
    counts = np.bincount(rest >> 4 & 1023, minlength=1024)
    return min(
        range(4), key=lambda shift: huffman.size(np.roll(counts, -shift).reshape(-1, 4).sum(1))
    )


def _huffman_parts(rest: np.ndarray) -> list[bytes]:
    sevens = np.pad((rest & 63 | rest >> 9 & 64).astype(np.uint8), (0, -len(rest) % 8))
    raw = []
    for chunks in _by_chunk(sevens, 8):
        top = np.unpackbits(chunks[:, 7:], 1, 7, "little")
        raw.append((chunks[:, :7] | top << 7).tobytes())
    listed = np.flatnonzero(rest & 1 << 14).astype("<u4")
    return [huffman.encode((rest >> 6).astype(np.uint8)), b"".join(raw), listed.tobytes()]


def _from_huffman(
    offsets: np.ndarray, parts: Sequence[bytes], shape: tuple[int, int]
) -> np.ndarray:
    (coded, raw, listed), bits = parts, np.empty(shape, np.uint16)
    huffman.check(coded, bits.size)
    if len(raw) != 7 * -(-bits.size // 8):
        raise ValueError(f"{len(raw)} bytes of raw bits cannot have the shape {shape}")
    if library.why_not(warn=True) is None:
        settings = _offset_counts(shape)[0], _RAISED
        library.call_on_host("unarchive", [coded, raw, offsets, bits], settings)
    else:
        folded = _by_chunk(np.frombuffer(raw, np.uint8), 7)
        eighths = (np.hstack([each, np.packbits(each >> 7, 1, "little")]) for each in folded)
        sevens = np.concatenate([each.reshape(-1) for each in eighths])[: bits.size].astype(
            np.uint16
        )
        rest = (
            huffman.decode(coded, bits.size).astype(np.uint16) << 6
            | sevens & 63
            | (sevens & 64) << 9
        )
        bits = sum(
            _spread(_offsets_in(offsets), shape, ROTATIONS["bfloat16"]),
            rest.reshape(shape) - _RAISED,
        )
    if listed:
        if (places := np.frombuffer(listed, "<u4")).max() >= bits.size:
            raise ValueError(f"a listed value lies outside the shape {shape}")
        bits.reshape(-1)[places] += 1 << 14
    return bits


def _by_chunk(data: np.ndarray, eighths: int) -> list[np.ndarray]:
    """`[chunks, eighths, length]` for the whole chunks, and for the short last one."""
    whole, last = np.split(data, [len(data) - len(data) % (eighths * CHUNK // 8)])
    return [whole.reshape(-1, eighths, CHUNK // 8), last.reshape(1, eighths, len(last) // eighths)]


def _offset_counts(shape: tuple[int, ...]) -> tuple[int, int]:
    rows, columns = shape
    return rows * (columns >= _FEWEST_SHARING), columns * (rows >= _FEWEST_SHARING)


def _offsets(logs: np.ndarray) -> np.ndarray:
    """uint16: one for the piece, then those for rows, then those for columns."""
    nonzero = int(np.count_nonzero(logs))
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
