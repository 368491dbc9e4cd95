"""Safetensors files, whose header says what each of the bytes after it is."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from numfmt.checkpoints.faults import refuse_lfs_pointer

DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": np.complex64,
    **{f"F{8 * size}": f"f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}
_LONGEST_HEADER = 10**8  # the library's limit


class Entry(NamedTuple):
    """One tensor, which takes `size` bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int

    def array(self, data: Any) -> np.ndarray:
        """A type narrower than a byte comes as its packed bytes."""
        if self.dtype not in DTYPES:
            return np.frombuffer(data, np.uint8).reshape(*self.shape[:-1], -1)
        return np.frombuffer(data, DTYPES[self.dtype]).reshape(self.shape)


def read_header(path: Path, file: BinaryIO) -> bytes:
    """With its length prefix. The library checks that the tensors fill the rest of the file."""
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, "numpy"):
            prefix = file.read(8)
    except SafetensorError as error:
        raise ValueError(f"cannot read {path} as safetensors: {_cut(file) or error}") from error
    return prefix + file.read(int.from_bytes(prefix, "little"))


def _cut(file: BinaryIO) -> str | None:
    """Where the file ends, if it ends early."""
    prefix = file.read(8)
    length, size = int.from_bytes(prefix, "little"), os.fstat(file.fileno()).st_size
    if file.peek(1)[:1] != b"{" or length > _LONGEST_HEADER:  # type: ignore[attr-defined]
        return None
    if 8 + length > size:
        return "it is truncated, in its header"
    with contextlib.suppress(ValueError, LookupError, TypeError):
        end = 8 + length
        for entry in entries(prefix + file.read(length)):
            if (end := end + entry.size) > size:
                return f"it is truncated, at the tensor {entry.name}"
    return None


def metadata(header: bytes) -> dict[str, str]:
    return json.loads(header[8:]).get("__metadata__") or {}


def entries(header: bytes) -> list[Entry]:
    """In the order of their bytes."""
    described = json.loads(header[8:])
    described.pop("__metadata__", None)
    found = []
    for name, each in sorted(described.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = each["data_offsets"]
        entry = Entry(name, each["dtype"], tuple(each["shape"]), end - start)
        itemsize = entry.dtype in DTYPES and np.dtype(DTYPES[entry.dtype]).itemsize
        if itemsize and entry.size != itemsize * math.prod(entry.shape):
            raise ValueError(f"{name} has {entry.size} bytes, which its shape contradicts")
        found.append(entry)
    return found


def write(path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library's file is for its owner alone
    try:
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        save_file(contiguous, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(mode)
