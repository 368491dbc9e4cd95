"""Where each bit lies in GGML's types that have offsets, sub-blocks, a table or a fifth bit."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numfmt.quant import QArray, Scheme, qarray
from numfmt.quant.scheme import GGML_SCHEMES


class Bits(NamedTuple):
    """`width` bits from bit `bit` of these `bytes` are bit `shift` and up of these `items`."""

    part: str
    items: slice
    bytes: slice
    bit: int
    width: int
    shift: int = 0


def _runs(part: str, start: int, count: int, width: int, run: int, shift: int = 0) -> list[Bits]:
    """`run` bytes hold as many items in their lowest bits, the next above those, and so on."""
    per_byte, found = 8 // width, []
    for index in range(count // run):
        first = start + index // per_byte * run
        places = slice(index * run, (index + 1) * run), slice(first, first + run)
        found.append(Bits(part, *places, index % per_byte * width, width, shift))
    return found


def _half(part: str, start: int) -> list[Bits]:
    return [Bits(part, slice(0, 1), slice(start + i, start + i + 1), 0, 8, 8 * i) for i in (0, 1)]


def _six_bits(start: int) -> list[Bits]:
    """Eight scales and eight offsets in twelve bytes."""
    found, last = [], slice(start + 8, start + 12)
    for index, part in enumerate(("scale", "offset")):
        own = slice(start + 4 * index, start + 4 * index + 4)
        found += [Bits(part, slice(0, 4), own, 0, 6), Bits(part, slice(4, 8), own, 6, 2, 4)]
        found.append(Bits(part, slice(4, 8), last, 4 * index, 4))
    return found


_D, _D_AND_MIN = _half("d", 0), _half("d", 0) + _half("min", 2)
# `d` and `min` are fp16. With sub-blocks, they multiply the integers `scale` and `offset`.
BLOCKS = {
    "Q4_1": _D_AND_MIN + _runs("codes", 4, 32, 4, 16),
    "Q5_0": _D + _runs("codes", 2, 32, 1, 1, 4) + _runs("codes", 6, 32, 4, 16),
    "Q5_1": _D_AND_MIN + _runs("codes", 4, 32, 1, 1, 4) + _runs("codes", 8, 32, 4, 16),
    "IQ4_NL": _D + _runs("codes", 2, 32, 4, 16),
    "IQ4_XS": _D
    + _runs("scale", 2, 8, 2, 1, 4)
    + _runs("scale", 4, 8, 4, 1)
    + _runs("codes", 8, 256, 4, 16),
    "Q2_K": [
        Bits("scale", slice(0, 16), slice(0, 16), 0, 4),
        Bits("offset", slice(0, 16), slice(0, 16), 4, 4),
        *_runs("codes", 16, 256, 2, 32),
        *_half("d", 80),
        *_half("min", 82),
    ],
    "Q3_K": [
        *_runs("codes", 0, 256, 1, 32, 2),
        *_runs("codes", 32, 256, 2, 32),
        *_runs("scale", 96, 16, 4, 8),
        *_runs("scale", 104, 16, 2, 4, 4),
        *_half("d", 108),
    ],
    "Q4_K": _D_AND_MIN + _six_bits(4) + _runs("codes", 16, 256, 4, 32),
    "Q5_K": _D_AND_MIN
    + _six_bits(4)
    + _runs("codes", 16, 256, 1, 32, 4)
    + _runs("codes", 48, 256, 4, 32),
    "Q6_K": [
        *_runs("codes", 0, 256, 4, 64),
        *_runs("codes", 128, 256, 2, 32, 4),
        *_runs("scale", 192, 16, 8, 16),
        *_half("d", 208),
    ],
}


def from_bytes(kind: str, rows: np.ndarray) -> QArray:
    """`rows` is `[..., bytes in a row]`."""
    scheme, pieces = GGML_SCHEMES[kind.lower()], BLOCKS[kind]
    blocks = rows.reshape(-1, max(each.bytes.stop for each in pieces))
    parts = {
        part: np.zeros((len(blocks), count), np.uint16 if part in ("d", "min") else np.uint8)
        for part, count in _counts(pieces).items()
    }
    for part, items, place, bit, width, shift in pieces:
        field = blocks[:, place] >> bit & 2**width - 1
        parts[part][:, items] |= field.astype(parts[part].dtype) << shift
    if "min" in parts and not scheme.nested:
        parts["min"] ^= 0x8000  # Q4_1 and Q5_1 add theirs
    leaves = {part: jnp.asarray(a.reshape(*rows.shape[:-1], -1)) for part, a in parts.items()}

    def terms(codes: str, factor: str) -> Any:
        half = leaves[factor].view(jnp.float16)
        return _assembled(leaves[codes], half, scheme.nested) if scheme.nested else half

    q = _assembled(leaves["codes"], terms("scale", "d"), scheme)
    return dataclasses.replace(q, _offset=terms("offset", "min")) if scheme.offsets else q


def to_bytes(kind: str, q: QArray) -> np.ndarray:
    pieces, parts = BLOCKS[kind], {"codes": np.asarray(q.codes)}
    for leaf, codes, factor in (q._scale, "scale", "d"), (q._offset, "offset", "min"):
        if isinstance(leaf, QArray):
            parts[codes], leaf = np.asarray(leaf.codes), leaf._scale
        if leaf is not None:
            parts[factor] = np.asarray(leaf).view(np.uint16)
    if "min" in parts and not q.scheme.nested:
        parts["min"] = parts["min"] ^ 0x8000
    parts = {part: parts[part].reshape(-1, count) for part, count in _counts(pieces).items()}
    blocks = np.zeros((len(parts["d"]), max(each.bytes.stop for each in pieces)), np.uint8)
    for part, items, place, bit, width, shift in pieces:
        blocks[:, place] |= (parts[part][:, items] >> shift & 2**width - 1).astype(np.uint8) << bit
    return blocks.reshape(*q.shape[:-1], -1)


def _counts(pieces: list[Bits]) -> dict[str, int]:
    return {each.part: each.items.stop for each in sorted(pieces, key=lambda each: each.items.stop)}


def _assembled(codes: Any, scale: Any, scheme: Scheme) -> QArray:
    return qarray.assemble(codes, scale, None, None, scheme, (-1,))
