"""Results kept beside an output that is not finished, so that an interrupted run can go on."""

import copy
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from numfmt import __version__
from numfmt.checkpoints.containers.atomic import scratch_parent
from numfmt.checkpoints.conventions import own
from numfmt.checkpoints.reading import load


class Kept:
    """A run with other `settings` finds nothing that this one kept."""

    def __init__(self, output: Path, *settings: Any) -> None:
        self.folder = scratch_parent(output) / f".{output.resolve().name}.nfmt-resume"
        self._key = _digest([__version__, settings])

    def under(self, *settings: Any) -> "Kept":
        """For the results that depend on these settings too."""
        narrower = copy.copy(self)
        narrower._key = _digest([self._key, settings])
        return narrower

    def has(self, name: str) -> bool:
        return self._path(name).is_file()

    def get(self, name: str) -> dict[str, Any] | None:
        return load(self._path(name)) if self.has(name) else None

    def put(self, name: str, tensors: dict[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        own.save(self._path(name), tensors, force=True)

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if not self.has(name):
            self.put(name, {name: compute()})
        return np.asarray(load(self._path(name))[name])

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{self._key}-{name}.safetensors"


def _digest(settings: Any) -> str:
    return hashlib.sha256(json.dumps(settings, default=_in_full).encode()).hexdigest()[:16]


def _in_full(setting: Any) -> Any:
    """A format's or a scheme's repr is only a summary."""
    return (
        [type(setting).__name__, vars(setting)]
        if dataclasses.is_dataclass(setting)
        else repr(setting)
    )
