"""What each scheme would save and cost on a model."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from numfmt import defaults
from numfmt.calibration import methods
from numfmt.calibration.methods import Method
from numfmt.calibration.results import Store
from numfmt.checkpoints import rounding, sources
from numfmt.checkpoints.containers.folder import Source
from numfmt.checkpoints.finite import check_finite
from numfmt.checkpoints.selection import Targets, WeightShapes, fit, select
from numfmt.emulation import accumulators
from numfmt.emulation import linear as emulated
from numfmt.formats import get_format
from numfmt.llm import Config, Decoder, Score, evaluate, packing
from numfmt.llm.calibration.blocks import layer_groups
from numfmt.llm.calibration.tables import Key
from numfmt.llm.files.naming import EMBEDDING, HEAD
from numfmt.llm.model import is_streamed
from numfmt.llm.models import transposed_types
from numfmt.llm.stored import StoredModel
from numfmt.llm.text.corpus import Corpus
from numfmt.lossless import compress
from numfmt.lossless.naming import Storage, get_storage
from numfmt.ops import Choice
from numfmt.pipeline import in_memory, scoring, speed, streaming
from numfmt.pipeline.calibrating import Calibrator
from numfmt.pipeline.comparison import Comparison, row_of
from numfmt.pipeline.in_memory import Footprint
from numfmt.pipeline.options import (
    Options,
    Schemes,
    corpus_of,
    has_block_length,
    listed,
    optional_scheme,
    resolve,
    storages,
)
from numfmt.pipeline.resuming import FileStore
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Progress, Record, Stage, stages

_NOT_TIMED = Choice("none", "the model does not fit in memory, so it is not timed")
_EMULATED = Choice("emulated", "the sums are emulated, so they are not timed")


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """One row to measure.

    Attributes:
      storage: the scheme or the lossless layout, as it was named.
      activations: the scheme of the layers' inputs.
      options: those of `quantize_checkpoint` for this scheme; None for lossless and bf16.
    """

    storage: Storage
    activations: Scheme | None
    options: Options | None

    @property
    def calibrates(self) -> bool:
        return self.options is not None and self.options.calibrates

    def storage_for(self, shapes: WeightShapes) -> Storage:
        """Gives the scheme as `quantize_checkpoint` would write it for such weights."""
        if self.options is None:
            return self.storage
        return fit(self.options.targets, shapes).schemes[0]


@dataclasses.dataclass(frozen=True)
class _Request:
    """The options of `compare`, checked and resolved. It scores `windows` of `length` tokens."""

    candidates: tuple[_Candidate, ...]
    method: str
    embeddings: Scheme | None
    beside: tuple[StoredModel, ...]
    plain: bool
    corpus: Corpus | None
    windows: int
    length: int
    accumulator: Any

    @property
    def calibration_windows(self) -> int:
        counts = (e.options.windows for e in self.candidates if e.options and e.calibrates)
        return max(counts, default=0)


class _Variant(NamedTuple):
    """A form of the model to score, with its name in the table. A stored one has no `storage`."""

    name: str
    storage: Storage | None
    model: Decoder
    footprint: Footprint


def compare(
    model: Source | Decoder = defaults.MODEL,
    schemes: Schemes = defaults.COMPARED_SCHEMES,
    *,
    block: int | None = None,
    method: Method = "rtn",
    effort: str | None = None,
    beside: Sequence[Source] = (),
    plain: bool = False,
    embeddings: SchemeLike | None = None,
    activations: SchemeLike | None = None,
    accumulator: Any = None,
    text: Source | None = None,
    field: str | None = None,
    windows: int = 8,
    length: int = 256,
    dtype: DTypeLike | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Round a model's blocks to each scheme, and measure its size, its KL and its speed.

    Each scheme gets the block and the calibration that `quantize_checkpoint` would give it.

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
      accumulator: sums the quantized layers as `emulation.matmul` does, such as `"H100"`. Their
        speed is then not measured.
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
    defaults.check_ranges(windows=windows, length=length)
    opened = model if isinstance(model, Decoder) else StoredModel(model)
    stored = opened if isinstance(opened, StoredModel) else None
    config = None if stored and stored.obstacle else opened.config
    method = methods.chosen(None if method == "rtn" else method, effort, "rtn")
    methods.passes_of(method, None)  # an unknown one is refused even if no row calibrates
    options_for = functools.partial(
        resolve, method=method, activations=activations, embeddings=embeddings, length=length
    )
    beside = [beside] if isinstance(beside, str | Path) else beside
    request = _Request(
        candidates=_candidates(config, schemes, block, activations, options_for),
        method=methods.method_name(method),
        embeddings=optional_scheme(embeddings),
        beside=tuple(map(StoredModel, beside)),
        plain=plain,
        corpus=corpus_of(text, field, stored),
        windows=windows,
        length=length,
        accumulator=None if accumulator is None else accumulators.resolved(accumulator),
    )
    stage = stages(progress)
    if stored and stored.obstacle:
        if request.method != "rtn" or activations or accumulator or text or beside:
            raise ValueError(
                f"only sizes and weight errors can be had for this model: {stored.obstacle}"
            )
        return _weights_alone(stored, request, stage)

    _check_accumulator(request, opened.dtype if isinstance(opened, Decoder) else dtype or "float32")
    for each in request.beside:
        _ = each.config  # a wrong path is found before any work
    name = stored or "the model"
    scoring.check_length(name, opened.config, length)
    if isinstance(opened, Decoder):
        _check_loaded(opened, request, dtype)
        return _measured(str(name), opened, None, request, stage)
    original, tokens = _model_and_text(opened, request, dtype or "float32")
    return _measured(str(name), original, tokens, request, stage)


def _candidates(
    config: Config | None,
    schemes: Schemes,
    block: int | None,
    activations: SchemeLike | None,
    options_for: Callable[..., Options],
) -> tuple[_Candidate, ...]:
    """Resolve each scheme's options as `quantize_checkpoint` does."""
    as_given = {get_storage(each): each for each in listed(schemes)}
    candidates = []
    for given, storage in zip(as_given.values(), storages(schemes, block), strict=True):
        if not isinstance(storage, Scheme) or storage == get_scheme("bf16"):
            candidates.append(_Candidate(storage, optional_scheme(activations), None))
            continue
        options = options_for(config, given, block=block if has_block_length(storage) else None)
        candidates.append(_Candidate(storage, options.targets.activations, options))
    return tuple(candidates)


