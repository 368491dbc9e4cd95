"""The options that commands on a model share."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.output import count, within

if TYPE_CHECKING:
    from numfmt.llm.corpus import Corpus
    from numfmt.quant import Scheme

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
CALIBRATION_WINDOWS = 16
# Each is far above real use.
MOST_WINDOWS = MOST_BLOCK = MOST_BATCH = 2**16
MOST_TOKENS, MOST_ROUNDS = 2**24, 10**4


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class Method(enum.StrEnum):
    rtn = "rtn"
    gptq = "gptq"
    awq = "awq"
    smoothquant = "smoothquant"
    auto = "auto"


def listed(meaning: str, metavar: str = "NAME") -> Any:
    """An option that may be repeated, or given a list with commas."""

    def split(values: list[str] | None) -> list[str] | None:
        return values and [
            part.strip() for value in values for part in value.strip(", ").split(",")
        ]

    return typer.Option(metavar=metavar, callback=split, help=meaning)


def real(meaning: str, most: int, metavar: str = "X") -> Any:
    return within(meaning, 0, most, metavar)


Model = Annotated[str, typer.Argument(help="A hub name or link, or a folder of safetensors.")]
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


def corpus_of(text: Path | None, field: str | None, model: str | None) -> "Corpus | None":
    from numfmt.llm.corpus import Corpus

    if text is None and field is not None:
        raise ValueError("--field needs --text")
    return None if text is None else Corpus(text, field, model)


def embedding_scheme(name: str | None) -> "Scheme | None":
    if name is not None and name.lower().startswith("lossless"):
        raise ValueError(
            "--embeddings takes a scheme that rounds, such as int8; not a lossless one"
        )
    return None if name is None else schemes_named([name], None)[0]


def schemes_named(names: list[str], block: int | None) -> list["Scheme"]:
    from numfmt.llm.compression import scheme_named

    schemes = [scheme_named(name) for name in dict.fromkeys(map(str.lower, names))]
    if block is None:
        return schemes
    if not any(isinstance(each.block, int) for each in schemes):
        raise ValueError(f"--block does not apply to {', '.join(names)}, only to schemes like int4")
    return [nf.get_scheme(s, block=block) if isinstance(s.block, int) else s for s in schemes]
