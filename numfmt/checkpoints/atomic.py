"""Output that appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomically(
    target: Path, *, folder: bool, force: bool, source: Path | None = None
) -> Iterator[Path]:
    """Gives a path to write the file or folder at, which becomes `target` if all goes well."""
    check_output(target, folder, force, source)
    target = target.resolve()
    with tempfile.TemporaryDirectory(".partial", ".nfmt-", target.parent) as scratch:
        draft, old = Path(scratch, "new"), Path(scratch, "old")
        if folder:
            draft.mkdir()
        yield draft
        for path in filter(Path.is_file, [draft, *draft.glob("**/*")]):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        check_output(target, folder, force, source)  # it may have appeared meanwhile
        try:
            if folder and target.exists():
                target.rename(old)
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def check_output(target: Path, folder: bool, force: bool, source: Path | None) -> None:
    if source is not None:
        a, b = source.resolve(), target.resolve()
        if a.is_relative_to(b) or b.is_relative_to(a):
            raise ValueError(f"the output {target} and the source {source} overlap")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    if target.exists() and target.is_dir() != folder:
        kinds = ("file", "folder") if folder else ("folder", "file")
        raise FileExistsError("{} is a {}, and the output is a {}".format(target, *kinds))
    if target.exists() and not force:
        raise FileExistsError(f"{target} exists; force replaces it (--force, or force=True)")
