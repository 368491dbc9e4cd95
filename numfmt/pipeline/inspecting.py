"""Each tensor of a checkpoint, with its entropy and its size in each lossless layout."""

import dataclasses
from typing import Any

from numfmt.checkpoints import sources
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.reading import Checkpoint
from numfmt.checkpoints.survey import quantized_weights, survey
from numfmt.quant.scheme import block_text
from numfmt.reporting import Parts, Progress, Report, Table, number, stages

_FIGURES = "sign", "exponent", "mantissa", "whole", "floor", "fixed", "tiered", "archive"


class Inspection(Report):
    def _parts(self) -> Parts:
        yield Table(
            ["Tensor", "Type", "Shape", *map(str.capitalize, _FIGURES)],
            (
                [row["name"], row["dtype"], "x".join(map(str, row["shape"]))]
                + [number(row[key], ".3f") for key in _FIGURES]
                for row in self.tensors + self.totals
            ),
            left=3,
        )
        yield "Bits a value. Sign to Whole are entropies, and Floor is the least for a code that"
        yield "touches only the exponent. The rest are the sizes that nfmt compress would give."
        if self.quantized:
            headers = ["Quantized weight", "Convention", "Scheme", "Shape", "Scales", "Activations"]
            yield Table([*headers, "Bits", "Code entropy"], map(_cells, self.quantized), left=6)
        if self.not_decoded:
            yield f"The quantized weights are not decoded: {self.not_decoded}"


def inspect_checkpoint(source: Source, *, progress: Progress | None = None) -> Report:
    """Measure each tensor of a file, a folder or a hub name, holding one at a time.

    Returns:
      `tensors` as they are stored, `totals` by dtype, `exponents`, and the `quantized` weights. A
      row's `finite` is false if it holds NaN.

    Raises:
      ValueError: if a file is damaged.
    """
    stage = stages(progress)
    weights = []
    obstacle = None
    try:
        checkpoint = Checkpoint(source)
        listing = checkpoint.listing
        weights = quantized_weights(checkpoint, stage("Decoding", len(checkpoint.assemblies)))
    except ValueError as error:  # the stored tensors are still worth listing
        obstacle = str(error)
        listing = sources.listing(source, sources.shards(source))
    found = survey(listing, stage("Measuring", len(listing.entries)))
    stored = dataclasses.asdict(found)
    return Inspection(model=str(source), **stored, quantized=weights, not_decoded=obstacle)


def _cells(row: dict[str, Any]) -> list[str]:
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
