"""The frame of a compressed file: a signature, a version, and checksummed records.

A record is its length as a uint64, a CRC-32 as a uint32, and its bytes. Each CRC continues the one
before, so records cannot be dropped or reordered either.
"""

import os
import struct
from typing import Any, BinaryIO

VERSIONS = 1, 2
_SIGNATURE = b"\x89numfmt\n"
_START, _FRAME = struct.Struct("<8sI"), struct.Struct("<QI")


class Writer:
    def __init__(self, file: BinaryIO, version: int = 1) -> None:
        start = _START.pack(_SIGNATURE, version)
        file.write(start)
        self._file, self._crc = file, crc32(start)

    def put(self, record: bytes) -> None:
        self._crc = crc32(record, self._crc)
        self._file.write(_FRAME.pack(len(record), self._crc))
        self._file.write(record)


class Reader:
    """Every fault is a `ValueError`, and no read is longer than what is left of the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._left = file, file.seek(0, os.SEEK_END)
        file.seek(0)
        start = self._read(min(_START.size, self._left))
        if len(start) < _START.size or not start.startswith(_SIGNATURE):
            raise ValueError("it does not start like a file from nfmt compress")
        check_version(_START.unpack(start)[1])
        self._crc = crc32(start)

    def take(self) -> bytes:
        length, expected = _FRAME.unpack(self._read(_FRAME.size))
        record = self._read(length)
        self._crc = crc32(record, self._crc)
        if self._crc != expected:
            raise ValueError("it is damaged: a checksum is wrong")
        return record

    def finish(self) -> None:
        if self._left:
            raise ValueError(f"it is damaged: {self._left} bytes follow its last tensor")

    def _read(self, size: int) -> bytes:
        if size > self._left:
            raise ValueError(f"it is truncated or damaged: {size} bytes due, and {self._left} left")
        self._left -= size
        return self._file.read(size)


def crc32(data: bytes, earlier: int = 0) -> int:
    from zlib_ng import zlib_ng  # zlib's own takes longer than decoding the data

    return zlib_ng.crc32(data, earlier)


def is_signed(file: BinaryIO) -> bool:
    return file.read(len(_SIGNATURE)) == _SIGNATURE


def check_version(version: Any) -> None:
    if version not in VERSIONS:
        raise ValueError(
            f"it has format version {version}, and this numfmt reads up to {VERSIONS[-1]}"
        )
