"""`nfmt quantize`."""

from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    Effort,
    Embeddings,
    Field,
    Method,
    Text,
    listed,
    real,
)
from numfmt.cli.output import Force, JsonFile, Output, count, protect, show
from numfmt.cli.progress import progress
from numfmt.defaults import (
    CALIBRATION_LENGTH,
    CALIBRATION_WINDOWS,
    MOST_BLOCK,
    MOST_TOKENS,
    MOST_WINDOWS,
    QUICK_WINDOWS,
)


def quantize(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a safetensors file.")],
    output: Output,
    scheme: Annotated[
        list[str] | None,
        listed("Such as int4, nvfp4 or fp8; or q4_k, with -o NAME.gguf. Several go with --bits."),
    ] = None,
    block: Annotated[
        int | None, count("Default: the largest standard one that fits.", MOST_BLOCK)
    ] = None,
    effort: Annotated[
        Effort | None,
        typer.Option(help="Default: standard if numfmt runs the model, else plain rounding."),
    ] = None,
    method: Annotated[
        Method | None, typer.Option(help="One method, in place of an effort.")
    ] = None,
    bits: Annotated[
        float | None, real("Pick each layer's scheme, for this many bits a parameter.", 64)
    ] = None,
    max_kl: Annotated[
        float | None, real("Pick each layer's scheme, for the least size within this KL.", 64)
    ] = None,
    rotate: Annotated[
        bool | None,
        typer.Option(help="Let layers rotate their inputs. Default: if only numfmt reads it."),
    ] = None,
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Round layers' inputs too: int8, fp8, nvfp4.")
    ] = None,
    embeddings: Embeddings = None,
    static: Annotated[
        bool, typer.Option("--static", help="One calibrated scale for each layer's inputs.")
    ] = False,
    strength: Annotated[float | None, real("SmoothQuant's. Default: searched for.", 1)] = None,
    text: Text = None,
    field: Field = None,
    windows: Annotated[
        int | None,
        count(
            f"Windows to calibrate on. Default: {CALIBRATION_WINDOWS}; {QUICK_WINDOWS} if quick.",
            MOST_WINDOWS,
        ),
    ] = None,
    length: Annotated[
        int | None, count(f"Tokens in a window. Default: {CALIBRATION_LENGTH}.", MOST_TOKENS, 2)
    ] = None,
    score: Annotated[
        bool | None, typer.Option(help="Measure the result. Default: yes, but for rtn over 1 GB.")
    ] = None,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Write a quantized copy of a model that other tools load, and say how good it is.

    After an interruption, the same command goes on from the last finished step.

    Example: nfmt quantize HuggingFaceTB/SmolLM2-135M --scheme nvfp4 -o ./small
    """
    protect([json_file], model, text, output)
    with progress() as report:
        result = nf.quantize_checkpoint(
            model,
            output,
            scheme,
            method=method and method.value,
            block=block,
            effort=effort and effort.value,
            bits=bits,
            max_kl=max_kl,
            rotate=rotate,
            activations=activations,
            embeddings=embeddings,
            static=static,
            strength=strength,
            text=text,
            field=field,
            windows=windows,
            length=length,
            score=score,
            force=force,
            progress=report,
        )
    show(result, json_file)
