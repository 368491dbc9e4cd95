"""Output that appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from numfmt.checkpoints.containers import model_files


@contextlib.contextmanager
def atomically(
    target: Path, *, folder: bool, force: bool, source: Path | None = None
) -> Iterator[Path]:
    """Gives a path to write the file or folder at, which becomes `target` if all goes well."""
    check_output(target, folder, force, source)
    target = target.resolve()
    with _scratch_for(target) as scratch:
        draft, old = scratch / "new", scratch / "old"
        if folder:
            draft.mkdir()
        yield draft
        for path in filter(Path.is_file, [draft, *draft.glob("**/*")]):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        check_output(target, folder, force, source)  # it may have appeared meanwhile
        if scratch.parent == target:
            _refill(target, draft, old)
            return
        try:
            if folder and target.exists():
                target.rename(old)
            draft.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def scratch_parent(target: Path) -> Path:
    """Where unfinished work lies: beside the output, or inside a folder that cannot be renamed."""
    target = target.resolve()
    stays = os.path.ismount(target) or target == Path.cwd() or not os.access(target.parent, os.W_OK)
    return target if stays and target.is_dir() else target.parent


def _refill(target: Path, draft: Path, old: Path) -> None:
    old.mkdir()
    moves = [(path, old / path.name) for path in model_files.entries(target)]
    moves += [(path, target / path.name) for path in draft.iterdir()]
    with contextlib.ExitStack() as undo:
        for before, after in moves:
            undo.callback(before.rename(after).rename, before)
        undo.pop_all()


@contextlib.contextmanager
def _scratch_for(target: Path) -> Iterator[Path]:
    """A killed run cannot remove its own, so the next run for this target does."""
    prefix = f".nfmt-{zlib.crc32(os.fsencode(target.name)):08x}-"
    for other in scratch_parent(target).glob(f"{prefix}*.partial"):
        with contextlib.suppress(OSError):  # such as the timeout, if its run is alive
            # Files appear only once the lock is held. An "old" may be the user's only copy.
            held = {path.name for path in other.iterdir()} - {"lock"}
            if held and "old" not in held:
                with FileLock(other / "lock", timeout=0):
                    shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(".partial", prefix, scratch_parent(target)) as scratch,
        FileLock(Path(scratch, "lock")),
    ):
        yield Path(scratch)


def check_output(target: Path, folder: bool, force: bool, source: Path | None) -> None:
    if source is not None:
        a, b = source.resolve(), target.resolve()
        if a.is_relative_to(b) or b.is_relative_to(a):
            raise ValueError(f"the output {target} and the source {source} overlap")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    if not os.access(parent := scratch_parent(target), os.W_OK):
        raise PermissionError(f"cannot write {target}: {parent} is read-only")
    if target.exists() and target.is_dir() != folder:
        kinds = ("file", "folder") if folder else ("folder", "file")
        raise FileExistsError("{} is a {}, and the output is a {}".format(target, *kinds))
    if not target.exists() or (folder and not model_files.entries(target)):
        return
    if not force:
        raise FileExistsError(f"{target} exists; force replaces it (--force, or force=True)")
    if folder or source is not None:  # `save` replaces whichever file it is told to
        model_files.check_replaceable(target, source)
