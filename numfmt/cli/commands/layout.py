"""`nfmt layout`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.output import JsonFile, protect, say, write_json
from numfmt.reporting import Table, number

if TYPE_CHECKING:
    import numpy as np

    from numfmt.checkpoints import InferredLayout

_SHOWN, _BYTES_A_LINE = 5, 8


def layout(
    packed: Annotated[
        Path, typer.Argument(help="The buffers: safetensors, GGUF, .npz, or a folder of raw files.")
    ],
    known: Annotated[Path, typer.Argument(help="The same weights: safetensors, .npy or .npz.")],
    prefix: Annotated[
        str, typer.Option(metavar="PREFIX", help="Take only the buffers whose names start so.")
    ] = "",
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="The known matrix, if the file has several."),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Find how an undocumented 4- or 8-bit tensor is laid out, from the weights that it holds.

    Example: nfmt layout packed.safetensors original.npy
    """
    from numfmt.checkpoints import loose
    from numfmt.checkpoints.layouts import diagram, inference

    protect([json_file], packed, known, whole_folders=True)
    chosen = {key: read for key, read in loose.readers(packed).items() if key.startswith(prefix)}
    if not 0 < len(chosen) <= inference.MOST_BUFFERS:
        which = f" that start with {prefix}" if prefix else ""
        raise ValueError(
            f"{packed} has {len(chosen)} buffers{which}; "
            f"--prefix must pick those of one tensor, at most {inference.MOST_BUFFERS}"
        )
    weights = _known(known, name, prefix)
    found = nf.infer_layout({key: read() for key, read in chosen.items()}, weights)
    _print_verdict(found)
    labels = diagram.first_bytes(found.layout, weights.shape)
    say("", "The first bytes, low nibble first. w, s and z are weights, scales and zero points,")
    say("by row and column.")
    for role, held in labels.items():
        _print_bytes(found.buffers[role], held)
    figures = "correlation", "slope", "residual", "gap", "certain", "doubt", "buffers"
    result: dict[str, Any] = {key: getattr(found, key) for key in figures}
    result |= {"description": str(found.layout), "layout": dataclasses.asdict(found.layout)}
    ranking = [each._asdict() | {"layout": str(each.layout)} for each in found.ranking]
    write_json(json_file, result | {"ranking": ranking})


def _known(path: Path, name: str | None, prefix: str) -> "np.ndarray":
    import jax.numpy as jnp

    from numfmt.checkpoints import loose
    from numfmt.checkpoints.finite import check_finite

    readers = loose.readers(path)
    names = [name] if name else [key for key in readers if key.startswith(prefix)] or [*readers]
    weights = [key for key in names if key.endswith(".weight")]
    names = weights if len(weights) == 1 and len(names) <= 2 else names  # and not its bias
    if len(names) != 1 or names[0] not in readers:
        listed = ", ".join([*readers][:6]) + ", ..." * (len(readers) > 6)
        raise ValueError(f"--name must pick the known matrix among those in {path}: {listed}")
    matrix = readers[names[0]]()
    if not jnp.issubdtype(matrix.dtype, jnp.floating):
        raise ValueError(f"the known weights must be floats, and {names[0]} is {matrix.dtype}")
    check_finite(names[0], matrix)
    return matrix


def _print_verdict(found: "InferredLayout") -> None:
    rows = (
        [str(rank), str(each.layout), ", ".join(map(str, each.buffers.values()))]
        + [number(figure, ".4g") for figure in each[2:]]
        for rank, each in enumerate(found.ranking[:_SHOWN], 1)
    )
    headers = ["", "Layout", "Buffers", "Score", "Correlation", "Slope", "Residual"]
    print(Table(headers, rows, 3).text())
    say("Certain." if found.certain else f"Not certain: {found.doubt}.")
    say(f"Winner: {found.layout}")
    say("Buffers: " + ", ".join(f"{role} is {name}" for role, name in found.buffers.items()))
    say(
        f"On the whole matrix: correlation {found.correlation:.4f}, slope {found.slope:.4g}, "
        f"residual {found.residual:.3g}. Gap to the next: {found.gap:.3f}."
    )


def _print_bytes(name: str, labels: list[list[str]]) -> None:
    cells = [" ".join(each) or "-" for each in labels]
    width = max(map(len, cells))
    say("", name)
    for start in range(0, len(cells), _BYTES_A_LINE):
        line = " | ".join(cell.ljust(width) for cell in cells[start : start + _BYTES_A_LINE])
        say(f"{start:4} | {line} |")
