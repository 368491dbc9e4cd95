"""What each scheme would save and cost on a model."""

import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from numfmt import defaults
from numfmt.autotune.tuning import tune_if_needed
from numfmt.checkpoints.containers.folder import Source
from numfmt.llm import Llama, evaluate, loading, packing
from numfmt.lossless.naming import Storage
from numfmt.pipeline import in_memory, options, scoring, speed
from numfmt.pipeline.calibration import blocks, sensitivity, writing
from numfmt.pipeline.calibration.passes import (
    Method,
    Passes,
    SmoothQuant,
    TokenWeights,
    all_of,
    method_name,
    passes_of,
)
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike, block_text
from numfmt.reporting import Parts, Progress, Record, Rows, Stage, Table, number, stages

_WORST_SHOWN = 3


class Comparison(Rows):
    """A row for each scheme. `original` is the model's own row; `setting` says what was scored."""

    def __init__(self, rows: list[Record], original: Record, setting: Record) -> None:
        super().__init__(rows)
        self.original, self.setting = original, setting

    def _parts(self) -> Parts:
        setting = self.setting
        yield from scoring.setting_text(setting)
        if setting.method != "rtn":
            yield f"Method: {setting.method}, calibrated on other windows"
        for part in "embeddings", "activations":
            if setting[part]:
                yield f"{part.capitalize()}: {setting[part]}, in every row but the original"
        headers = ["Scheme", "Block", "Bits", "Size MB", "SQNR dB", "KL ± s.e.", "Perplexity"]
        headers += ["Top-1", "Tokens/s", "Back end"]
        yield Table(headers, map(self._cells, [self.original, *self]))
        layers, backend = setting.layers, f"{setting.backend}: {setting.backend_reason}"
        yield f"Bits and SQNR cover the {layers} quantized layers; size is the whole model's."
        yield f"Tokens/s is decoding at batch 1. Back end {backend}."
        if any(math.isnan(row.sqnr_db) for row in self):  # rescaled weights have none
            return
        yield "Worst layers, by SQNR in dB:"
        for row in self:
            worst = [f"{w.layer.removeprefix('layers/')} {w.sqnr_db:.1f}" for w in row.worst_layers]
            yield f"  {row.scheme:<10} {', '.join(worst) or 'none: every layer is exact'}"

    def _cells(self, row: Record) -> list[str]:
        return [
            row.scheme,
            block_text(row.block) if row.block else "-",
            number(row.bits_per_weight, ".2f"),
            number(row.model_bytes / 1e6, ".1f"),
            number(row.sqnr_db if math.isfinite(row.sqnr_db) else None, ".1f"),
            "-" if row is self.original else scoring.kl_text(row),
            number(row.perplexity, ".3f"),
            number(row.top1_agreement, ".1%"),
            number(row.decode_tokens_per_second, ".0f"),
            row.backend,
        ]


