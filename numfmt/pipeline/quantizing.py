"""A quantized copy of a checkpoint, and how good it is."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from numfmt import defaults
from numfmt.calibration import methods
from numfmt.calibration.methods import Method, method_name, passes_of
from numfmt.calibration.protocol import needs_of
from numfmt.checkpoints.containers.atomic import check_output
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.containers.model_files import check_replaceable
from numfmt.checkpoints.conventions import own
from numfmt.checkpoints.selection import select
from numfmt.checkpoints.sources import gguf_path
from numfmt.llm import Decoder, evaluate
from numfmt.llm.calibration.network import check_fits
from numfmt.llm.gguf import writing as gguf_writing
from numfmt.pipeline import options, scheme_options, scoring, verdict, writing
from numfmt.quant import get_scheme
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Progress, Report, Stage, stages

_SCORED_WINDOWS = 4
_MOST_SCORED_BYTES = 10**9  # with no text, scoring must sample from the model


def quantize_checkpoint(
    source: Source,
    output: Source,
    scheme: options.Schemes | None = None,
    *,
    block: int | None = None,
    method: Method | None = None,
    effort: str | None = None,
    bits: float | None = None,
    max_kl: float | None = None,
    rotate: bool | None = None,
    activations: SchemeLike | None = None,
    embeddings: SchemeLike | None = None,
    static: bool = False,
    strength: float | None = None,
    text: Source | None = None,
    field: str | None = None,
    windows: int | None = None,
    length: int | None = None,
    score: bool | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write a quantized copy of a model that other tools load, and measure it.

    After an interruption, the same call goes on from the last finished step.

    Args:
      source: a hub name, a folder or a safetensors file.
      output: a new or empty folder, or a file whose name ends in `.gguf`.
      scheme: one; or with `bits` or `max_kl`, several or None.
      block: by default the largest standard one that fits, unless a `Scheme` is given.
      method: a name or a list of passes, in place of an effort.
      effort: `"quick"`, `"standard"` or `"best"`. By default `"standard"`, or plain rounding for
        a model that cannot be run.
      bits: picks each layer's scheme, for at most this many bits a parameter, with the embedding
        and the head. If schemes or a method are named, it counts the quantized weights alone.
      max_kl: picks each layer's scheme, for the smallest model within this KL divergence.
      rotate: whether layers may rotate their inputs as they run. By default, under an effort, if
        only numfmt reads the result.
      activations: a scheme for the layers' inputs.
      embeddings: a scheme for the embedding and the output head.
      static: whether each layer's inputs get one calibrated scale.
      strength: SmoothQuant's. By default it is searched for.
      text: a file to calibrate on. By default, seeded samples from the model.
      field: of the file's records.
      windows: how many to calibrate on; by default 16, or 4 for `"quick"`.
      length: tokens in each; by default 512.
      score: whether to measure KL. By default yes, except for plain rounding of over 1 GB.
      force: whether to replace a model that is at `output`.
      progress: called with the stage, the work done and the total.

    Returns:
      `model_bytes`, `bits_per_weight`, `bits_per_parameter`, each weight's scheme under
      `quantized`, what was `left_alone`, `rotated` or `fell_back`, the held-out KL at each check of
      `distillation`, what other tools' `loaders` do with a folder, and if it was scored, `kl` and
      `perplexity`.

    Raises:
      FileExistsError: if the output exists, unless it is a model and `force` is set.
      ValueError: if a weight is not finite, or options do not go together. Nothing is written.
        Also if what was written cannot be read back and scored.
    """
    named, method = method, methods.chosen(method, effort, "standard")
    windows = methods.usual_windows(method) if windows is None else windows
    options.check_windows(windows, length)
    picks = scheme_options.picking_option(bits, max_kl)
    given = [] if scheme is None else options.listed(scheme)
    whole = bool(picks) and not given and methods.is_effort(method)
    schemes, ends = (
        scheme_options.weight_schemes(given, block, picks, whole),
        options.optional_scheme(embeddings),
    )
    inputs, static = scheme_options.input_scheme(activations, static, named, schemes[0])
    corpus, output, stage = options.corpus_of(text, field, source), Path(output), stages(progress)
    local = Path(source) if Path(source).exists() else None
    if gguf := output.suffix.lower() == ".gguf":
        schemes = scheme_options.for_gguf(schemes, given, inputs, whole, rotate)
        check_output(output, False, force, None)
    elif local or not force:  # what may be replaced depends on the source's files
        check_output(output, True, force, local)
    config, obstacle = options.runnable(source)
    method = "rtn" if obstacle and named is None and effort is None else method
    passes = passes_of(method, inputs, strength)
    calibrates = bool(passes or static or picks or rotate)
    if obstacle and gguf:
        raise ValueError(f"GGUF needs an architecture that numfmt runs: {obstacle}")
    if calibrates and gguf_path(source):
        raise ValueError(
            "only --method rtn takes a GGUF file; calibration needs the model's folder"
        )
    if obstacle and (calibrates or score or text):
        raise ValueError(f"only --method rtn, with no text or score, takes this model: {obstacle}")
    if text and score is False and not calibrates:
        raise ValueError("--text has no use in plain rounding with --no-score")
    tokens, longest = None, defaults.CALIBRATION_LENGTH
    length = length or min(longest, config.max_length if config else longest)
    if config:
        needed = windows if calibrates else 1
        check_fits(config, windows * calibrates, length, needs_of(passes))
        scoring.check_length(source, config, length)
        spare = windows + _SCORED_WINDOWS - needed
        tokens = scoring.text_tokens(source, corpus, needed, length, spare)
    block_is_chosen = block is not None or any(map(scheme_options.has_own_block, given))
    # Tables that pick no scheme, such as learned positions, take this one.
    tables = ends or (get_scheme("int8") if whole and not gguf else None)
    may_rotate = rotate is None and methods.is_effort(method)
    selection = select(
        source,
        schemes,
        inputs,
        block_is_chosen,
        tables,
        gguf,
        static=static,
        may_rotate=may_rotate,
        transposed=options.transposed_types(),
    )
    if rotate or (may_rotate and selection.tool == own.NAME):
        passes = methods.rotating_online(passes)
    if gguf and config:
        if output.exists():
            check_replaceable(output, None)
        selection.notes.extend(gguf_writing.checked(selection.checkpoint, config))
    else:
        check_output(output, True, force, selection.folder)
    notes, size = [*selection.notes], sum(e.size for e in selection.checkpoint.entries.values())
    if score is None:
        score = not obstacle and (calibrates or text is not None or size <= _MOST_SCORED_BYTES)
        if not score:
            cause = obstacle or "it is over 1 GB; --score or nfmt eval scores it"
            notes.append(f"Rounded plainly, and not scored: {cause}.")

    unseen = _Unseen(tokens, windows, calibrates, length, stage)
    if calibrates:
        budget = bits, max_kl, whole, whole and ends is None
        request = writing.Request(passes, inputs, static, windows, length, *budget)
        seen = None if tokens is None else tokens[:windows]
        outcome = writing.write_calibrated(selection, request, seen, unseen, output, force, stage)
    else:
        outcome = writing.write_rounded(selection, inputs, score, output, force, stage)
    quality = _scored(source, output, text, unseen, stage) if score else {}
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


