"""Where a model's files are: a file, a folder, or the Hugging Face hub."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints import compressed, ggufs, headers, hub
from numfmt.checkpoints.compressed import SUFFIX
from numfmt.checkpoints.faults import blaming, refuse_lfs_pointer
from numfmt.checkpoints.headers import Entry
from numfmt.lossless import Compressed

Source = str | os.PathLike[str]
INDEX = "model.safetensors.index.json"
FILES = ".safetensors", ".gguf", SUFFIX
PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"


def fetch(source: Source, *patterns: str) -> Path:
    """The folder that holds the model, with these files downloaded if it is on the hub."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    return hub.download(os.fspath(source), patterns)


def shards(source: Source, *also: str) -> list[Path]:
    """The files that hold the tensors, plain or compressed. `also` is fetched with them."""
    path, link = Path(source), hub.parse_link(os.fspath(source))
    if link and link.file.endswith(".gguf"):  # a repository holds many, each a whole model
        return [fetch(source, link.file) / link.file]
    path = Path(link.repository) if link else path
    if path.suffix in PICKLES and not path.is_dir() and not _holds_tensors(path):
        raise ValueError(f"{source} is a pickle, which could run code; convert it to safetensors")
    if path.is_file() or (path.suffix in FILES and not path.is_dir()):
        path.stat()  # a missing file is reported by name
        return [path]
    weights = "model*.safetensors", "gptq_model*.safetensors", f"model*.safetensors{SUFFIX}"
    folder = fetch(source, INDEX, "config.json", *weights, *also)

    def stored(name: str) -> Path:
        return next(filter(Path.is_file, [folder / name, folder / (name + SUFFIX)]), folder / name)

    names = ["model.safetensors"]
    if not stored(names[0]).is_file():
        names = sorted(set(_weight_map(folder).values())) or _only_file(folder) or names
    return [_existing(stored(name)) for name in names]


def _holds_tensors(path: Path) -> bool:
    """Whether it is safetensors, plain or compressed, whatever its name."""
    try:
        return bool(read_header(path))
    except ValueError:
        return False


def _weight_map(folder: Path) -> dict[str, str]:
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: path.name != INDEX)
    if not indexes:
        return {}
    places = read_json(indexes[0]).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(each, str) for each in places.values()):
        raise ValueError(f"{indexes[0]} has no weight_map from tensors to files")
    return places


def _only_file(folder: Path) -> list[str]:
    """Some tools name a model's one file in their own way."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    found = [name for name in names if name.endswith(FILES)]
    if len(found) > 1 or any("-of-" in name for name in found):
        raise FileNotFoundError(f"{folder} has {found[0]}, but no {INDEX} that lists its shards")
    if not found and (pickles := [name for name in names if name.endswith(PICKLES)]):
        raise FileNotFoundError(
            f"{folder} has no safetensors; {pickles[0]} is a pickle, which could run code"
        )
    return found


class Listing(NamedTuple):
    """Every tensor's entry and the file that holds it, and each file's metadata."""

    entries: dict[str, Entry]
    homes: dict[str, Path]
    metadata: dict[Path, dict[str, str]]

    def tensors(
        self, wanted: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[Entry, np.ndarray | Compressed]]:
        """One in memory at a time."""
        for path in self.metadata:
            yield from stored_tensors(path, lambda n, at=path: self.homes[n] == at and wanted(n))  # type: ignore[misc]


def listing(source: Source, paths: Sequence[Path]) -> Listing:
    """Where two shards have a tensor, the index says which is current."""
    found = Listing({}, {}, {})
    index = _weight_map(paths[0].parent) if len(paths) > 1 else {}
    for path in paths:
        refuse_lfs_pointer(path)
        if ggufs.is_gguf(path):
            entries, found.metadata[path] = [e for e, _ in ggufs.tensors(path)], {"format": "gguf"}
        else:
            header = read_header(path)
            entries, found.metadata[path] = headers.entries(header), headers.metadata(header)
        for entry in entries:
            if entry.name in found.entries and entry.name not in index:
                raise ValueError(f"{source} has {entry.name} in two shards")
            indexed = Path(index.get(entry.name, "")).name == path.name.removesuffix(SUFFIX)
            if indexed or entry.name not in found.entries:
                found.entries[entry.name], found.homes[entry.name] = entry, path
    for name, shard in index.items():
        if name not in found.entries:
            raise ValueError(f"{source} lacks {name}, which its index puts in {shard}")
    return found


def stored_tensors(
    path: Path, wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[Entry, np.ndarray | Compressed]]:
    """A file's tensors, one in memory at a time."""
    if ggufs.is_gguf(path):  # copied, so that no result depends on the file's mapping
        yield from ((entry, a.copy()) for entry, a in ggufs.tensors(path) if wanted(entry.name))
        return
    if compressed.is_compressed(path):
        yield from (pair for pair in compressed.tensors(path) if wanted(pair[0].name))
        return
    with path.open("rb") as file:
        for entry in headers.entries(headers.read_header(path, file)):
            if wanted(entry.name):
                yield entry, entry.array(file.read(entry.size))
            else:
                file.seek(entry.size, os.SEEK_CUR)


def dense(tensor: np.ndarray | Compressed) -> np.ndarray:
    return compressed.expanded(tensor) if isinstance(tensor, Compressed) else tensor


def read_header(path: Path) -> bytes:
    if compressed.is_compressed(path):
        return compressed.read_header(path)
    with path.open("rb") as file:
        return headers.read_header(path, file)


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(_existing(path))
    with blaming(path, (ValueError, RecursionError)):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it does not hold a JSON object")
    return content


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"the model in {path.parent} has no {path.name}")
    return path
