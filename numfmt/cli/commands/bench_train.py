"""`nfmt bench train`."""

from pathlib import Path
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    Field,
    listed,
)
from numfmt.cli.output import JsonFile, count, protect, show
from numfmt.cli.plot import PlotFile, plot_training
from numfmt.cli.progress import progress
from numfmt.defaults import (
    MOST_BATCH,
    MOST_TOKENS,
)


def train(
    recipe: Annotated[
        list[str] | None,
        listed("One or several. Default: delayed, current, row, block, mxfp8, nvfp4."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="As for nfmt eval; else synthetic data.")
    ] = None,
    field: Field = None,
    steps: Annotated[int, count("Steps in each run.", 10**7)] = 500,
    seeds: Annotated[int, count("bf16 runs, which show the spread between seeds.", 1000)] = 3,
    width: Annotated[int, count("The model's width; a multiple of 32.", 2**16, 32)] = 128,
    layers: Annotated[int, count("Decoder blocks.", 2**10)] = 2,
    batch: Annotated[int, count("Windows in a step.", MOST_BATCH)] = 16,
    length: Annotated[int, count("Bytes in a window.", MOST_TOKENS)] = 64,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Train a small byte-level Llama in bf16 and under each recipe, and compare.

    Example: nfmt bench train --text book.txt --recipe delayed --plot loss.png
    """
    protect([json_file, plot], text)
    with progress() as report:
        result = nf.bench.time_training(
            recipe,
            text=text,
            field=field,
            steps=steps,
            seeds=seeds,
            width=width,
            layers=layers,
            batch=batch,
            length=length,
            progress=report,
        )
    show(result, json_file)
    if plot is not None:
        plot_training(plot, result)