def _check_accumulator(request: _Request, dtype: DTypeLike) -> None:
    """Refuse a row that the accumulator cannot sum, before any weight is read."""
    if request.accumulator is None:
        return
    for each in request.candidates:
        weights = each.storage if isinstance(each.storage, Scheme) else get_scheme("bf16")
        inputs = each.activations or get_format(np.dtype(dtype))
        if obstacle := emulated.why_not(request.accumulator, inputs, weights):
            raise ValueError(f"cannot sum {each.storage.name} by {inputs.name} inputs: {obstacle}")


def _check_loaded(model: Decoder, request: _Request, dtype: DTypeLike | None) -> None:
    if request.corpus is not None or np.dtype(dtype or model.dtype) != model.dtype:
        raise ValueError("a loaded model has no tokenizer and keeps its dtype; give its folder")
    if not in_memory.block_kernels(model):
        raise ValueError("the model is already quantized; llm.evaluate scores it")


def _model_and_text(
    model: StoredModel, request: _Request, dtype: DTypeLike
) -> tuple[Decoder, np.ndarray | None]:
    """Read the text and then the model, so that mistakes are found before weights are fetched."""
    spare = request.calibration_windows
    tokens = scoring.text_tokens(model, request.corpus, request.windows, request.length, spare)
    if tokens is not None and spare and len(tokens) == request.windows:
        raise ValueError(
            f"{request.corpus} has no window left to calibrate on; lower --windows or --length"
        )
    if model.is_quantized:
        raise ValueError(f"{model} is already quantized; nfmt eval scores it against a reference")
    copies = 2 + len(request.candidates) / 2  # a quantized copy takes at most about half
    original = streaming.load(
        model, samples=tokens is None, decodes=True, copies=copies, dtype=dtype, dense=True
    )
    return original, tokens


