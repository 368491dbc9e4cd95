"""`nfmt bench ops`."""

from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    listed,
)
from numfmt.cli.output import JsonFile, count, show
from numfmt.cli.progress import progress
from numfmt.defaults import (
    MOST_ROUNDS,
    TIMED_LAYOUTS,
    TIMED_SCHEMES,
)


def ops(
    scheme: Annotated[
        list[str] | None,
        listed(f"One or several. Default: {', '.join(TIMED_SCHEMES + TIMED_LAYOUTS)}."),
    ] = None,
    size: Annotated[int, count("Rows and columns of the weight.", 16384, 128)] = 4096,
    rounds: Annotated[int, count("Turns that each form gets.", MOST_ROUNDS)] = 9,
    model: Annotated[
        bool | None,
        typer.Option(
            help="Time a whole model against llama.cpp. Default: if no --scheme is given."
        ),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time encoding, quantizing and matmul against dense products and the peers that are installed.

    Example: nfmt bench ops --scheme nvfp4
    """
    with progress() as report:
        result = nf.bench.time_ops(scheme, size=size, rounds=rounds, model=model, progress=report)
    show(result, json_file)
