"""A quantized copy of a checkpoint, and how good it is."""

import dataclasses
from pathlib import Path
from typing import Any

from numfmt import defaults
from numfmt.checkpoints.containers.atomic import check_output
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.containers.model_files import check_replaceable
from numfmt.checkpoints.conventions import ggml
from numfmt.checkpoints.selection import select
from numfmt.llm import evaluate
from numfmt.llm.gguf.writing import header_for
from numfmt.lossless.naming import Lossless
from numfmt.pipeline import options, scoring, verdict
from numfmt.pipeline.calibration import blocks, writing
from numfmt.pipeline.calibration.passes import Method, SmoothQuant, all_of, method_name, passes_of
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike, without_rule
from numfmt.reporting import Progress, Report, Stage, stages

_BUDGET_SCHEMES = ["int4", "nvfp4", "int8"]
_GGUF_BUDGET_SCHEMES = ["q4_k", "q3_k", "q5_k", "q6_k"]
_SCORED_WINDOWS = 4
_MOST_SCORED_BYTES = 10**9  # with no text, scoring must sample from the model


def quantize_checkpoint(
    source: Source,
    output: Source,
    scheme: options.Schemes | None = None,
    *,
    block: int | None = None,
    method: Method | None = None,
    bits: float | None = None,
    activations: SchemeLike | None = None,
    embeddings: SchemeLike | None = None,
    static: bool = False,
    strength: float | None = None,
    text: Source | None = None,
    field: str | None = None,
    windows: int = defaults.CALIBRATION_WINDOWS,
    length: int | None = None,
    score: bool | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a quantized copy of a model that other tools load, and measure it.

    After an interruption, the same call goes on from the last finished block.

    Args:
      source: a hub name, a folder or a safetensors file.
      output: a new or empty folder, or a file whose name ends in `.gguf`.
      scheme: one; or with `bits`, several or None.
      block: by default the largest standard one that fits, unless a `Scheme` is given.
      method: a name or a list of passes. By default `"auto"`, or `"rtn"` for a model that cannot
        be run.
      bits: picks each layer's scheme, for at most this many bits a weight.
      activations: a scheme for the layers' inputs.
      embeddings: a scheme for the embedding and the output head.
      static: whether each layer's inputs get one calibrated scale.
      strength: SmoothQuant's. By default it is searched for.
      text: a file to calibrate on. By default, seeded samples from the model.
      field: of the file's records.
      windows: how many to calibrate on.
      length: tokens in each; by default 512.
      score: whether to measure KL. By default yes, except for plain rounding of over 1 GB.
      force: whether to replace a model that is at `output`.
      progress: called with the stage, the work done and the total.

    Returns:
      `model_bytes`, `bits_per_weight`, each weight's scheme under `quantized`, what was
      `left_alone` or `fell_back`, and if it was scored, `kl` and `perplexity`.

    Raises:
      FileExistsError: if the output exists, unless it is a model and `force` is set.
      ValueError: if a weight is not finite, or options do not go together. Nothing is written.
    """
    options.check_windows(windows, length)
    defaults.check_range("--bits", bits, 0, 64)
    given = [] if scheme is None else options.listed(scheme)
    schemes, ends = _schemes(given, block, bits), options.optional_scheme(embeddings)
    inputs, static = _inputs(activations, static, method, schemes[0])
    corpus, output, stage = options.corpus_of(text, field, source), Path(output), stages(progress)
    local = Path(source) if Path(source).exists() else None
    if gguf := output.suffix.lower() == ".gguf":
        schemes = _for_gguf(schemes, given, inputs)
        check_output(output, False, force, None)
    elif local or not force:  # what may be replaced depends on the source's files
        check_output(output, True, force, local)
    config, obstacle = options.runnable(source)
    method = ("rtn" if obstacle else "auto") if method is None else method
    passes = passes_of(method, inputs, strength)
    calibrates = bool(passes) or static or bits is not None
    if obstacle and gguf:
        raise ValueError(f"GGUF needs an architecture that numfmt runs: {obstacle}")
    if obstacle and (calibrates or score or text):
        raise ValueError(f"only --method rtn, with no text or score, takes this model: {obstacle}")
    if text and score is False and not calibrates:
        raise ValueError("--text has no use in plain rounding with --no-score")
    tokens, longest = None, defaults.CALIBRATION_LENGTH
    length = length or min(longest, config.max_length if config else longest)
    if config:
        needed = windows if calibrates else 1
        blocks.check_fits(config, windows * calibrates, length)
        scoring.check_length(source, config, length)
        spare = windows + _SCORED_WINDOWS - needed
        tokens = scoring.text_tokens(source, corpus, needed, length, spare)
    block_is_chosen = block is not None or any(map(_has_own_block, given))
    selection = select(source, schemes, inputs, block_is_chosen, ends, gguf)
    if gguf and config and selection.folder:
        if output.exists():
            check_replaceable(output, None)
        selection.notes.extend(header_for(selection.folder, config)[1])
    else:
        check_output(output, True, force, selection.folder)
    notes, size = [*selection.notes], sum(e.size for e in selection.checkpoint.entries.values())
    if score is None:
        score = not obstacle and (calibrates or text is not None or size <= _MOST_SCORED_BYTES)
        if not score:
            cause = obstacle or "it is over 1 GB; --score or nfmt eval scores it"
            notes.append(f"Rounded plainly, and not scored: {cause}.")

    if calibrates:
        request = writing.Request(passes, inputs, static, bits, windows, length)
        seen = None if tokens is None else tokens[:windows]
        outcome = writing.write_calibrated(selection, request, seen, output, force, stage)
    else:
        outcome = writing.write_rounded(selection, inputs, score, output, force, stage)
    quality = {}
    if score:
        unseen = tokens
        if tokens is not None and (calibrates or len(tokens) > windows):
            unseen = tokens[windows:]
        try:
            quality = _scored(source, output, text, unseen, length, stage)
        except ValueError as error:  # the folder is written, so the rest is still worth saying
            notes.append(f"Not scored: {error}.")
    seen_text = {"text": text and str(text), "windows": windows, "length": length}
    return verdict.Verdict(
        model=str(source),
        output=str(output),
        method=method_name(method),
        activations=inputs and inputs.name + " static" * static,
        embeddings=ends and ends.name,
        calibration=seen_text if calibrates else None,
        original_bytes=size,
        notes=notes,
        **verdict.figures(selection, outcome),
        **quality,
    )


def _schemes(given: list[SchemeLike], block: int | None, bits: float | None) -> list[Any]:
    if bits is None and len(given) != 1:
        raise ValueError("give one --scheme, or --bits to choose among several")
    if bits is not None and len(given) == 1:
        raise ValueError("--bits chooses among schemes: give --scheme twice or more, or not at all")
    if not given and block is not None:  # the only one of them whose block may vary
        return [*options.storages("int4", block), *options.storages(_BUDGET_SCHEMES[1:])]
    schemes = options.storages(given or _BUDGET_SCHEMES, block)
    if any(isinstance(each, Lossless) for each in schemes):
        raise ValueError("nfmt compress writes lossless models")
    return schemes


def _for_gguf(schemes: list[Scheme], given: list, inputs: Scheme | None) -> list[Scheme]:
    if inputs is not None:
        raise ValueError("a GGUF file has no place for --activations")
    schemes = schemes if given else [*map(get_scheme, _GGUF_BUDGET_SCHEMES)]
    for scheme in schemes:
        ggml.type_for(scheme)
    return schemes


def _has_own_block(scheme: SchemeLike) -> bool:
    """The standard INT4 block gives way to one that fits the model; any other is the caller's."""
    return isinstance(scheme, Scheme) and scheme.block != get_scheme("int4").block


def _inputs(
    given: SchemeLike | None, static: bool, method: Method | None, weights: Scheme
) -> tuple[Scheme | None, bool]:
    """The activations' scheme, and whether it takes a calibrated scale."""
    smooths = bool(all_of(passes_of(method or [], None), SmoothQuant))
    if given is None and smooths and without_rule(weights) in map(get_scheme, ("int8", "fp8")):
        given = without_rule(weights)
    if given is None:
        if static or smooths:
            raise ValueError(f"{'--static' if static else 'smoothquant'} needs --activations")
        return None, False
    scheme = get_scheme(given)
    if scheme.two_level or not static:  # servers expect a two-level scheme's tensor scale
        return scheme, scheme.two_level
    if scheme.block not in ("channel", "tensor") or scheme.scale_format is None:
        raise ValueError(f"--static is for int8 and fp8 activations, not {scheme.name}")
    return get_scheme(scheme, block="tensor"), True


def _scored(
    model: Source, output: Path, text: Any, unseen: Any, length: int, stage: Stage
) -> dict[str, Any]:
    """From the folder as it was written. With no text left, on the model's own samples."""
    samples = unseen is None or not len(unseen)
    original, written = (
        options.loaded(model, samples=samples),
        options.loaded(output, samples=False),
    )
    source = str(text)
    if samples:
        source = "the model's own samples"
        unseen = [*scoring.sampled(original, _SCORED_WINDOWS, length, stage)]
    advance = stage("Scoring", 2 * len(unseen))
    scores = evaluate(original, [written], unseen, on_window=advance)
    setting = {"scored_on": source, "scored_windows": len(unseen), "length": length}
    return setting | dataclasses.asdict(scores[1]) | {"original_perplexity": scores[0].perplexity}
