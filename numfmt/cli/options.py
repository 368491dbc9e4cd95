"""The options that commands on a model share."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import numfmt as nf

if TYPE_CHECKING:
    from numfmt.quant import Scheme

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
CALIBRATION_WINDOWS = 16


class Dtype(enum.StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class Method(enum.StrEnum):
    rtn = "rtn"
    gptq = "gptq"
    awq = "awq"
    smoothquant = "smoothquant"
    auto = "auto"


Model = Annotated[str, typer.Argument(help="A hub name, or a folder of safetensors.")]
Text = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Text or .jsonl to score; else seeded samples from the model."
    ),
]
Windows = Annotated[int, typer.Option(min=1, metavar="N", help="Windows to score.")]
Length = Annotated[int, typer.Option(min=2, metavar="N", help="Tokens in a window.")]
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
