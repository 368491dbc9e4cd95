"""A quantized copy of a checkpoint, and how good it is."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from numfmt.calibration.methods import Method
from numfmt.checkpoints.containers.atomic import check_output
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.containers.model_files import check_replaceable
from numfmt.checkpoints.selection import select
from numfmt.llm import evaluate
from numfmt.llm.models import transposed_types
from numfmt.llm.stored import StoredModel
from numfmt.llm.text.corpus import Corpus
from numfmt.llm.to_gguf import writing as gguf_writing
from numfmt.pipeline import scoring, streaming, verdict, writing
from numfmt.pipeline.options import Options, Schemes, corpus_of, resolve
from numfmt.pipeline.scoring import HELD_OUT_WINDOWS, HeldOut
from numfmt.pipeline.writing import Job
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Progress, Report, Stage, stages

_MOST_SCORED_BYTES = 10**9  # with no text, scoring must sample from the model


def quantize_checkpoint(
    source: Source,
    output: Source,
    scheme: Schemes | None = None,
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
    output = Path(output)
    is_gguf = output.suffix.lower() == ".gguf"
    _check_output_early(source, output, is_gguf, force)
    model = StoredModel(source)
    corpus = corpus_of(text, field, model)
    options = resolve(
        None if model.obstacle else model.config,
        scheme,
        gguf=is_gguf,
        block=block,
        method=method,
        effort=effort,
        bits=bits,
        max_kl=max_kl,
        rotate=rotate,
        activations=activations,
        embeddings=embeddings,
        static=static,
        strength=strength,
        windows=windows,
        length=length,
    )
    _check_model(model, options, corpus, score)
    stage = stages(progress)
    tokens, held_out = _windows(model, options, corpus, stage)
    job = _planned(model, options, output, force, stage)

    if score is None:
        reason = _why_not_score(job, corpus)
        score = reason is None
        if reason is not None:
            job.selection.notes.append(f"Rounded plainly, and not scored: {reason}.")
    if options.calibrates:
        outcome = writing.write_calibrated(job, tokens, held_out)
    else:
        outcome = writing.write_rounded(job, measure=score)
    quality = _scored(job, corpus, held_out) if score else {}
    return verdict.verdict_of(job, outcome, text, quality)


def _check_output_early(source: Source, output: Path, is_gguf: bool, force: bool) -> None:
    """Refuse what can be refused before anything is fetched."""
    if is_gguf:
        check_output(output, False, force, None)
    elif Path(source).exists():
        check_output(output, True, force, Path(source))
    elif not force:  # what force may replace depends on the source's files
        check_output(output, True, force, None)


def _check_model(
    model: StoredModel, options: Options, corpus: Corpus | None, score: bool | None
) -> None:
    """Refuse options that this model cannot take."""
    obstacle = model.obstacle
    if obstacle and options.targets.gguf:
        raise ValueError(f"GGUF needs an architecture that numfmt runs: {obstacle}")
    if options.calibrates and model.gguf_path:
        raise ValueError(
            "only --method rtn takes a GGUF file; calibration needs the model's folder"
        )
    if obstacle and (options.calibrates or score or corpus):
        raise ValueError(f"only --method rtn, with no text or score, takes this model: {obstacle}")
    if corpus and score is False and not options.calibrates:
        raise ValueError("--text has no use in plain rounding with --no-score")
    if not obstacle:
        scoring.check_length(model, model.config, options.length)


def _windows(
    model: StoredModel, options: Options, corpus: Corpus | None, stage: Stage
) -> tuple[np.ndarray | None, HeldOut]:
    """Cut the text into the windows to calibrate on, and those to score.

    Plain rounding is scored on the same windows as a calibration, if the text is long enough.
    """
    needed = options.windows if options.calibrates else 1
    spare = options.windows + HELD_OUT_WINDOWS - needed
    tokens = scoring.text_tokens(model, corpus, needed, options.length, spare)
    if tokens is None:
        return None, HeldOut(None, options.length, stage)
    unseen = tokens[options.windows :]
    if not options.calibrates and not len(unseen):
        unseen = tokens
    return tokens[: options.windows], HeldOut(unseen, options.length, stage)


def _planned(model: StoredModel, options: Options, output: Path, force: bool, stage: Stage) -> Job:
    """Decide what happens to each tensor, and check that the output can take the result."""
    selection = select(model.checkpoint, options.targets, transposed_types())
    if options.targets.gguf:
        if output.exists():
            check_replaceable(output, None)
        selection.notes.extend(gguf_writing.checked(model))
    else:
        check_output(output, True, force, selection.folder)
    return Job(model, options, selection, output, force, stage)


def _why_not_score(job: Job, corpus: Corpus | None) -> str | None:
    """Says why the result is not scored by default, or gives None if it is."""
    if job.model.obstacle:
        return job.model.obstacle
    if job.options.calibrates or corpus or job.model.checkpoint.nbytes <= _MOST_SCORED_BYTES:
        return None
    return "it is over 1 GB; --score or nfmt eval scores it"


def _scored(job: Job, corpus: Corpus | None, held_out: HeldOut) -> dict[str, Any]:
    """Score the output as it was written, so that a fault in it shows here."""
    try:
        original = streaming.load(job.model, samples=held_out.are_sampled)
        written = streaming.load(StoredModel(job.output))
        windows = held_out.windows(original)
        advance = job.stage("Scoring", 2 * len(windows))
        before, after = evaluate(original, [written], windows, on_window=advance)
    except ValueError as error:
        raise ValueError(
            f"wrote {job.output}, but cannot read it back and score it: {error}"
        ) from error
    return {
        "scored_on": "the model's own samples" if held_out.are_sampled else str(corpus),
        "scored_windows": len(windows),
        "length": job.options.length,
        **dataclasses.asdict(after),
        "original_perplexity": before.perplexity,
    }
