"""What each scheme would save and cost on a model."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from numfmt import defaults
from numfmt.calibration import methods
from numfmt.calibration.engine import Calibration
from numfmt.calibration.methods import Method, method_name, passes_of
from numfmt.calibration.protocol import Passes, needs_of
from numfmt.checkpoints import rounding, sources
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.finite import check_finite
from numfmt.checkpoints.selection import Selection, select
from numfmt.llm import Decoder, Score, evaluate, loading, packing
from numfmt.llm.calibration.network import LanguageModel, check_fits, own_samples
from numfmt.llm.model import is_streamed
from numfmt.lossless import compress
from numfmt.lossless.naming import Storage
from numfmt.ops import Choice
from numfmt.pipeline import in_memory, options, scoring, speed
from numfmt.pipeline.resuming import FileStore
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike, block_text
from numfmt.reporting import Parts, Progress, Record, Rows, Stage, Table, number, stages

_WORST_SHOWN = 3
_NOT_TIMED = Choice("none", "the model does not fit in memory, so it is not timed")


class Comparison(Rows):
    """A row for each scheme. `original` is the model's own row; `setting` says what was scored.

    `others` has the size and scores of each model that was scored beside them.
    """

    def __init__(
        self, rows: list[Record], original: Record, setting: Record, others: Sequence[Record] = ()
    ) -> None:
        super().__init__(rows)
        self.original, self.setting, self.others = original, setting, [*others]

    def _parts(self) -> Parts:
        setting = self.setting
        yield from (
            [f"Model: {setting.model}"] if setting.not_scored else scoring.setting_text(setting)
        )
        if setting.method != "rtn":
            yield f"Method: {setting.method}, calibrated on other windows"
        for part in "embeddings", "activations":
            if setting[part]:
                yield f"{part.capitalize()}: {setting[part]}, in every row but the original"
        headers = ["Scheme", "Block", "Bits", "Size MB", "SQNR dB", "KL ± s.e.", "Perplexity"]
        headers += ["Top-1", "Tokens/s", "Back end"]
        yield Table(headers, map(self._cells, [self.original, *self]))
        yield f"Bits and SQNR cover the {setting.layers} quantized layers; size is the model's."
        if setting.not_scored:
            yield f"There is no KL or speed, as the model cannot be run: {setting.not_scored}."
        else:
            backend = f"{setting.backend}: {setting.backend_reason}"
            yield f"Tokens/s is decoding at batch 1. Back end {backend}."
        if self.others:
            cells = (
                [row.name, number(row.model_bytes / 1e6, ".1f"), scoring.kl_text(row)]
                for row in self.others
            )
            yield Table(["Beside them", "Size MB", "KL ± s.e."], cells)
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
            "-" if row is self.original or row.kl is None else scoring.kl_text(row),
            number(row.perplexity, ".3f"),
            number(row.top1_agreement, ".1%"),
            number(row.decode_tokens_per_second, ".0f"),
            row.backend or "-",
        ]


def compare(
    model: Source | Decoder = defaults.MODEL,
    schemes: options.Schemes = defaults.COMPARED_SCHEMES,
    *,
    block: int | None = None,
    method: Method = "rtn",
    effort: str | None = None,
    beside: Sequence[Source] = (),
    plain: bool = False,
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
      effort: in place of a method, as in `quantize_checkpoint`.
      beside: stored copies of the model, such as other tools', to score on the same windows.
      plain: whether to score each scheme rounded plainly too, if the method calibrates.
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
      For an architecture that cannot be run, only sizes and SQNR are not None.

    Raises:
      ValueError: if the model is already quantized, or options do not go together.
    """
    options.check_windows(windows, length)
    storages, stage = options.storages(schemes, block), stages(progress)
    ends, inputs = options.optional_scheme(embeddings), options.optional_scheme(activations)
    method = methods.chosen(None if method == "rtn" else method, effort, "rtn")
    passes = passes_of(method, None)
    if inputs and passes:
        raise ValueError("--activations goes with --method rtn here; nfmt quantize calibrates both")
    if needs_of(passes).activations:
        raise ValueError("smoothquant is for quantized activations, which nfmt quantize has")
    unseen = methods.usual_windows(method) * bool(passes)
    if not isinstance(model, Decoder) and (obstacle := options.runnable(model)[1]):
        if passes or inputs or text or beside:
            raise ValueError(f"only sizes and weight errors can be had for this model: {obstacle}")
        return _weights_alone(model, storages, ends, obstacle, stage)
    beside = [beside] if isinstance(beside, str | Path) else beside
    for source in beside:  # so that a wrong path is found before any work
        loading.load_config(source)
    original, tokens = _model_and_text(
        model, text, field, (windows, length, unseen), dtype, len(storages), stage
    )
    dense, timed = packing.packed(original), not is_streamed(original)
    shared, saved = packing.quantize_embeddings(original, ends) if ends else (dense, 0)
    # Compiling leaves a core idle, so other work runs beside it. Timing runs alone.
    with ThreadPoolExecutor(2) as pool, tempfile.TemporaryDirectory() as folder:
        samples = (
            scoring.sampled(dense, windows, length, stage) if tokens is None else tokens[:windows]
        )
        scored = pool.submit(list, samples)
        if not timed:  # a streamed model's blocks are read by one thread at a time
            scored.result()
        spare = None if tokens is None else tokens[windows:]
        convert = _converter(
            original, len(storages), passes, inputs, spare, (unseen, length), folder, stage
        )
        footprints, models = [in_memory.original_footprint(original)], [dense]
        turns = [pool.submit(speed.decode_turn, dense)] if timed else []
        for small, footprint in map(convert, storages):
            models.append(packing.with_embeddings(small, shared))
            footprint.rest -= saved
            footprints.append(footprint)
            turns += [pool.submit(speed.decode_turn, models[-1])] if timed else []
        others = [_stored_copy(source, original.dtype) for source in beside]
        for each in storages if plain and passes else ():
            small, footprint = in_memory.quantize_blocks(original, each)
            footprint.rest -= saved
            others.append(
                _Other(
                    f"{each.name}, plain",
                    each.name,
                    packing.with_embeddings(small, shared),
                    footprint,
                )
            )
        advance = stage("Scoring", windows * (len(models) + len(others)))
        every = [*models[1:], *(other.model for other in others)]
        scores = evaluate(dense, every, scored.result(), on_window=advance)
        rates = speed.decode_rates([t.result() for t in turns], stage("Timing", speed.ROUNDS))

    choices = [packing.backend_of(each) if timed else _NOT_TIMED for each in models]
    baseline, *rows = (
        Record(_row(*each[:3]), backend=each[3].implementation, decode_tokens_per_second=each[4])
        for each in zip(
            [None, *storages],
            footprints,
            scores[: len(models)],
            choices,
            rates or list[Any]([None] * len(models)),
            strict=True,
        )
    )
    name = "the model" if isinstance(model, Decoder) else model
    setting = Record(
        scoring.setting_of(name, text, windows, length, original.dtype),
        method=method_name(method),
        embeddings=ends and ends.name,
        activations=inputs and inputs.name,
        backend=choices[-1].implementation,
        backend_reason=choices[-1].reason,
        layers=len(footprints[0].layers),
        not_scored=None,
    )
    return Comparison(rows, baseline, setting, [*map(_Other.row, others, scores[len(models) :])])


