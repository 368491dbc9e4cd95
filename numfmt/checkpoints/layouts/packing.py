"""Where each code of a matrix lies in a buffer."""

import dataclasses
from typing import Literal, NamedTuple, get_args

import numpy as np

Kind = Literal["bytes", "halves", "words", "interleaved"]
Shape = tuple[int, int]
_INTERLEAVED = np.array([0, 4, 1, 5, 2, 6, 3, 7])


class Places(NamedTuple):
    """Entry `(n, k)` of a matrix is field `rows[n] + columns[k]` of a buffer.

    Every layout has this form, so one gather reads it, whole or in part, and one scatter writes it.
    """

    rows: np.ndarray
    columns: np.ndarray

    def at(self, rows: np.ndarray, columns: np.ndarray) -> "Places":
        return Places(self.rows[rows], self.columns[columns])


@dataclasses.dataclass(frozen=True)
class Packing:
    """How an `[outputs, inputs]` matrix of 4- or 8-bit codes fills a buffer.

    Attributes:
      kind: `"bytes"`: neighbours share a byte, if they fit. `"halves"`: in each `span` codes, byte
        `j` holds codes `j` and `j + span / 2`. `"words"`: neighbours share a little-endian 32-bit
        word. `"interleaved"`: a word holds codes 0, 2, 4, 6, 1, 3, 5, 7.
      high_first: whether a byte or word fills from its highest bits.
      along: the axis whose codes are packed together.
      transposed: whether the buffer's last axis is the outputs.
      span: for `"halves"`.
    """

    kind: Kind = "bytes"
    _: dataclasses.KW_ONLY
    high_first: bool = False
    along: Literal["inputs", "outputs"] = "inputs"
    transposed: bool = False
    span: int = 32

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind) or self.along not in ("inputs", "outputs"):
            raise ValueError(
                f"a packing is one of {', '.join(get_args(Kind))}, along inputs or outputs; "
                f"not {self.kind!r} along {self.along!r}"
            )
        if self.span < 2 or self.span % 2:
            raise ValueError(f"a span is a positive even number, not {self.span}")

    @property
    def word_bytes(self) -> int:
        return 4 if self.kind in ("words", "interleaved") else 1

    def buffer_shape(self, shape: Shape, bits: int) -> Shape:
        """Counted in bytes or words, with a partial run padded."""
        axis, per_word = int(self.along == "inputs"), 8 * self.word_bytes // bits
        run = self.span if self.kind == "halves" else per_word
        sizes = list(shape)
        sizes[axis] = -(-shape[axis] // run) * run // per_word
        return sizes[self.transposed], sizes[not self.transposed]

    def matrix_shape(self, buffer_shape: Shape, bits: int) -> Shape:
        """The largest matrix that such a buffer holds."""
        sizes = [buffer_shape[self.transposed], buffer_shape[not self.transposed]]
        sizes[self.along == "inputs"] *= 8 * self.word_bytes // bits
        return sizes[0], sizes[1]

    def places(self, shape: Shape, bits: int) -> Places:
        """In fields of `bits` bits, of which a byte's lowest comes first."""
        axis, per_word = int(self.along == "inputs"), 8 * self.word_bytes // bits
        packed, other = np.arange(shape[axis]), np.arange(shape[1 - axis])
        if self.kind == "halves":
            start, (half, byte) = packed - packed % self.span, divmod(packed, self.span // 2)
            packed = start + 2 * byte + half % 2
        word, field = divmod(packed, per_word)
        if self.kind == "interleaved":
            field = _INTERLEAVED[field]
        if self.high_first:
            field = per_word - 1 - field
        stride = self.buffer_shape(shape, bits)[1]
        if bool(axis) == self.transposed:  # each word is in a row of its own
            packed, other = word * stride * per_word + field, other * per_word
        else:
            packed, other = word * per_word + field, other * stride * per_word
        return Places(other, packed) if axis else Places(packed, other)

    def summary(self, bits: int) -> str:
        kind = {
            "bytes": "pairs" if bits == 4 else "bytes",
            "halves": f"halves of {self.span}",
            "interleaved": "interleaved words",
        }.get(self.kind, self.kind)
        if kind != "bytes":
            kind += f" along {self.along}, {'high' if self.high_first else 'low'} first"
        return kind + ", transposed" * self.transposed


def fields_of(data: np.ndarray, bits: int) -> np.ndarray:
    """Flat bytes as one field each."""
    if bits == 8:
        return data
    wide = data.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def bytes_of(fields: np.ndarray, bits: int) -> np.ndarray:
    """Undo `fields_of`."""
    if bits == 8:
        return fields
    pairs = fields.view("<u2")
    return (pairs | pairs >> 4).astype(np.uint8)


def gather(fields: np.ndarray, places: Places) -> np.ndarray:
    rows, columns = places
    if _is_row_major(fields, places):
        return fields.reshape(len(rows), len(columns))
    matrix = np.empty((len(rows), len(columns)), fields.dtype)
    for part in _bands(places):
        fields.take(rows[part, None] + columns, out=matrix[part], mode="clip")
    return matrix


def scatter(fields: np.ndarray, places: Places, matrix: np.ndarray) -> None:
    if _is_row_major(fields, places):
        fields[:] = matrix.reshape(-1)
        return
    for part in _bands(places):
        fields[places.rows[part, None] + places.columns] = matrix[part]


def _is_row_major(fields: np.ndarray, places: Places) -> bool:
    height, width = map(len, places)
    return (
        fields.size == height * width
        and np.array_equal(places.columns, np.arange(width))
        and np.array_equal(places.rows, np.arange(height) * width)
    )


def _bands(places: Places) -> list[slice]:
    """Rows in groups whose indices stay in cache."""
    step = max(2**16 // max(len(places.columns), 1), 1)
    return [slice(start, start + step) for start in range(0, len(places.rows), step)]
