"""Arrays as they are stored, with no convention applied: what `nfmt layout` starts from."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.faults import blaming, refuse_lfs_pointer


def readers(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """By name, a function that reads each array of a file, or of a folder of files.

    A file that is not safetensors, GGUF, `.npy` or `.npz` is one array of bytes.
    """
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file() and each.name[0] != ".")
        models = [each for each in files if each.name.endswith(sources.FILES)]
        return {name: read for each in models or files for name, read in readers(each).items()}
    path.stat()  # a missing file is reported by name
    refuse_lfs_pointer(path)
    if path.name.endswith(sources.FILES):
        listing = sources.listing(path, [path])
        return {name: functools.partial(_tensor, listing, name) for name in listing.entries}
    if path.suffix not in (".npy", ".npz"):
        return {path.name: lambda: np.fromfile(path, np.uint8)}
    with blaming(path, (ValueError, EOFError, zipfile.BadZipFile)):
        loaded = np.load(path, allow_pickle=False)
        arrays = {path.stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    return {name: array.view for name, array in arrays.items()}


def _tensor(listing: sources.Listing, name: str) -> np.ndarray:
    _, stored = next(listing.tensors(name.__eq__))
    return sources.dense(stored)
