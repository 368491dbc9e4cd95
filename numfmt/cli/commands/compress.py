"""`nfmt compress`."""

import enum
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.output import OUTPUT, Force, JsonFile, Output, protect, show
from numfmt.cli.progress import progress


class Layout(enum.StrEnum):
    archive = "archive"
    fixed = "fixed"
    tiered = "tiered"


def compress(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file, a model's folder or a hub name.")
    ],
    output: Output,
    layout: Annotated[
        Layout,
        typer.Option(
            metavar="LAYOUT",
            help="archive is the smallest; a model computes from fixed or tiered.",
            rich_help_panel=OUTPUT,
        ),
    ] = Layout.archive,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Compress safetensors without changing a bit.

    Example: nfmt compress HuggingFaceTB/SmolLM2-135M -o ./small
    """
    protect([json_file], source, output, whole_folders=True)
    with progress() as report:
        result = nf.compress_checkpoint(source, output, layout.value, force=force, progress=report)
    show(result, json_file)
