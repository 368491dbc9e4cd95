"""`nfmt quantize`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli import verdict
from numfmt.cli.options import (
    CALIBRATION_WINDOWS,
    MOST_BLOCK,
    MOST_TOKENS,
    MOST_WINDOWS,
    Embeddings,
    Field,
    Method,
    Text,
    corpus_of,
    embedding_scheme,
    listed,
    real,
    schemes_named,
)
from numfmt.cli.output import Force, JsonFile, Output, count, protect, write_json
from numfmt.cli.progress import progress
from numfmt.cli.scoring import sampled, text_tokens

if TYPE_CHECKING:
    from numfmt.quant import Scheme

_BUDGET_SCHEMES = ["int4", "nvfp4", "int8"]
_LENGTH, _SCORED_WINDOWS = 512, 4
_MOST_SCORED_BYTES = 10**9  # scoring holds the model in memory, which plain rounding need not


def quantize(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a safetensors file.")],
    output: Output,
    scheme: Annotated[
        list[str] | None,
        listed("Such as int4, nvfp4 or fp8. Several go with --bits."),
    ] = None,
    block: Annotated[
        int | None, count("Default: the largest standard one that fits.", MOST_BLOCK)
    ] = None,
    method: Annotated[
        Method | None, typer.Option(help="Default: auto for the Llama family, else rtn.")
    ] = None,
    bits: Annotated[
        float | None, real("Pick each layer's scheme, for this many bits a weight.", 64)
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
    windows: Annotated[int, count("Windows to calibrate on.", MOST_WINDOWS)] = CALIBRATION_WINDOWS,
    length: Annotated[
        int | None, count(f"Tokens in a window. Default: {_LENGTH}.", MOST_TOKENS, 2)
    ] = None,
    score: Annotated[
        bool | None, typer.Option(help="Measure the result. Default: yes, but for rtn over 1 GB.")
    ] = None,
    force: Force = False,
    json_file: JsonFile = None,
) -> None:
    """Write a quantized copy of a model that other tools load, and say how good it is.

    After an interruption, the same command goes on from the last finished block.

    Example: nfmt quantize HuggingFaceTB/SmolLM2-135M --scheme nvfp4 -o ./small
    """
    schemes, ends = _schemes(scheme or [], block, bits), embedding_scheme(embeddings)
    from numfmt.checkpoints.atomic import check_output
    from numfmt.checkpoints.selection import select
    from numfmt.llm import calibration, quantizing

    inputs, static = _inputs(activations, static, method, schemes)
    protect([json_file], model, text, output)
    corpus, local = corpus_of(text, field, model), Path(model) if Path(model).exists() else None
    if local or not force:  # what may be replaced depends on the source's files
        check_output(output, True, force, local)
    limit, obstacle = _positions(model)
    method = method or (Method.rtn if obstacle else Method.auto)
    steps = calibration.steps_of(method, inputs)
    calibrates = method != Method.rtn or static or bits is not None
    if obstacle and (calibrates or score or text):
        raise ValueError(f"only --method rtn, with no text or score, takes this model: {obstacle}")
    if strength is not None and steps.scaling != "smoothquant":
        raise ValueError("--strength is for smoothquant, and for auto with int8 activations")
    if text and score is False and not calibrates:
        raise ValueError("--text has no use in plain rounding with --no-score")
    length = length or min(_LENGTH, limit)
    tokens = None
    if not obstacle:
        needed = windows if calibrates else 1
        calibration.check_fits(nf.llm.loading.load_config(model), windows * calibrates, length)
        tokens = text_tokens(model, corpus, needed, length, windows + _SCORED_WINDOWS - needed)
    selection = select(model, schemes, inputs, block is not None, ends)
    check_output(output, True, force, selection.folder)
    notes, size = [*selection.notes], sum(e.size for e in selection.checkpoint.entries.values())
    if score is None:
        score = not obstacle and (calibrates or text is not None or size <= _MOST_SCORED_BYTES)
        if not score:
            cause = obstacle or "it is over 1 GB, and nfmt eval would hold it in memory"
            notes.append(f"Rounded plainly, and not scored: {cause}.")

    quality = None
    with progress() as stage:
        if calibrates:
            request = quantizing.Request(steps, inputs, static, strength, bits, windows, length)
            seen = None if tokens is None else tokens[:windows]
            outcome = quantizing.write_calibrated(selection, request, seen, output, force, stage)
        else:
            outcome = quantizing.write_rounded(selection, inputs, score, output, force, stage)
        if score:
            spare = tokens is not None and (calibrates or len(tokens) > windows)
            unseen = tokens[windows:] if tokens is not None and spare else tokens
            try:
                quality = _scored(model, output, text, unseen, length, stage)
            except ValueError as error:  # the folder is written, so the rest is still worth saying
                notes.append(f"Not scored: {error}.")

    seen_text = {"text": text and str(text), "windows": windows, "length": length}
    result = {
        "model": model,
        "method": method,
        "activations": inputs and inputs.name + " static" * static,
        "embeddings": ends and ends.name,
        "calibration": seen_text if calibrates else None,
        "original_bytes": size,
        "notes": notes,
    }
    result = verdict.of(result, selection, outcome)
    verdict.show(output, result, quality)
    write_json(json_file, result | (quality or {}))


def _schemes(names: list[str], block: int | None, bits: float | None) -> list["Scheme"]:
    if any(name.lower().startswith("lossless") for name in names):
        raise ValueError("nfmt compress writes lossless models")
    if bits is None and len(names) != 1:
        raise ValueError("give one --scheme, or --bits to choose among several")
    if bits is not None and len(names) == 1:
        raise ValueError("--bits chooses among schemes: give --scheme twice or more, or not at all")
    if not names and block is not None:  # the only one of them whose block may vary
        return [*schemes_named(["int4"], block), *schemes_named(_BUDGET_SCHEMES[1:], None)]
    return schemes_named(names or _BUDGET_SCHEMES, block)


def _inputs(
    name: str | None, static: bool, method: Method | None, schemes: list["Scheme"]
) -> tuple["Scheme | None", bool]:
    """The activations' scheme, and whether it takes a calibrated scale."""
    if name is None and method == Method.smoothquant and schemes[0].name in ("int8", "fp8"):
        name = schemes[0].name
    if name is None:
        if static or method == Method.smoothquant:
            raise ValueError(f"{'--static' if static else 'smoothquant'} needs --activations")
        return None, False
    scheme = nf.get_scheme(name)
    if scheme.two_level or not static:  # servers expect a two-level scheme's tensor scale
        return scheme, scheme.two_level
    if scheme.block not in ("channel", "tensor") or scheme.scale_format is None:
        raise ValueError(f"--static is for int8 and fp8 activations, not {scheme.name}")
    return nf.get_scheme(scheme, block="tensor"), True


def _positions(model: str) -> tuple[int, str | None]:
    """How many the model has, or why it cannot be run here."""
    try:
        return nf.llm.loading.load_config(model).max_length, None
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and not Path(model).exists():
            raise
        return _LENGTH, str(error)


def _scored(
    model: str, output: Path, text: Path | None, unseen: Any, length: int, stage: Any
) -> dict[str, Any]:
    """From the folder as it was written. With no text left, on the model's own samples."""
    original, written = nf.llm.load_model(model), nf.llm.load_model(output)
    source = str(text)
    if unseen is None or not len(unseen):
        source = "the model's own samples"
        unseen = [*sampled(original, _SCORED_WINDOWS, length, stage)]
    advance = stage("Scoring", 2 * len(unseen))
    scores = nf.llm.evaluate(original, [written], unseen, on_window=advance)
    setting = {"scored_on": source, "scored_windows": len(unseen), "length": length}
    return setting | dataclasses.asdict(scores[1]) | {"original_perplexity": scores[0].perplexity}
