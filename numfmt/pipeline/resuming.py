"""Work kept in files beside an unfinished output, so that an interrupted run can go on."""

import shutil
from pathlib import Path
from typing import Any

from numfmt import __version__
from numfmt.calibration.network import Tensors
from numfmt.calibration.results import Store
from numfmt.checkpoints.containers.atomic import scratch_parent
from numfmt.checkpoints.saving import load, save


class FileStore(Store):
    """A store in a hidden folder beside `output`. Each entry appears whole or not at all."""

    def __init__(self, output: Path, *settings: Any) -> None:
        super().__init__(__version__, *settings)
        self.folder = scratch_parent(output) / f".{output.resolve().name}.nfmt-resume"

    def has(self, name: str) -> bool:
        return self._path(name).is_file()

    def get(self, name: str) -> Tensors:
        return load(self._path(name))

    def put(self, name: str, tensors: Tensors) -> None:
        self.folder.mkdir(exist_ok=True)
        save(self._path(name), tensors, force=True)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.full_name(name)}.safetensors"
