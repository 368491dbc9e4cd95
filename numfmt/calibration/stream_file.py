"""Streams that wait in a temporary file, since those of all the blocks would fill memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Sequence

import jax

from numfmt.calibration.network import Stream


class StreamFile:
    """A list that holds each batch's stream for one block after another."""

    def __init__(self) -> None:
        # The file has no name, so nothing is left of it if the process is killed.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._starts: list[int] = []
        weakref.finalize(self, self._file.close)

    def append(self, streams: Sequence[Stream]) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(jax.device_get(streams), self._file, pickle.HIGHEST_PROTOCOL)

    def __getitem__(self, index: int) -> list[Stream]:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)
