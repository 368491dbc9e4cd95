"""The plot of KL against size."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.cli.output import writable

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def _plottable(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot plot to {path}: its name must end in {', '.join(_SUFFIXES)}")
    return writable(path)


PlotFile = Annotated[
    Path | None, typer.Option(metavar="FILE", callback=_plottable, help="Plot KL against size.")
]


def plot_kl_against_size(
    path: Path, setting: dict[str, Any], baseline: dict[str, Any], rows: list[dict[str, Any]]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), dpi=140, layout="constrained")
    axes = figure.subplots()
    for row, marker in zip(rows, "osD^vP" * len(rows), strict=False):
        axes.errorbar(
            row["model_bytes"] / 1e6,
            row["kl"],
            yerr=row["kl_standard_error"],
            marker=marker,
            linestyle="none",
            capsize=3,
            label=f"{row['scheme']}, {row['bits_per_weight']:.2f} bits",
        )
    axes.axvline(baseline["model_bytes"] / 1e6, color="grey", linestyle="--", label="original")
    if all(0 < row["kl"] < math.inf for row in rows):
        axes.set_yscale("log")
    axes.set(xlabel="Whole model (MB)", ylabel="KL from the original (nats a token)")
    axes.set_title("{model}\n{text}".format(**setting), parse_math=False, fontsize=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path)
