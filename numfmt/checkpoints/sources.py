"""Where a model's files are: a file, a folder, or the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numfmt.checkpoints import compressed, headers
from numfmt.checkpoints.compressed import SUFFIX
from numfmt.checkpoints.headers import Entry
from numfmt.lossless import Compressed

Source = str | os.PathLike[str]
INDEX = "model.safetensors.index.json"


def fetch(source: Source, *patterns: str) -> Path:
    """The folder that holds the model, with these files downloaded if it is on the hub."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    import huggingface_hub

    name = os.fspath(source)
    try:
        if len(patterns) == 1:  # a snapshot draws a progress bar even for a cached file
            return Path(huggingface_hub.hf_hub_download(name, patterns[0])).parent
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*patterns]))
    except Exception as error:  # bad names, refusals and network faults share no base class
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"the model {source} is not a folder, and the hub did not supply it ({cause})"
        ) from error


def shards(source: Source) -> list[Path]:
    """The files that hold the tensors, plain or compressed."""
    if Path(source).is_file():
        return [Path(source)]
    folder = fetch(source, INDEX, "model*.safetensors", f"model*.safetensors{SUFFIX}")

    def stored(name: str) -> Path:
        return next(filter(Path.is_file, [folder / name, folder / (name + SUFFIX)]), folder / name)

    names = ["model.safetensors"]
    if not stored(names[0]).is_file() and (folder / INDEX).is_file():
        names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
    return [_existing(stored(name)) for name in names]


def stored_tensors(path: Path) -> Iterator[tuple[Entry, np.ndarray | Compressed]]:
    """A file's tensors, one in memory at a time."""
    if compressed.is_compressed(path):
        yield from compressed.tensors(path)
        return
    with path.open("rb") as file:
        for entry in headers.entries(headers.read_header(path, file)):
            yield entry, entry.array(file.read(entry.size))


def read_header(path: Path) -> bytes:
    if compressed.is_compressed(path):
        return compressed.read_header(path)
    with path.open("rb") as file:
        return headers.read_header(path, file)


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path, ValueError):
        content = json.loads(_existing(path).read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it does not hold a JSON object")
    return content


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"the model in {path.parent} has no {path.name}")
    return path


@contextlib.contextmanager
def blaming(path: Any, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ValueError(f"cannot read {path}: {error}") from error
