"""GGUF files, which the `gguf` package parses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numfmt.checkpoints.headers import DTYPES, Entry


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def tensors(path: Path) -> Iterator[tuple[Entry, np.ndarray]]:
    """An entry has the GGML type and the tensor's shape. A quantized one comes as rows of bytes."""
    for tensor in _reader(path).tensors:
        shape, kind = tuple(reversed(tensor.shape.tolist())), tensor.tensor_type.name
        data = np.asarray(tensor.data)  # mapped, so only what is used is read
        entry = Entry(tensor.name, kind, shape, int(tensor.n_bytes))
        yield entry, entry.array(data) if kind in DTYPES else data


def _reader(path: Path) -> Any:
    import gguf

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # The library would go on with a short array, for as long as a damaged count says.
            if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError("it is truncated")
            return super()._get(offset, dtype, count, override_order)

        def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
            found = []
            for field in fields:
                try:
                    super()._build_tensors(start_offs, [field])
                except ValueError as error:
                    raise ValueError(f"{error}, at the tensor {field.name}") from error
                found += self.tensors
            self.tensors = found

    try:
        reader = Reader(path)
    except (ValueError, LookupError, OverflowError) as error:
        raise ValueError(f"cannot read {path} as GGUF: {error}") from error
    if reader.byte_order != "I":
        raise ValueError(f"{path} is big-endian; gguf-convert-endian converts it")
    count = reader.get_field("split.count")
    if count is not None and count.contents() > 1:
        raise ValueError(f"{path} is one of {count.contents()} parts; llama-gguf-split merges them")
    return reader
