"""The commands' plots."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.cli.output import OUTPUT, writable
from numfmt.reporting import printable

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def _plottable(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot plot to {path}: its name must end in {', '.join(_SUFFIXES)}")
    return writable(path)


PlotFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=_plottable, help="Also draw a plot.", rich_help_panel=OUTPUT
    ),
]


def plot_kl_against_size(
    path: Path,
    setting: dict[str, Any],
    baseline: dict[str, Any],
    rows: list[Any],
    others: list[Any],
) -> None:
    """Of `others`, one that rounds a row's scheme plainly is that row's marker, but hollow."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), dpi=140, layout="constrained")
    axes = figure.subplots()

    def draw(row: Any, label: str, **style: Any) -> None:
        place = row["model_bytes"] / 1e6, row["kl"], row["kl_standard_error"]
        points.append((axes.errorbar(*place, linestyle="none", capsize=3, **style), label))

    points, styles = list[Any](), dict[Any, dict[str, Any]]()
    for index, row in enumerate(rows):
        styles[row["scheme"]] = {"marker": "osD^vP"[index % 6], "color": f"C{index}"}
        draw(row, f"{row['scheme']}, {row['bits_per_weight']:.2f} bits", **styles[row["scheme"]])
    for index, row in enumerate(others):
        style = styles.get(row["scheme"], {"marker": "x+1234"[index % 6], "color": "black"})
        draw(row, printable(Path(row["name"]).name), fillstyle="none", **style)
    line = axes.axvline(baseline["model_bytes"] / 1e6, color="grey", linestyle="--")
    if all(0 < row["kl"] < math.inf for row in (*rows, *others)):
        axes.set_yscale("log")
    axes.set(xlabel="Whole model (MB)", ylabel="KL from the original (nats a token)")
    title = "\n".join(printable(setting[key]) for key in ("model", "text"))
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.grid(alpha=0.3)
    handles, labels = zip((line, "original"), *points, strict=True)
    for text in figure.legend(handles, labels, loc="outside right center", frameon=False).texts:
        text.set_parse_math(False)
    figure.savefig(path)


def plot_training(path: Path, result: dict[str, Any]) -> None:
    import numpy as np
    from matplotlib.figure import Figure

    rows, window = result["rows"], max(1, result["steps"] // 20)
    watched = [row for row in rows if row["amax"]][:1]
    figure = Figure(figsize=(9 + 4 * len(watched), 3.8), dpi=120, layout="constrained")
    loss, gap, *scales = figure.subplots(1, 2 + len(watched))
    curves = [np.convolve(row["losses"], np.ones(window) / window, "valid") for row in rows]
    steps = np.arange(window - 1, result["steps"])
    for row, curve in zip(rows, curves, strict=True):
        loss.plot(steps, curve, label=row["name"] + " (lifts)" * (row["lifts_at"] is not None))
        gap.plot(steps, 100 * (curve / curves[0] - 1))
    loss.set(xlabel="Step", ylabel=f"Loss (nats a byte, mean of {window} steps)")
    loss.legend(frameon=False)
    gap.set(xlabel="Step", ylabel="Loss over bf16 (%)")
    for axes, row in zip(scales, watched, strict=True):
        # The first step has no history, and its scale of 1 would flatten the rest.
        later = np.arange(1, result["steps"])
        axes.semilogy(later, row["amax"][1:], linewidth=0.8, label="amax")
        axes.semilogy(later, row["range"][1:], label="delayed scale x largest element")
        axes.set(xlabel="Step", ylabel="The last MLP's output gradient")
        axes.legend(loc="upper right", bbox_to_anchor=(1, 0.92), frameon=False)
    figure.suptitle(printable(result["text"]), parse_math=False, fontsize=10)
    figure.savefig(path)


def plot_exponents(path: Path, model: str, exponents: dict[str, dict[int, int]]) -> None:
    from matplotlib.figure import Figure

    if not exponents:
        raise ValueError(f"{model} has no 16-bit or 8-bit floats to plot")
    figure = Figure(figsize=(7, 4.2), dpi=140, layout="constrained")
    axes = figure.subplots()
    for dtype, counts in exponents.items():
        shares = [count / sum(counts.values()) for count in counts.values()]
        axes.bar(list(counts), shares, alpha=0.7, log=True, label=dtype)
    axes.set(xlabel="Exponent (the lowest possible holds zeros)", ylabel="Share of values")
    axes.set_title(printable(model), parse_math=False, fontsize=10)
    axes.legend(frameon=False)
    figure.savefig(path)
