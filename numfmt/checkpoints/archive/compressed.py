"""A safetensors file with its tensors coded losslessly.

The first record is the original header. Each tensor follows in pieces, and a piece is a JSON record
that names its `code`, and then that code's records:

- `raw`: the bytes.
- `archive` or `huffman`, with a `shape`: the parts that `lossless.archive` gives.
- `fixed` or `tiered`: each leaf that `Compressed` has in that layout, for the whole tensor.
"""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from numfmt.checkpoints.archive import records
from numfmt.checkpoints.containers import safetensors_file
from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.faults import interpreting, refuse_lfs_pointer
from numfmt.checkpoints.finite import is_finite
from numfmt.lossless import Compressed, archive, compress, decompress
from numfmt.lossless.array import padded
from numfmt.lossless.decoding import decompress_on_host
from numfmt.lossless.encoding import MOST_VALUES, outline
from numfmt.lossless.layouts import leaf_types

SUFFIX = ".nfz"
_RAW_BYTES, _EXPANDED_AT_ONCE = 2**23, 2**24
Piece = bytes | np.ndarray | Compressed


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == SUFFIX or records.is_signed(file)


def is_archived(entry: Entry) -> bool:
    return entry.dtype in safetensors_file.DTYPES and entry.dtype.startswith(("BF16", "F16", "F8"))


def compress_file(source: Path, file: BinaryIO, layout: str, on_bytes: Callable[..., None]) -> None:
    with source.open("rb") as original:
        header = safetensors_file.read_header(source, original)
        writer = records.Writer(file, 2 if layout == "archive" else 1)  # 2 has the `huffman` code
        writer.put(header)
        on_bytes(original.tell())
        for entry in safetensors_file.entries(header):
            w = entry.array(original.read(entry.size))
            if not is_finite(entry.name, w):
                warnings.warn(f"{entry.name} holds NaN or infinity, which is kept", stacklevel=2)
            for record in _encoded(entry, w, layout):
                writer.put(record)
            del w  # before the next is read
            on_bytes(entry.size)


def coded_size(entry: Entry, w: np.ndarray, layout: str) -> int:
    """The bytes of one tensor's records."""
    if _takes(layout, entry):
        if (form := outline(w, layout)).layout != "raw":
            return len(_described(form.layout)) + form.nbytes
        layout = "raw"
    return sum(map(len, _encoded(entry, w, layout)))


def _takes(layout: str, entry: Entry) -> bool:
    is_matrix = entry.dtype == "BF16" and len(entry.shape) > 1 and entry.size // 2 <= MOST_VALUES
    return is_matrix and layout in ("fixed", "tiered")


def _encoded(entry: Entry, w: np.ndarray, layout: Any) -> Iterator[Any]:
    """One tensor's records."""
    if layout == "archive" and is_archived(entry):
        for piece in archive.pieces(w):
            code, parts = archive.encode(piece)
            if sum(map(len, parts)) < piece.nbytes:
                yield from [_described(code, shape=piece.shape), *parts]
            else:
                yield from [_described("raw"), _bytes(piece)]
        return
    if _takes(layout, entry) and (c := compress(w, layout)).layout != "raw":
        yield _described(c.layout)
        yield from (_bytes(np.asarray(leaf)) for leaf in jax.tree.leaves(c))
        return
    for start in range(0, w.nbytes, _RAW_BYTES):
        yield from [_described("raw"), _bytes(w)[start : start + _RAW_BYTES]]


def _described(code: str, **details: Any) -> bytes:
    return json.dumps({"code": code, **details}).encode()


def decompress_file(source: Path, file: BinaryIO, on_bytes: Callable[..., None]) -> None:
    refuse_lfs_pointer(source)
    with source.open("rb") as coded, interpreting(source):
        reader = records.Reader(coded)
        file.write(header := reader.take())
        on_bytes(coded.tell())
        for entry in safetensors_file.entries(header):
            before = coded.tell()
            for piece in _pieces(reader, entry):
                file.write(_bytes(piece))
            on_bytes(coded.tell() - before)
        reader.finish()


def read_header(source: Path) -> bytes:
    with source.open("rb") as coded, interpreting(source):
        return records.Reader(coded).take()


def tensors(
    source: Path, wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[Entry, np.ndarray | Compressed]]:
    """Those in a layout that `matmul` takes stay in it."""
    with source.open("rb") as coded, interpreting(source):
        reader = records.Reader(coded)
        for entry in safetensors_file.entries(reader.take()):
            found = list(_pieces(reader, entry, skips := not wanted(entry.name)))
            if skips:
                continue
            if found and isinstance(found[0], Compressed):
                yield entry, found[0]
            else:
                yield entry, entry.array(b"".join(map(_bytes, found)))
        reader.finish()


def expanded(c: Compressed) -> np.ndarray:
    """As `decompress`, with lists padded to a few lengths, so that tensors share compilations."""
    if c.size > _EXPANDED_AT_ONCE and c.layout != "raw" and not c._base.shape:
        return decompress_on_host(c)
    return np.asarray(decompress(padded(c, lambda _, length: 4 ** -(-length.bit_length() // 2))))


def _bytes(piece: Piece) -> Any:
    dense = expanded(piece) if isinstance(piece, Compressed) else piece
    return dense.reshape(-1).view(np.uint8).data if isinstance(dense, np.ndarray) else dense


def _pieces(reader: records.Reader, entry: Entry, skips: bool = False) -> Iterator[Piece]:
    left = entry.size
    while left:
        description = json.loads(reader.take())
        code = description["code"]
        piece: Piece
        if code == "raw":
            size = len(piece := reader.take())
        elif code in ("archive", "huffman") and is_archived(entry):
            dtype = np.dtype(safetensors_file.DTYPES[entry.dtype])
            parts = [reader.take() for _ in range(archive.part_count(code, dtype))]
            shape = tuple(description["shape"])
            piece = b"" if skips else archive.decode(code, parts, shape, dtype)
            size = math.prod(shape) * dtype.itemsize
        elif code in ("fixed", "tiered") and entry.dtype == "BF16":
            piece, size = _laid_out(reader, code, entry.shape), entry.size
        else:
            raise ValueError(f"{entry.name} cannot have the code {code!r}")
        if size > left:
            raise ValueError(f"{entry.name} has more bytes than its shape allows")
        left -= size
        yield piece


def _laid_out(reader: records.Reader, layout: Any, shape: tuple[int, ...]) -> Compressed:
    leaves: dict[str, Any] = dict.fromkeys(field.name for field in dataclasses.fields(Compressed))
    for name, (dtype, leaf_shape) in leaf_types(layout, shape).items():
        leaves[name] = np.frombuffer(reader.take(), dtype).reshape(leaf_shape)
    if leaves["_positions"].shape != leaves["_values"].shape:
        raise ValueError("a side list's positions and values differ in number")
    static = {"layout": layout, "_shape": shape, "_transposed": False}
    return jax.device_put(Compressed(**leaves | static))
