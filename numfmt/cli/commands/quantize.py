"""`nfmt quantize`."""

from typing import Annotated

import numfmt as nf
from numfmt.cli.options import (
    BUDGET,
    CALIBRATION,
    SCHEMES,
    TEXT,
    Activations,
    Block,
    Effort,
    Embeddings,
    Field,
    Method,
    Model,
    Text,
    listed,
    option,
    ranged,
)
from numfmt.cli.output import OUTPUT, Force, JsonFile, Output, protect, show
from numfmt.cli.progress import progress
from numfmt.defaults import (
    CALIBRATION_LENGTH,
    CALIBRATION_WINDOWS,
    QUICK_WINDOWS,
)


def quantize(
    model: Model,
    scheme: Annotated[
        list[str] | None,
        listed(
            "Such as int4, nvfp4 or fp8; or q4_k, with -o NAME.gguf. A budget takes several.",
            "SCHEME",
            SCHEMES,
        ),
    ] = None,
    block: Block = None,
    activations: Activations = None,
    static: Annotated[
        bool, option("Give each layer's inputs one calibrated scale.", None, SCHEMES, "--static")
    ] = False,
    embeddings: Embeddings = None,
    bits: Annotated[
        float | None,
        ranged("bits", "Pick each layer's scheme, for this many bits a parameter.", "BITS", BUDGET),
    ] = None,
    max_kl: Annotated[
        float | None,
        ranged(
            "max_kl", "Pick each layer's scheme, for the least size within this KL.", "NATS", BUDGET
        ),
    ] = None,
    effort: Annotated[
        Effort | None,
        option(
            "quick, standard or best. Default: standard, if numfmt runs the model.",
            "EFFORT",
            CALIBRATION,
        ),
    ] = None,
    method: Annotated[
        Method | None,
        option(
            "rtn, gptq, awq, smoothquant or auto, in place of an effort.", "METHOD", CALIBRATION
        ),
    ] = None,
    rotate: Annotated[
        bool | None,
        option(
            "Let layers rotate their inputs. Default: if only numfmt reads the result.",
            None,
            CALIBRATION,
        ),
    ] = None,
    strength: Annotated[
        float | None,
        ranged("strength", "SmoothQuant's strength. Default: searched for.", "ALPHA", CALIBRATION),
    ] = None,
    text: Text = None,
    field: Field = None,
    windows: Annotated[
        int | None,
        ranged(
            "windows",
            f"Windows to calibrate on. Default: {CALIBRATION_WINDOWS}; {QUICK_WINDOWS} if quick.",
            "COUNT",
            TEXT,
        ),
    ] = None,
    length: Annotated[
        int | None,
        ranged("length", f"Tokens in a window. Default: {CALIBRATION_LENGTH}.", "TOKENS", TEXT),
    ] = None,
    *,
    output: Output,
    score: Annotated[
        bool | None,
        option("Measure the result. Default: yes, except for rtn over 1 GB.", None, OUTPUT),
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
