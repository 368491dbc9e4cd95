"""`nfmt bench kernels`."""

from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.output import JsonFile, show
from numfmt.cli.progress import progress


def kernels(
    architecture: Annotated[
        int, typer.Option(metavar="SM", help="Such as 80, 86, 89, 90, 100 or 120.")
    ] = 90,
    json_file: JsonFile = None,
) -> None:
    """Compile the GPU kernels and count their instructions; needs no GPU.

    Example: nfmt bench kernels --architecture 89
    """
    with progress() as report:
        result = nf.bench.count_instructions(architecture=architecture, progress=report)
    show(result, json_file)
