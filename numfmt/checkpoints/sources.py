"""Which files hold a model's tensors, and the tensors in them as they are stored."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from numfmt.checkpoints.archive import compressed
from numfmt.checkpoints.archive.compressed import SUFFIX
from numfmt.checkpoints.containers import gguf_file, hub, safetensors_file
from numfmt.checkpoints.containers.folder import INDEX, Source, existing, fetch, weight_map
from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.faults import refuse_lfs_pointer
from numfmt.lossless import Compressed

FILES = ".safetensors", ".gguf", SUFFIX
PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"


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
        names = sorted(set(weight_map(folder).values())) or _only_file(folder) or names
    return [existing(stored(name)) for name in names]


def gguf_path(source: Source) -> Path | None:
    """The file, if the source is one GGUF file."""
    link, path = hub.parse_link(os.fspath(source)), Path(source)
    if (link and link.file.endswith(".gguf")) or (path.suffix == ".gguf" and not path.is_dir()):
        return shards(source)[0]
    return path if path.is_file() and gguf_file.is_gguf(path) else None


def _holds_tensors(path: Path) -> bool:
    """Whether it is safetensors, plain or compressed, whatever its name."""
    try:
        return bool(read_header(path))
    except ValueError:
        return False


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
    """What the headers of a model's files say. Reading tensors needs no second look at them.

    Attributes:
      entries: every tensor's entry, by its name.
      homes: the file that holds each tensor.
      metadata: each file's metadata.
      places: for each plain safetensors file, the offset and the entry of each tensor, in order.
    """

    entries: dict[str, Entry]
    homes: dict[str, Path]
    metadata: dict[Path, dict[str, str]]
    places: dict[Path, list[tuple[int, Entry]]]

    def tensors(
        self, wanted: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[Entry, np.ndarray | Compressed]]:
        """Read the wanted tensors as they are stored, with one in memory at a time."""
        for path in self.metadata:
            yield from self._tensors_in(path, wanted)

    def _tensors_in(
        self, path: Path, wanted: Callable[[str], bool]
    ) -> Iterator[tuple[Entry, np.ndarray | Compressed]]:
        def is_taken(name: str) -> bool:
            return self.homes[name] == path and wanted(name)

        if path not in self.places:
            container = gguf_file if gguf_file.is_gguf(path) else compressed
            yield from container.tensors(path, is_taken)
            return
        with path.open("rb") as file:
            for offset, entry in self.places[path]:
                if is_taken(entry.name):
                    file.seek(offset)
                    yield entry, entry.array(file.read(entry.size))


def listing(source: Source, paths: Sequence[Path]) -> Listing:
    """Read the files' headers. Where two shards have a tensor, the index says which is current."""
    found = Listing({}, {}, {}, {})
    index = weight_map(paths[0].parent) if len(paths) > 1 else {}
    for path in paths:
        refuse_lfs_pointer(path)
        if gguf_file.is_gguf(path):
            entries = gguf_file.header(path).entries
            found.metadata[path] = {"format": "gguf"}
        else:
            header = read_header(path)
            entries = safetensors_file.entries(header)
            found.metadata[path] = safetensors_file.metadata(header)
            if not compressed.is_compressed(path):
                offsets = itertools.accumulate((each.size for each in entries), initial=len(header))
                found.places[path] = [*zip(offsets, entries, strict=False)]
        for entry in entries:
            if entry.name in found.entries and entry.name not in index:
                raise ValueError(f"{source} has {entry.name} in two shards")
            indexed = Path(index.get(entry.name, "")).name == path.name.removesuffix(SUFFIX)
            if indexed or entry.name not in found.entries:
                found.entries[entry.name] = entry
                found.homes[entry.name] = path
    for name, shard in index.items():
        if name not in found.entries:
            raise ValueError(f"{source} lacks {name}, which its index puts in {shard}")
    return found


def dense(tensor: np.ndarray | Compressed) -> np.ndarray:
    return compressed.expanded(tensor) if isinstance(tensor, Compressed) else tensor


def read_header(path: Path) -> bytes:
    if compressed.is_compressed(path):
        return compressed.read_header(path)
    with path.open("rb") as file:
        return safetensors_file.read_header(path, file)
