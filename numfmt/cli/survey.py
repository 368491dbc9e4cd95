"""`nfmt inspect MODEL`."""

import dataclasses
from pathlib import Path

from numfmt.cli.output import number, print_table, write_json
from numfmt.cli.plot import plot_exponents
from numfmt.cli.progress import progress

_FIGURES = "sign", "exponent", "mantissa", "whole", "floor", "fixed", "tiered", "archive"


def inspect_model(source: str, json_file: Path | None, plot: Path | None) -> None:
    from numfmt.checkpoints import headers, sources
    from numfmt.checkpoints.survey import survey

    paths = sources.shards(source)
    count = sum(len(headers.entries(sources.read_header(path))) for path in paths)
    with progress() as stage:
        found = survey(paths, stage("Measuring", count))
    print_table(
        ["Tensor", "Type", "Shape", *map(str.capitalize, _FIGURES)],
        (
            [row["name"], row["dtype"], "x".join(map(str, row["shape"]))]
            + [number(row[key], ".3f") for key in _FIGURES]
            for row in found.tensors + found.totals
        ),
        left=3,
    )
    print("Bits a value. Sign to Whole are entropies, and Floor is the least for a code that")
    print("touches only the exponent. The rest are the sizes that nfmt compress would give.")
    write_json(json_file, {"model": source} | dataclasses.asdict(found))
    if plot is not None:
        plot_exponents(plot, source, found.exponents)