class _Converter:
    """Makes the quantized forms of one model. They share its embeddings and its calibration."""

    def __init__(
        self,
        original: Decoder,
        dense: Decoder,
        tokens: np.ndarray | None,
        request: _Request,
        store: Store,
        stage: Stage,
    ) -> None:
        self._original = original
        self._shapes = in_memory.weight_shapes(original)
        self._tokens = tokens
        self._accumulator = request.accumulator
        self._store = store
        self._stage = stage
        self._ends = dense
        self._saved_bytes = 0
        if request.embeddings is not None:
            self._ends, self._saved_bytes = packing.quantize_embeddings(
                original, request.embeddings
            )

    def converted(self, candidate: _Candidate, on_block: Callable[[], object]) -> _Variant:
        if candidate.options is None or not candidate.calibrates:
            return self.rounded(candidate, on_block)
        original = self._original
        targets = candidate.options.targets
        tool, (scheme,), _ = fit(targets, self._shapes)
        schemes: dict[Key, Scheme] = {
            (index, number): scheme
            for index in range(len(original.layers))
            for number in range(len(layer_groups(original.config, index)))
        }
        if targets.embeddings is not None:
            schemes |= {EMBEDDING: targets.embeddings, HEAD: targets.embeddings}
        calibrator = Calibrator(
            original, candidate.options, tool, self._tokens, self._store, self._stage
        )
        calibrated = calibrator.run(schemes)
        blocks = in_memory.calibrated_blocks(
            original, calibrated, candidate.activations, self._accumulator
        )
        variant = self._with_ends(scheme, *blocks)
        model = in_memory.calibrated_tables(variant.model, original, calibrated)
        return variant._replace(model=model)

    def rounded(
        self, candidate: _Candidate, on_block: Callable[[], object] = lambda: None
    ) -> _Variant:
        storage = candidate.storage_for(self._shapes)
        blocks = in_memory.quantize_blocks(
            self._original, storage, on_block, candidate.activations, self._accumulator
        )
        return self._with_ends(storage, *blocks)

    def _with_ends(self, storage: Storage, model: Decoder, footprint: Footprint) -> _Variant:
        footprint.rest -= self._saved_bytes
        model = packing.with_embeddings(model, self._ends)
        return _Variant(storage.name, storage, model, footprint)