def compare(
    model: Source | Llama = defaults.MODEL,
    schemes: options.Schemes = defaults.COMPARED_SCHEMES,
    *,
    block: int | None = None,
    method: Method = "rtn",
    embeddings: SchemeLike | None = None,
    activations: SchemeLike | None = None,
    text: Source | None = None,
    field: str | None = None,
    windows: int = 8,
    length: int = 256,
    dtype: DTypeLike | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Round a model's blocks to each scheme, and measure its size, its KL and its speed.

    Args:
      model: a hub name, a folder, or a dense model from `llm.load_model`.
      schemes: names or `Scheme`s; `"lossless"` too.
      block: replaces the block of each scheme that has a length for one.
      method: `"rtn"`, or one that calibrates on 16 windows that are not scored.
      embeddings: a scheme for the embedding and the output head.
      activations: a scheme for the layers' inputs.
      text: a file to score. By default, seeded samples from the model.
      field: of the file's records.
      windows: how many to score.
      length: tokens in each.
      dtype: the type to compute in; by default float32, or a loaded model's own.
      progress: called with the stage, the work done and the total.

    Returns:
      A list with a row for each scheme, such as `rows[0].kl`. `rows.original` is the model's own.

    Raises:
      ValueError: if the model is already quantized or cannot be run, or options do not go together.
    """
    options.check_windows(windows, length)
    storages, stage = options.storages(schemes, block), stages(progress)
    ends, inputs = options.optional_scheme(embeddings), options.optional_scheme(activations)
    passes = passes_of(method, None)
    if inputs and passes:
        raise ValueError("--activations goes with --method rtn here; nfmt quantize calibrates both")
    if all_of(passes, SmoothQuant):
        raise ValueError("smoothquant is for quantized activations, which nfmt quantize has")
    unseen = defaults.CALIBRATION_WINDOWS * bool(passes)
    original, tokens = _model_and_text(model, text, field, (windows, length, unseen), dtype, stage)
    dense = packing.packed(original)
    shared, saved = packing.quantize_embeddings(original, ends) if ends else (dense, 0)
    # Compiling leaves a core idle, so other work runs beside it. Timing runs alone.
    with ThreadPoolExecutor(2) as pool:
        samples = (
            scoring.sampled(dense, windows, length, stage) if tokens is None else tokens[:windows]
        )
        scored = pool.submit(list, samples)
        spare = None if tokens is None else tokens[windows:]
        convert = _converter(original, len(storages), passes, inputs, spare, length, stage)
        footprints, models = [in_memory.original_footprint(original)], [dense]
        turns = [pool.submit(speed.decode_turn, dense)]
        for small, footprint in map(convert, storages):
            models.append(packing.with_embeddings(small, shared))
            size = footprint.model_bytes - saved
            footprints.append(dataclasses.replace(footprint, model_bytes=size))
            turns.append(pool.submit(speed.decode_turn, models[-1]))
        advance = stage("Scoring", windows * len(models))
        scores = evaluate(dense, models[1:], scored.result(), on_window=advance)
        rates = speed.decode_rates([t.result() for t in turns], stage("Timing", speed.ROUNDS))

    choices = [packing.backend_of(each) for each in models]
    baseline, *rows = (
        Record(_row(*each[:3]), backend=each[3].implementation, decode_tokens_per_second=each[4])
        for each in zip([None, *storages], footprints, scores, choices, rates, strict=True)
    )
    name = "the model" if isinstance(model, Llama) else model
    setting = Record(
        scoring.setting_of(name, text, windows, length, original.dtype),
        method=method_name(method),
        embeddings=ends and ends.name,
        activations=inputs and inputs.name,
        backend=choices[-1].implementation,
        backend_reason=choices[-1].reason,
        layers=len(in_memory.block_kernels(original)),
    )
    return Comparison(rows, baseline, setting)


def _model_and_text(
    model: Source | Llama, text: Any, field: str | None, sizes: tuple, dtype: Any, stage: Stage
) -> tuple[Llama, np.ndarray | None]:
    """Mistakes are found before the weights are fetched."""
    (windows, length, unseen), loaded = sizes, isinstance(model, Llama)
    config = model.config if isinstance(model, Llama) else loading.load_config(model)
    corpus = options.corpus_of(text, field, None if isinstance(model, Llama) else model)
    blocks.check_fits(config, unseen, length)
    scoring.check_length("the model" if loaded else model, config, length)
    if isinstance(model, Llama):
        if corpus is not None or np.dtype(dtype or model.dtype) != model.dtype:
            raise ValueError("a loaded model has no tokenizer and keeps its dtype; give its folder")
        if not in_memory.block_kernels(model):
            raise ValueError("the model is already quantized; llm.evaluate scores it")
        return model, None
    tokens = scoring.text_tokens(model, corpus, *sizes)
    if tokens is not None and unseen and len(tokens) == windows:
        raise ValueError(f"{text} has no window left to calibrate on; lower --windows or --length")
    if loading.is_quantized(model):
        raise ValueError(f"{model} is already quantized; nfmt eval scores it against a reference")
    tune_if_needed(np.dtype(dtype or "float32").name, stage)
    return loading.load_model(model, dtype=dtype or "float32", dense=True), tokens


def _converter(
    model: Llama,
    count: int,
    passes: Passes,
    inputs: Scheme | None,
    tokens: Any,
    length: int,
    stage: Stage,
) -> Callable[[Storage], tuple[Llama, in_memory.Footprint]]:
    """A function that gives the model in one of `count` schemes, and its footprint."""
    weights = None
    if passes and tokens is None:
        tokens = writing.own_samples(model, defaults.CALIBRATION_WINDOWS, length, stage)
    if all_of(passes, TokenWeights):
        weights = sensitivity.sensitivities(model, tokens, stage("Weighing tokens", len(tokens)))
    advance = stage("Quantizing", len(in_memory.block_kernels(model)) * count)

    def convert(scheme: Storage) -> tuple[Llama, in_memory.Footprint]:
        if passes and isinstance(scheme, Scheme) and scheme != get_scheme("bf16"):
            return in_memory.calibrate_blocks(model, scheme, passes, tokens, weights, advance)
        return in_memory.quantize_blocks(model, scheme, advance, inputs)

    return convert


def _row(scheme: Storage | None, footprint: Any, score: Any) -> dict[str, Any]:
    sizes = dataclasses.asdict(footprint)
    worst = sorted(sizes.pop("layer_sqnr_db").items(), key=lambda item: item[1])[:_WORST_SHOWN]
    return {
        "scheme": "original" if scheme is None else scheme.name,
        "block": scheme.block if isinstance(scheme, Scheme) and scheme.scale_format else None,
        **sizes,
        **dataclasses.asdict(score),
        "worst_layers": [Record(layer=name, sqnr_db=db) for name, db in worst if db != math.inf],
    }
