"""The options that commands on a model share."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.cli.output import count, within
from numfmt.defaults import MOST_TOKENS, MOST_WINDOWS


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


def listed(meaning: str, metavar: str = "NAME") -> Any:
    """An option that may be repeated, or given a list with commas."""

    def split(values: list[str] | None) -> list[str] | None:
        return values and [
            part.strip() for value in values for part in value.strip(", ").split(",")
        ]

    return typer.Option(metavar=metavar, callback=split, help=meaning)


def real(meaning: str, most: int, metavar: str = "X") -> Any:
    return within(meaning, 0, most, metavar)


Model = Annotated[
    str, typer.Argument(help="A hub name or link, a folder of safetensors, or a GGUF file.")
]
Text = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Text, JSON, CSV or parquet; else seeded samples from the model."
    ),
]
Field = Annotated[
    str | None, typer.Option(metavar="NAME", help="The records' field. Default: text or messages.")
]
Windows = Annotated[int, count("Windows to score.", MOST_WINDOWS)]
Length = Annotated[int, count("Tokens in a window.", MOST_TOKENS, 2)]
Compute = Annotated[Dtype, typer.Option(help="The type that the model computes in.")]
KvScheme = Annotated[
    str | None, typer.Option(metavar="NAME", help="Hold the KV cache in this scheme: fp8 or int8.")
]
Embeddings = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Quantize the embedding and the output head too, as in int8."
    ),
]
