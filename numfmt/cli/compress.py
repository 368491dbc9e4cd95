"""`nfmt compress` and `nfmt decompress`."""

import enum
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.cli.output import Force, JsonFile, Output, protect, say, write_json
from numfmt.cli.progress import progress


class Layout(enum.StrEnum):
    archive = "archive"
    fixed = "fixed"
    tiered = "tiered"


def compress(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A file, a model's folder or a hub name.")
    ],
    output: Output,
    layout: Annotated[
        Layout, typer.Option(help="archive is the smallest; a model computes from the others.")
    ] = Layout.archive,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Compress safetensors without changing a bit.

    Example: nfmt compress HuggingFaceTB/SmolLM2-135M -o ./small
    """
    from numfmt.checkpoints import exporting, folders, sources

    protect([json_file], source, output, whole_folders=True)
    path = Path(source)
    if not path.exists():
        path = sources.shards(source, *exporting.COMPANIONS)[0].parent
    result = _run(folders.compress, path, output, layout.value, force)
    write_json(json_file, result | {"layout": layout.value})


def decompress(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="What nfmt compress wrote.")],
    output: Output,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Restore the files that were compressed, byte for byte.

    Example: nfmt decompress ./small -o ./SmolLM2-135M
    """
    from numfmt.checkpoints import folders

    protect([json_file], source, output, whole_folders=True)
    write_json(json_file, _run(folders.decompress, source, output, force))


def _run(work: Callable[..., None], source: Path, output: Path, *options: Any) -> dict[str, Any]:
    from numfmt.checkpoints import folders

    before, start = folders.size(source), time.perf_counter()
    with progress() as stage:
        work(source, output, *options, stage("Writing", max(before, 1)))
    after, seconds = folders.size(output), time.perf_counter() - start
    say(f"{output}: {after:,} bytes, {after / before:.1%} of {before:,}, in {seconds:.1f} s")
    return {"source_bytes": before, "output_bytes": after, "seconds": seconds}
