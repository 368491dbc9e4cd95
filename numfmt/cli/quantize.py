"""`nfmt quantize`."""

import collections
import enum
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.cli.output import Force, JsonFile, Output, block_text, write_json
from numfmt.cli.progress import progress
from numfmt.cli.quality import schemes_named


class Method(enum.StrEnum):
    rtn = "rtn"


def quantize(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a safetensors file.")],
    scheme: Annotated[str, typer.Option(metavar="NAME", help="Such as int4, nvfp4 or fp8.")],
    output: Output,
    method: Annotated[Method, typer.Option(help="rtn rounds each weight to the nearest.")],
    block: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Default: the largest standard one that fits."),
    ] = None,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Write a quantized copy of a model, as a folder that other tools load.

    Example: nfmt quantize HuggingFaceTB/SmolLM2-135M --scheme nvfp4 --method rtn -o ./small
    """
    if scheme.lower().startswith("lossless"):
        raise ValueError("nfmt compress writes lossless models")
    (wanted,) = schemes_named([scheme], block)
    from numfmt.checkpoints import exporting, rounding
    from numfmt.checkpoints.atomic import atomically, check_output
    from numfmt.checkpoints.selection import select

    check_output(output, True, force, Path(model) if Path(model).exists() else None)
    selection = select(model, wanted, block is not None)
    with atomically(output, folder=True, force=force) as draft, progress() as stage:
        tensors = rounding.rounded(selection, stage("Quantizing", len(selection.weights)))
        written = exporting.write_model(draft, selection.folder, tensors, selection.tool)

    result: dict[str, Any] = {
        "model": model,
        "method": method,
        "scheme": selection.scheme.name,
        "block": selection.scheme.block if selection.scheme.scale_format else None,
        "convention": selection.tool,
        "quantized": selection.weights,
        "bits_per_weight": 8 * written.quantized_bytes / written.quantized_values,
        "original_bytes": sum(entry.size for entry in selection.checkpoint.entries.values()),
        "model_bytes": written.total_bytes,
        "left_alone": selection.left_alone,
        "notes": selection.notes,
    }
    scales = f" with a scale per {block_text(result['block'])}" * bool(result["block"])
    print(f"Wrote {output}: {selection.scheme.name}{scales}, in the {selection.tool} convention")
    for note in selection.notes:
        print(note)
    print(
        f"Size: {written.total_bytes / 1e6:.1f} MB, from {result['original_bytes'] / 1e6:.1f}; "
        f"{len(selection.weights)} weights at {result['bits_per_weight']:.2f} bits"
    )
    print_by_reason("Left alone", selection.left_alone.items())
    write_json(json_file, result)


def print_by_reason(title: str, reasons: Iterable[tuple[str, str]]) -> None:
    """Names that differ only in a layer's number share a line."""
    groups = collections.defaultdict(list)
    for name, reason in reasons:
        groups[re.sub(r"\.\d+\.", ".*.", name), reason].append(name)
    if groups:
        print(f"{title}:")
    for (pattern, reason), names in groups.items():
        print(f"  {names[0] if len(names) == 1 else f'{pattern} ({len(names)})'}: {reason}")