class _Unseen:
    """Gives the windows to score: what is left of the text, or else the model's own samples."""

    def __init__(self, tokens: Any, used: int, calibrates: bool, length: int, stage: Stage) -> None:
        if tokens is not None and (calibrates or len(tokens) > used):
            tokens = tokens[used:]
        self.sampled = tokens is None or not len(tokens)
        self._windows, self.length, self._stage = None if self.sampled else tokens, length, stage

    def __call__(self, model: Decoder) -> np.ndarray:
        if self._windows is None:
            self._windows = np.stack(
                [*scoring.sampled(model, _SCORED_WINDOWS, self.length, self._stage)]
            )
        return self._windows


def _scored(
    model: Source, output: Path, text: Any, unseen: _Unseen, stage: Stage
) -> dict[str, Any]:
    """Scores the folder as it was written, so a fault in it shows here."""
    try:
        original = options.loaded(model, samples=unseen.sampled)
        written = options.loaded(output, samples=False)
        windows = unseen(original)
        advance = stage("Scoring", 2 * len(windows))
        scores = evaluate(original, [written], windows, on_window=advance)
    except ValueError as error:
        raise ValueError(
            f"wrote {output}, but cannot read it back and score it: {error}"
        ) from error
    source = "the model's own samples" if unseen.sampled else str(text)
    setting = {"scored_on": source, "scored_windows": len(windows), "length": unseen.length}
    return setting | dataclasses.asdict(scores[1]) | {"original_perplexity": scores[0].perplexity}