def _measured(
    name: str, original: Decoder, tokens: np.ndarray | None, request: _Request, stage: Stage
) -> Comparison:
    """Score and time the model in each scheme. Calibration takes the `tokens` after the scored."""
    windows = request.windows
    dense = packing.packed(original)
    is_timed = not is_streamed(original) and request.accumulator is None
    untimed = _NOT_TIMED if request.accumulator is None else _EMULATED
    # Compiling leaves a core idle, so other work runs beside it. Timing runs alone.
    with ThreadPoolExecutor(2) as pool, tempfile.TemporaryDirectory() as folder:
        if tokens is None:
            scored = pool.submit(list, scoring.sampled(dense, windows, request.length, stage))
        else:
            scored = pool.submit(list, tokens[:windows])
        if is_streamed(original):  # a streamed model's blocks are read by one thread at a time
            scored.result()
        unseen = None if tokens is None else tokens[windows:]
        store = FileStore(Path(folder, "model"))
        converter = _Converter(original, dense, unseen, request, store, stage)

        variants = [_Variant("original", None, dense, in_memory.original_footprint(original))]
        turns = [pool.submit(speed.decode_turn, dense)] if is_timed else []
        blocks = len(original.layers) * sum(not each.calibrates for each in request.candidates)
        advance = stage("Quantizing", blocks) if blocks else lambda: None
        for candidate in request.candidates:
            variants.append(converter.converted(candidate, advance))
            if is_timed:
                turns.append(pool.submit(speed.decode_turn, variants[-1].model))
        others = _others(request, converter, original.dtype)

        models = [each.model for each in [*variants, *others]]
        on_window = stage("Scoring", windows * len(models))
        scores = evaluate(dense, models[1:], scored.result(), on_window=on_window)
        rates = speed.decode_rates([each.result() for each in turns], stage("Timing", speed.ROUNDS))

    rows = []
    for index, variant in enumerate(variants):
        choice = packing.backend_of(variant.model) if is_timed else untimed
        rate = rates[index] if is_timed else None
        backend = choice.implementation
        rows.append(row_of(variant.storage, variant.footprint, scores[index], backend, rate))
    inputs = dict.fromkeys(each.activations.name for each in request.candidates if each.activations)
    accumulator = request.accumulator
    setting = Record(
        scoring.setting_of(name, request.corpus, windows, request.length, original.dtype),
        method=request.method,
        embeddings=request.embeddings and request.embeddings.name,
        activations=" or ".join(inputs) or None,
        accumulator=accumulator and str(getattr(accumulator, "name", accumulator)),
        backend=choice.implementation,
        backend_reason=choice.reason,
        layers=len(variants[0].footprint.layers),
        not_scored=None,
    )
    return Comparison(rows[1:], rows[0], setting, [*map(_other_row, others, scores[len(rows) :])])


def _others(request: _Request, converter: _Converter, dtype: DTypeLike) -> list[_Variant]:
    """Gives the models that are scored beside the rows: stored copies, and plain roundings."""
    others = []
    for stored in request.beside:
        model = streaming.load(stored, dtype=dtype)
        others.append(_Variant(str(stored), None, model, Footprint(stored.checkpoint.nbytes)))
    if request.plain and request.method != "rtn":
        for variant in map(converter.rounded, request.candidates):
            others.append(variant._replace(name=f"{variant.name}, plain"))
    return others


def _other_row(variant: _Variant, score: Score) -> Record:
    return Record(
        dataclasses.asdict(score),
        name=variant.name,
        scheme=variant.storage and variant.storage.name,
        model_bytes=variant.footprint.model_bytes,
    )


def _weights_alone(model: StoredModel, request: _Request, stage: Stage) -> Comparison:
    """Measure sizes and weight errors of a model that cannot be run, one tensor at a time."""
    targets = Targets((get_scheme("bf16"),), embeddings=request.embeddings)
    selection = select(model.checkpoint, targets, transposed_types())
    weights = {*selection.weights}
    original = Footprint(0)
    rows = [(each.storage_for(selection.shapes), Footprint(0)) for each in request.candidates]
    advance = stage("Quantizing", len(weights))
    for name, stored in model.checkpoint.tensors():
        w = sources.dense(stored)
        check_finite(name, w)
        if name not in weights:
            original.rest += w.nbytes
            size = rounding.as_selected(selection, name, w).nbytes
            for _, footprint in rows:
                footprint.rest += size
            continue
        original.add(name, w, w)
        for storage, footprint in rows:
            if isinstance(storage, Scheme):
                footprint.add(name, w, rounding.weight_in(selection, name, w, storage))
            elif w.dtype.name == "bfloat16":
                footprint.add(name, w, compress(w, storage.layout))
            else:
                raise ValueError(f"lossless layouts hold bfloat16, not {w.dtype}")
        advance()
    setting = Record(
        model=str(model),
        method="rtn",
        embeddings=request.embeddings and request.embeddings.name,
        activations=None,
        accumulator=None,
        layers=len(weights),
        not_scored=model.obstacle,
    )
    return Comparison([row_of(*row) for row in rows], row_of(None, original), setting)
