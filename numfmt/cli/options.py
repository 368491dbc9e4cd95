"""The options that commands on a model share."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.defaults import RANGES

# The headings that `--help` groups options under.
SCHEMES = "Schemes"
BUDGET = "Size or quality budget"
CALIBRATION = "Calibration"
TEXT = "Text"
RUNNING = "Running the model"
WORKLOAD = "Workload"


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class Method(enum.StrEnum):
    rtn = "rtn"
    gptq = "gptq"
    awq = "awq"
    smoothquant = "smoothquant"
    auto = "auto"


class Effort(enum.StrEnum):
    quick = "quick"
    standard = "standard"
    best = "best"


def option(meaning: str, metavar: str | None, heading: str, *flags: str) -> Any:
    """Gives an option that `--help` shows under a heading. A switch has no metavar."""
    shown = metavar or " "  # or typer would show a switch as taking a value
    return typer.Option(*flags, metavar=shown, help=meaning, rich_help_panel=heading)


def ranged(
    name: str,
    meaning: str,
    metavar: str,
    heading: str,
    ranges: Mapping[str, tuple[int, int]] = RANGES,
) -> Any:
    """Gives a number, within the range that the Python call has for the option of this name."""
    least, most = ranges[name]
    return typer.Option(min=least, max=most, metavar=metavar, help=meaning, rich_help_panel=heading)


def listed(meaning: str, metavar: str, heading: str) -> Any:
    """Gives an option that may be repeated, or given a list with commas."""

    def split(values: list[str] | None) -> list[str] | None:
        return values and [part.strip() for value in values for part in _items(value.strip(", "))]

    return typer.Option(metavar=metavar, callback=split, help=meaning, rich_help_panel=heading)


def _items(text: str) -> list[str]:
    """Split at the commas that are outside parentheses."""
    items = [""]
    for character in text:
        if character == "," and items[-1].count("(") == items[-1].count(")"):
            items.append("")
        else:
            items[-1] += character
    return items


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A hub name or link, a folder of safetensors, or a GGUF file."
    ),
]
Text = Annotated[
    Path | None,
    option("Text, JSON, CSV or parquet. Default: seeded samples from the model.", "FILE", TEXT),
]
Field = Annotated[
    str | None, option("The field of its records. Default: text or messages.", "NAME", TEXT)
]
Windows = Annotated[int, ranged("windows", "Windows to score.", "COUNT", TEXT)]
Length = Annotated[int, ranged("length", "Tokens in a window.", "TOKENS", TEXT)]
Compute = Annotated[Dtype, option("Compute in float32 or bfloat16.", "TYPE", RUNNING)]
KvScheme = Annotated[
    str | None, option("Hold the KV cache in int8, fp8, int4 or nvfp4.", "SCHEME", RUNNING)
]
Activations = Annotated[
    str | None, option("Round the layers' inputs too, such as to int8 or fp8.", "SCHEME", SCHEMES)
]
Embeddings = Annotated[
    str | None, option("Round the embedding and the output head too.", "SCHEME", SCHEMES)
]
Block = Annotated[
    int | None,
    ranged(
        "block",
        "Weights a scale. Default: the largest standard block that fits.",
        "LENGTH",
        SCHEMES,
    ),
]