class _Other(NamedTuple):
    name: str
    scheme: str | None
    model: Decoder
    footprint: in_memory.Footprint

    def row(self, score: Score) -> Record:
        size = self.footprint.model_bytes
        return Record(
            dataclasses.asdict(score), name=self.name, scheme=self.scheme, model_bytes=size
        )


def _stored_copy(source: Source, dtype: Any) -> _Other:
    model = options.loaded(source, samples=False, dtype=dtype)
    return _Other(str(source), None, model, in_memory.Footprint(options.stored_bytes(source)))


def _model_and_text(
    model: Source | Decoder,
    text: Any,
    field: str | None,
    sizes: tuple,
    dtype: Any,
    copies: int,
    stage: Stage,
) -> tuple[Decoder, np.ndarray | None]:
    """Mistakes are found before the weights are fetched."""
    (windows, length, unseen), loaded = sizes, isinstance(model, Decoder)
    config = model.config if isinstance(model, Decoder) else loading.load_config(model)
    corpus = options.corpus_of(text, field, None if isinstance(model, Decoder) else model)
    check_fits(config, unseen, length)
    scoring.check_length("the model" if loaded else model, config, length)
    if isinstance(model, Decoder):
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
    streamed = not options.fits(options.stored_bytes(model) * (2 + copies / 2))
    return loading.load_model(
        model, dtype=dtype or "float32", dense=True, streamed=streamed
    ), tokens


