"""`nfmt decompress`."""

from pathlib import Path
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.output import Force, JsonFile, Output, protect, show
from numfmt.cli.progress import progress


def decompress(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="What nfmt compress wrote.")],
    output: Output,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Restore the files that were compressed, byte for byte.

    Example: nfmt decompress ./small -o ./SmolLM2-135M
    """
    protect([json_file], source, output, whole_folders=True)
    with progress() as report:
        result = nf.decompress_checkpoint(source, output, force=force, progress=report)
    show(result, json_file)
