"""A model's files in fewer bytes, and back again."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numfmt.checkpoints import exporting, sources
from numfmt.checkpoints.archive import folders
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.survey import LAYOUTS
from numfmt.reporting import Parts, Progress, Report, stages


class Sizes(Report):
    def _parts(self) -> Parts:
        before, after = self.source_bytes, self.output_bytes
        share = f"{after / before:.1%} of {before:,}"
        yield f"{self.output}: {after:,} bytes, {share}, in {self.seconds:.1f} s"


def compress_checkpoint(
    source: Source,
    output: Source,
    layout: str = "archive",
    *,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Compress a safetensors file, a model's folder or a hub name, without changing a bit.

    `"archive"` is the smallest layout. A model computes straight from `"fixed"` and `"tiered"`.

    Returns:
      `source_bytes`, `output_bytes` and `seconds`.

    Raises:
      FileExistsError: if the output exists, unless it is a model and `force` is set.
      ValueError: if the source is damaged or already compressed.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    path = Path(source)
    if not path.exists():
        path = sources.shards(source, *exporting.COMPANIONS)[0].parent
    return Sizes(_run(folders.compress, path, Path(output), progress, layout, force), layout=layout)


def decompress_checkpoint(
    source: Source, output: Source, *, force: bool = False, progress: Progress | None = None
) -> Report:
    """Restore what `compress_checkpoint` took, byte for byte.

    Returns:
      `source_bytes`, `output_bytes` and `seconds`.

    Raises:
      FileExistsError: if the output exists, unless it is a model and `force` is set.
      ValueError: if the source is damaged.
    """
    return Sizes(_run(folders.decompress, Path(source), Path(output), progress, force))


def _run(
    work: Callable[..., None], source: Path, output: Path, progress: Progress | None, *options: Any
) -> dict[str, Any]:
    before, start = folders.size(source), time.perf_counter()
    work(source, output, *options, stages(progress)("Writing", max(before, 1)))
    sizes = {"source_bytes": before, "output_bytes": folders.size(output)}
    return {"output": str(output), **sizes, "seconds": time.perf_counter() - start}