def _weights_alone(
    source: Source, storages: list[Storage], ends: Any, obstacle: str, stage: Stage
) -> Comparison:
    """For a model that cannot be run here, one tensor at a time."""
    selection = select(
        source, [get_scheme("bf16")], None, False, ends, transposed=options.transposed_types()
    )
    chosen, footprints = (
        {*selection.weights},
        [in_memory.Footprint(0) for _ in range(len(storages) + 1)],
    )
    advance = stage("Quantizing", len(chosen))
    for name, stored in selection.checkpoint.tensors():
        check_finite(name, w := sources.dense(stored))
        if name not in chosen:
            small = rounding.as_selected(selection, name, w)
            for index, footprint in enumerate(footprints):
                footprint.rest += (small if index else w).nbytes
            continue
        footprints[0].add(name, w, w)
        for each, footprint in zip(storages, footprints[1:], strict=True):
            footprint.add(name, w, _stored(selection, name, w, each))
        advance()
    missing = dict.fromkeys(
        [
            *(field.name for field in dataclasses.fields(Score)),
            "backend",
            "decode_tokens_per_second",
        ]
    )
    baseline, *rows = (
        Record(_row(*each), **missing) for each in zip([None, *storages], footprints, strict=True)
    )
    setting = Record(
        model=str(source),
        method="rtn",
        embeddings=ends and ends.name,
        activations=None,
        layers=len(chosen),
        not_scored=obstacle,
    )
    return Comparison(rows, baseline, setting)


def _stored(selection: Selection, name: str, w: np.ndarray, storage: Storage) -> Any:
    if isinstance(storage, Scheme):
        return rounding.weight_in(selection, name, w, storage)
    if w.dtype.name != "bfloat16":
        raise ValueError(f"lossless layouts hold bfloat16, not {w.dtype}")
    return compress(w, storage.layout)


def _converter(
    model: Decoder,
    count: int,
    passes: Passes,
    inputs: Scheme | None,
    tokens: Any,
    shape: tuple[int, int],
    folder: str,
    stage: Stage,
) -> Callable[[Storage], tuple[Decoder, in_memory.Footprint]]:
    """A function that gives the model in one of `count` schemes, and its footprint."""
    if passes and tokens is None:
        tokens = own_samples(model, *shape, stage)
    store = FileStore(Path(folder, "model"))
    calibration = Calibration(LanguageModel(model, tokens, store, stage), passes, store, stage)
    if passes:
        calibration.prepare()
    advance = stage("Quantizing", len(model.layers) * count)

    def convert(scheme: Storage) -> tuple[Decoder, in_memory.Footprint]:
        if passes and isinstance(scheme, Scheme) and scheme != get_scheme("bf16"):
            return in_memory.calibrate_blocks(model, calibration, scheme, advance)
        return in_memory.quantize_blocks(model, scheme, advance, inputs)

    return convert


def _row(
    scheme: Storage | None, footprint: in_memory.Footprint, score: Any = None
) -> dict[str, Any]:
    errors = [(db, name) for name, (*_, db, _) in footprint.layers.items() if math.isfinite(db)]
    return {
        "scheme": "original" if scheme is None else scheme.name,
        "block": scheme.block if isinstance(scheme, Scheme) and scheme.scale_format else None,
        **{key: getattr(footprint, key) for key in ("bits_per_weight", "model_bytes", "sqnr_db")},
        **(dataclasses.asdict(score) if score else {}),
        "worst_layers": [
            Record(layer=name, sqnr_db=db) for db, name in sorted(errors)[:_WORST_SHOWN]
        ],
    }
