"""`nfmt bench train`."""

from pathlib import Path
from typing import Annotated

import numfmt as nf
from numfmt.cli.options import (
    TEXT,
    WORKLOAD,
    Field,
    listed,
    option,
    ranged,
)
from numfmt.cli.output import JsonFile, protect, show
from numfmt.cli.plot import PlotFile, plot_training
from numfmt.cli.progress import progress
from numfmt.defaults import (
    TRAINING_RANGES,
)

_RUNS = "Runs"


def train(
    recipe: Annotated[
        list[str] | None,
        listed(
            "One or several, by name or spelled as in Python. Default: delayed, current, row, "
            "block, mxfp8, int8, nvfp4, mxfp4.",
            "RECIPE",
            _RUNS,
        ),
    ] = None,
    steps: Annotated[int, ranged("steps", "Steps in each run.", "COUNT", _RUNS)] = 500,
    seeds: Annotated[
        int, ranged("seeds", "Runs of each recipe, which show the spread.", "COUNT", _RUNS)
    ] = 3,
    width: Annotated[
        int, ranged("width", "The model's width; a multiple of 32.", "SIZE", WORKLOAD)
    ] = 128,
    layers: Annotated[int, ranged("layers", "Decoder blocks.", "COUNT", WORKLOAD)] = 2,
    batch: Annotated[int, ranged("batch", "Windows in a step.", "SIZE", WORKLOAD)] = 16,
    length: Annotated[
        int, ranged("length", "Bytes in a window.", "BYTES", WORKLOAD, TRAINING_RANGES)
    ] = 64,
    block_width: Annotated[
        list[int] | None,
        option("Where an MLP block is timed; may repeat. Default: 8 x --width.", "SIZE", WORKLOAD),
    ] = None,
    text: Annotated[
        Path | None, option("As for nfmt eval. Default: synthetic data.", "FILE", TEXT)
    ] = None,
    field: Field = None,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Train a small byte-level Llama under each recipe, and compare losses and step times.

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
            block_widths=block_width,
            progress=report,
        )
    show(result, json_file)
    if plot is not None:
        plot_training(plot, result)
