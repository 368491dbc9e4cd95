"""`nfmt inspect MODEL`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

from numfmt.cli.output import number, print_table, protect, say, write_json
from numfmt.cli.plot import plot_exponents
from numfmt.cli.progress import progress

_FIGURES = "sign", "exponent", "mantissa", "whole", "floor", "fixed", "tiered", "archive"


def inspect_model(source: str, json_file: Path | None, plot: Path | None) -> None:
    from numfmt.checkpoints import finite, sources
    from numfmt.checkpoints.reading import Checkpoint
    from numfmt.checkpoints.survey import quantized_weights, survey

    protect([json_file, plot], source)
    listing = sources.listing(source, sources.shards(source))
    weights, obstacle = [], None
    with progress() as stage:
        found = survey(listing, stage("Measuring", len(listing.entries)))
        try:
            checkpoint = Checkpoint(source)
            weights = quantized_weights(checkpoint, stage("Decoding", len(checkpoint.assemblies)))
        except ValueError as error:  # the stored tensors are still worth listing
            obstacle = str(error)
    print_table(
        ["Tensor", "Type", "Shape", *map(str.capitalize, _FIGURES)],
        (
            [row["name"], row["dtype"], "x".join(map(str, row["shape"]))]
            + [number(row[key], ".3f") for key in _FIGURES]
            for row in found.tensors + found.totals
        ),
        left=3,
    )
    say("Bits a value. Sign to Whole are entropies, and Floor is the least for a code that")
    say("touches only the exponent. The rest are the sizes that nfmt compress would give.")
    if weights:
        headers = ["Quantized weight", "Convention", "Scheme", "Shape", "Scales", "Activations"]
        print_table([*headers, "Bits", "Code entropy"], map(_cells, weights), left=6)
    if obstacle:
        say(f"The quantized weights are not decoded: {obstacle}")
    decoded = {"quantized": weights, "not_decoded": obstacle}
    write_json(json_file, {"model": source} | dataclasses.asdict(found) | decoded)
    if plot is not None:
        plot_exponents(plot, source, found.exponents)
    if damaged := [*dict.fromkeys(r["name"] for r in found.tensors + weights if not r["finite"])]:
        others = f", and so do {len(damaged) - 1} more" * (len(damaged) > 1)
        if any(map(finite.is_parameter, damaged)):
            raise ValueError(f"{damaged[0]} holds NaN or infinity{others}")
        warnings.warn(f"{damaged[0]} holds NaN{others}", stacklevel=1)


def _cells(row: dict[str, Any]) -> list[str]:
    from numfmt.quant.scheme import block_text

    scales = f"{row['scale']} per {block_text(row['block'])}" if row["scale"] else "-"
    scales += ", zero points" * row["zero_points"] + ", act-order" * row["act_order"]
    return [
        *(row[key] for key in ("name", "convention", "scheme")),
        "x".join(map(str, row["shape"])),
        scales,
        row["activations"] or "-",
        number(row["bits_per_weight"], ".2f"),
        number(row["code_entropy"], ".2f"),
    ]
