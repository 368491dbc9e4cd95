"""`nfmt compress` and `nfmt decompress`, for one file or a whole folder.

In a folder each safetensors file is coded, and the others are copied so that they stay readable. A
manifest lists every file, with a SHA-256 for each copy.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from numfmt.checkpoints.archive import compressed, records
from numfmt.checkpoints.archive.compressed import SUFFIX
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.folder import read_json
from numfmt.checkpoints.faults import blaming

MANIFEST = "numfmt-compressed.json"
Progress = Callable[[int], None]


def compress(source: Path, target: Path, layout: str, force: bool, on_bytes: Progress) -> None:
    def code(path: Path, output: Path) -> None:
        with output.open("wb") as file:
            compressed.compress_file(path, file, layout, on_bytes)

    names = contents(source)
    if any(name == MANIFEST or name.endswith(SUFFIX) for name in [source.name, *names]):
        raise ValueError(f"{source} is already compressed")
    if source.is_dir() and not any(name.endswith(".safetensors") for name in names):
        raise ValueError(f"{source} holds no safetensors file")
    with atomically(target, folder=source.is_dir(), force=force, source=source) as draft:
        if not source.is_dir():
            code(source, draft)
            return
        listed: dict[str, str | None] = {}
        for name in names:
            if name.endswith(".safetensors"):
                code(source / name, draft / (name + SUFFIX))
                listed[name + SUFFIX] = None
            else:
                listed[name] = _copy(source / name, draft / name, on_bytes)
        manifest = {"version": 1, "files": listed}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def decompress(source: Path, target: Path, force: bool, on_bytes: Progress) -> None:
    def restore(path: Path, output: Path) -> None:
        with output.open("wb") as file:
            compressed.decompress_file(path, file, on_bytes)

    names = [name for name in contents(source) if name != MANIFEST]
    listed: dict[str, str | None] = {}
    if source.is_dir():
        listed = _listed(source, names)
        on_bytes((source / MANIFEST).stat().st_size)
    with atomically(target, folder=source.is_dir(), force=force, source=source) as draft:
        if not source.is_dir():
            restore(source, draft)
        for name in names:
            if name in listed and name.endswith(SUFFIX):
                restore(source / name, draft / name.removesuffix(SUFFIX))
                continue
            digest = _copy(source / name, draft / name, on_bytes)
            if listed.get(name, digest) != digest:  # a file added later is copied unchecked
                raise ValueError(f"{source / name} has changed since the folder was compressed")


def contents(source: Path) -> list[str]:
    """What a folder holds, with each folder, ending in a slash, before its files."""

    def fail(error: OSError) -> None:
        raise error

    source.stat()  # a missing source is reported by name
    if not source.is_dir():
        return []
    return sorted(
        Path(root, name).relative_to(source).as_posix() + ending
        for root, folders, files in os.walk(source, onerror=fail, followlinks=True)
        for names, ending in ((folders, "/"), (files, ""))
        for name in names
    )


def size(source: Path) -> int:
    paths = [source, *(source / name for name in contents(source))]
    return sum(path.stat().st_size for path in paths if path.is_file())


def _listed(source: Path, names: list[str]) -> dict[str, str | None]:
    if not (source / MANIFEST).is_file():
        raise ValueError(f"{source} is not from nfmt compress: it has no {MANIFEST}")
    manifest = read_json(source / MANIFEST)
    with blaming(source / MANIFEST, ValueError):
        records.check_version(manifest.get("version"))
        if not isinstance(listed := manifest.get("files"), dict):
            raise ValueError("it lists no files")
    # Version control and many ways of copying drop empty folders.
    if missing := [name for name in listed if name not in names and not name.endswith("/")]:
        raise ValueError(f"{source} lacks {missing[0]}")
    if both := [name for name in names if name + SUFFIX in listed]:
        raise ValueError(f"{source} has {both[0]} both plain and compressed")
    return listed


def _copy(path: Path, output: Path, on_bytes: Progress) -> str | None:
    """The copy's digest."""
    if path.is_dir():
        output.mkdir()
        return None
    shutil.copyfile(path, output)
    on_bytes(output.stat().st_size)
    with output.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
