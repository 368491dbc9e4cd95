"""Errors that say what could not be read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MALFORMED = LookupError, TypeError, AttributeError, AssertionError, RecursionError, ArithmeticError
_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def blaming(place: Any, kind: type[Exception] | tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ValueError(f"cannot read {place}: {error}") from error


@contextlib.contextmanager
def interpreting(place: Any) -> Iterator[None]:
    """For code that trusts a file's structure, and so may fail in any of these ways."""
    try:
        with blaming(place, ValueError):
            yield
    except _MALFORMED as error:
        raise ValueError(f"cannot read {place}: it is malformed ({error!r})") from error


def refuse_lfs_pointer(path: Path) -> None:
    if not path.is_file():  # reading a pipe would consume it
        return
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is only a Git LFS pointer; `git lfs pull` fetches the file")
