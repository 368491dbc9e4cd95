"""Results on stdout and in JSON files, and the options that name outputs."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from numfmt.reporting import Report, printable


def writable(path: Path | None) -> Path | None:
    """Refuse an output path now, rather than after minutes of work."""
    if path is None:
        return None
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ValueError(f"cannot write {path}: {cause}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")
    return path


OUTPUT = "Output"  # the heading of these options in `--help`
JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json",
        metavar="FILE",
        callback=writable,
        help="Also write the results here.",
        rich_help_panel=OUTPUT,
    ),
]
Output = Annotated[
    Path,
    typer.Option("--output", "-o", metavar="PATH", help="What to write.", rich_help_panel=OUTPUT),
]
Force = Annotated[
    bool,
    typer.Option(
        "--force", metavar=" ", help="Replace a model that is there.", rich_help_panel=OUTPUT
    ),
]


def protect(
    reports: Iterable[Path | None], *used: str | Path | None, whole_folders: bool = False
) -> None:
    """Refuse a `--json` or `--plot` that would overwrite another file of this command."""
    from numfmt.checkpoints.containers.model_files import check_report

    taken = [each for each in used if each is not None]
    for report in filter(None, reports):
        check_report(report, taken, whole_folders)
        taken.append(report)


def say(*lines: str, file: TextIO | None = None) -> None:
    print(*map(printable, lines), sep="\n", file=file, flush=True)


def write_json(path: Path | None, content: Any) -> None:
    if path is not None:
        path.write_text(json.dumps(_strict(content), indent=2) + "\n", encoding="utf-8")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(result: Report, json_file: Path | None) -> None:
    print(result, flush=True)
    write_json(json_file, result)
