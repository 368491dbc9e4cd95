"""GGUF files: a header of typed keys and of tensors' places, and then the tensors.

The header is parsed here, and not by `gguf.GGUFReader`. That reader makes NumPy views for each
token and merge, and cannot skip them. It took 9.8 s on Qwen2's vocabulary, and this parser 0.55 s.
"""

import functools
import math
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints.containers.safetensors_file import Entry

# `struct`'s letter for each value type. The two that are left out have no fixed size.
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4


class Header(NamedTuple):
    """A file's keys and the list of its tensors.

    Attributes:
      places: each tensor's first byte in the file.
      types: the number of each key's type, and after it that of an array's items.
    """

    fields: dict[str, Any]
    entries: list[Entry]
    places: dict[str, int]
    types: dict[str, tuple[int, ...]]


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def header(path: Path) -> Header:
    status = path.stat()
    return _header(path, status.st_size, status.st_mtime_ns)


def tensors(path: Path, wanted: Any = lambda _: True) -> Iterator[tuple[Entry, np.ndarray]]:
    """An entry has the GGML type and the tensor's shape. A quantized one comes as rows of bytes."""
    found = header(path)
    with path.open("rb") as file:
        for entry in (entry for entry in found.entries if wanted(entry.name)):
            file.seek(found.places[entry.name])
            yield entry, entry.array(file.read(entry.size))


@functools.lru_cache(maxsize=2)
def _header(path: Path, size: int, _modified: int) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            found = _parsed(_Cursor(data), size)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path} as GGUF: {error}") from error
    if not isinstance(parts := found.fields.get("split.count", 1), int):
        raise ValueError(f"cannot read {path} as GGUF: its split.count is {parts!r}")
    if parts > 1:
        raise ValueError(f"{path} is one of {parts} parts; llama-gguf-split merges them")
    return found


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> bytes:
        self.need(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def need(self, size: int) -> None:
        if self.at + size > len(self.data):
            raise ValueError("it is truncated")

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def types(self) -> tuple[int, ...]:
        """Read a value's type. That of an array's items is also left for `value` to read."""
        if (kind := self.number("I")) != _ARRAY:
            return (kind,)
        self.need(4)
        return kind, *struct.unpack_from("<I", self.data, self.at)

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.take(self.number("Q")).decode(errors="surrogateescape")
        if kind != _ARRAY:
            raise ValueError(f"it has a value of the unknown type {kind}")
        kind, count = self.number("I"), self.number("Q")
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        self.need(8 * count)
        return [self.value(kind) for _ in range(count)]


def _parsed(cursor: _Cursor, size: int) -> Header:
    if cursor.take(4) != b"GGUF":
        raise ValueError("it does not start with GGUF")
    if (version := cursor.number("I")) % 2**16 == 0:
        raise ValueError("it is big-endian; gguf-convert-endian converts it")
    if version not in (2, 3):
        raise ValueError(f"it has version {version}, and 2 and 3 are read")
    tensor_count, field_count = cursor.number("Q"), cursor.number("Q")
    fields, types = {}, {}
    for _ in range(field_count):
        if (key := cursor.value(_STRING)) in fields:
            raise ValueError(f"it has two keys named {key}")
        types[key] = cursor.types()
        fields[key] = cursor.value(types[key][0])
    described = [(_entry(cursor), cursor.number("Q")) for _ in range(tensor_count)]
    alignment = fields.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() > 1:
        raise ValueError(f"its alignment is {alignment!r}, and not a power of two")
    places = _places(described, cursor.at + -cursor.at % alignment, alignment, size)
    return Header(fields, [entry for entry, _ in described], places, types)


def _places(
    described: list[tuple[Entry, int]], start: int, alignment: int, size: int
) -> dict[str, int]:
    """Check that the tensors follow each other from `start`, with only padding between them."""
    places, expected = {}, 0
    for entry, offset in sorted(described, key=lambda each: (each[1], each[0].size)):
        if entry.name in places:
            raise ValueError(f"it has two tensors named {entry.name}")
        if offset != expected:
            raise ValueError(f"the tensor {entry.name} has the offset {offset}, and not {expected}")
        if start + offset + entry.size > size:
            raise ValueError(f"it is truncated, at the tensor {entry.name}")
        places[entry.name] = start + offset
        expected += entry.size + -entry.size % alignment
    return places


def _entry(cursor: _Cursor) -> Entry:
    import gguf

    name, rank = cursor.value(_STRING), cursor.number("I")
    if rank > _MOST_AXES:
        raise ValueError(f"{name} has {rank} axes")
    shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
    if (number := cursor.number("I")) not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"{name} has the unknown type {number}")
    kind = gguf.GGMLQuantizationType(number)
    values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if math.prod(shape[-1:]) % values:
        raise ValueError(f"the rows of {name} are no multiple of {kind.name}'s {values} values")
    return Entry(name, kind.name, shape, math.prod(shape) // values * block_bytes)
