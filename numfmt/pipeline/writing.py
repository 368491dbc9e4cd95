"""From a checkpoint to a quantized folder."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.calibration import budget
from numfmt.calibration.engine import Calibration, ends_in, result_in
from numfmt.calibration.network import Precisions
from numfmt.calibration.protocol import Passes, needs_of
from numfmt.calibration.results import Store
from numfmt.checkpoints import exporting, rounding, sources
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.conventions import own
from numfmt.checkpoints.exporting import Inputs, Written
from numfmt.checkpoints.reading import Checkpoint
from numfmt.checkpoints.selection import GGUF, Selection
from numfmt.llm import Decoder
from numfmt.llm.calibration import tables
from numfmt.llm.calibration.blocks import layer_groups
from numfmt.llm.calibration.network import LanguageModel, own_samples
from numfmt.llm.calibration.student import Params
from numfmt.llm.files.naming import EMBEDDING, HEAD, Naming
from numfmt.llm.gguf import writing as gguf_writing
from numfmt.llm.loading import load_config
from numfmt.pipeline import options
from numfmt.pipeline.choices import Choices, choices_of, stored_tables
from numfmt.pipeline.resuming import FileStore
from numfmt.quant import QArray, Scheme, error_report
from numfmt.reporting import Stage


@dataclasses.dataclass(frozen=True)
class Request:
    """Calibration takes `windows` of `length` tokens.

    Attributes:
      bits: with it, or with `max_kl`, each group picks a scheme.
      whole: whether `bits` counts every parameter.
      picks_tables: whether the embedding and the head pick schemes too.
    """

    passes: Passes
    activations: Scheme | None
    static: bool
    windows: int
    length: int
    bits: float | None = None
    max_kl: float | None = None
    whole: bool = False
    picks_tables: bool = False


class Finished(NamedTuple):
    """Where the blocks' results are kept, and what distillation changed."""

    store: Store
    tuned: Params | None


@dataclasses.dataclass
class Outcome:
    """By weight: the SQNR, of its outputs if it was calibrated; and what it fell back to."""

    written: Written = dataclasses.field(default_factory=Written)
    sqnr_db: dict[str, float] = dataclasses.field(default_factory=dict)
    fell_back: dict[str, str] = dataclasses.field(default_factory=dict)
    resumed_blocks: int = 0
    held_out_kl: list[float] = dataclasses.field(default_factory=list)  # during distillation


def write_rounded(
    selection: Selection,
    activations: Scheme | None,
    measure: bool,
    output: Path,
    force: bool,
    stage: Stage,
) -> Outcome:
    outcome, advance = Outcome(), stage("Quantizing", len(selection.weights))

    def on_weight(name: str, w: np.ndarray, q: QArray) -> None:
        if measure:
            outcome.sqnr_db[name] = float(error_report(w, q).sqnr_db)
        advance()

    inputs = Inputs(activations, {}) if activations else None
    outcome.written = _write(
        selection, rounding.rounded(selection, on_weight), inputs, output, force
    )
    return outcome


def write_calibrated(
    selection: Selection,
    request: Request,
    tokens: np.ndarray | None,
    scored: Callable[[Decoder], np.ndarray],
    output: Path,
    force: bool,
    stage: Stage,
) -> Outcome:
    """Without `tokens`, on the model's own samples. Finished work outlives an interruption.

    `scored` gives the windows that `max_kl` is measured on.
    """
    naming, outcome = _naming(selection), Outcome()
    choices = choices_of(selection, naming, request.whole, request.picks_tables)
    if request.bits is not None:
        choices.budget(request.bits)
    paths = selection.checkpoint.paths
    files = [*paths, paths[0].with_name("config.json")]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    store = FileStore(
        output, stamps, request.windows, request.length, tokens is None or tokens.tobytes()
    )
    network = _network(selection, request, tokens, store, stage)
    calibration = Calibration(network, request.passes, store, stage)
    finished = _calibrated(
        calibration, network, selection, naming, request, choices, scored, outcome
    )
    del calibration, network  # and their model
    scales: dict[str, float] = {}
    tensors = _tensors(selection, naming, finished, outcome, scales)
    inputs = Inputs(request.activations, scales) if request.activations else None
    outcome.written = _write(selection, tensors, inputs, output, force)
    store.clear()
    return outcome


def _naming(selection: Selection) -> Naming:
    return Naming(load_config(selection.checkpoint.source), selection.checkpoint.entries)


def _write(
    selection: Selection, tensors: Any, inputs: Inputs | None, output: Path, force: bool
) -> Written:
    is_file = selection.tool == GGUF
    with atomically(
        output, folder=not is_file, force=force, source=None if is_file else selection.folder
    ) as draft:
        if is_file:
            return gguf_writing.write(draft, selection.checkpoint, _naming(selection), tensors)
        written = exporting.write_model(draft, selection.folder, tensors, selection.tool, inputs)
        try:  # from the headers alone, and before the draft replaces anything
            Checkpoint(draft)
        except ValueError as error:
            raise ValueError(
                f"{output} would not read back, so it is not written: {error}"
            ) from error
        return written


def _network(
    selection: Selection, request: Request, tokens: np.ndarray | None, store: Store, stage: Stage
) -> LanguageModel:
    needs = needs_of(request.passes)
    samples = bool(needs.more_batches or needs.tuning) or (
        tokens is None and not store.has("tokens")
    )
    model = options.loaded(selection.checkpoint.source, samples=samples, dense=True)
    if tokens is None:
        shape = request.windows, request.length
        tokens = store.array("tokens", lambda: own_samples(model, *shape, stage))
    return LanguageModel(model, tokens, store, stage, rotates_experts=selection.tool == own.NAME)


def _calibrated(
    calibration: Calibration,
    network: LanguageModel,
    selection: Selection,
    naming: Naming,
    request: Request,
    choices: Choices,
    scored: Callable[[Decoder], np.ndarray],
    outcome: Outcome,
) -> Finished:
    stored = stored_tables(selection, naming)
    given = {name: selection.embeddings[names[0]] for name, names in stored.items()}

    def run(columns: list[int]) -> Finished:
        chosen: Any = choices.chosen(columns)
        of_tables = given | {name: chosen.pop(name) for name in given if name in chosen}
        precisions = Precisions(chosen, request.activations, request.static)
        store = calibration.store.under(request, [*chosen.items()], of_tables)
        outcome.resumed_blocks = calibration.finished_blocks(store)
        calibration.prepare()
        advance = calibration.stage("Calibrating", len(network.blocks))
        finish = functools.partial(tables.calibrated_tables, calibration, of_tables)
        for _ in calibration.blocks(precisions, store, finish=finish):
            advance()
        tuned = calibration.tuned(precisions, store)
        outcome.held_out_kl = [] if tuned is None else [*tuned.losses]
        return Finished(store, tuned and tuned.params)

    if request.bits is None and request.max_kl is None:
        return run([0] * len(choices.sizes))
    pricing = calibration.store.under(request.passes, [*choices.options.items()])
    by_key = pricing.array("costs", lambda: tables.estimated_kl(calibration, choices.options))
    costs = choices.by_row(by_key)
    if request.max_kl is None:
        assert request.bits is not None
        return run(budget.cheapest_within(costs, choices.sizes, choices.budget(request.bits)))
    examples = network.examples(scored(network.model))

    def measure(columns: list[int]) -> float:
        store, tuned = run(columns)
        student = network.student(
            [*calibration.results(store)], ends_in(store), request.activations
        )
        return student.loss(tuned or student.params, examples)

    finished = run(budget.measured_within(costs, choices.sizes, request.max_kl, measure))
    outcome.resumed_blocks = 0  # the last run only read what its try had kept
    return finished


def _tensors(
    selection: Selection,
    naming: Naming,
    finished: Finished,
    outcome: Outcome,
    scales: dict[str, float],
) -> Iterator[tuple[str, Any]]:
    """Gives the whole model's. A weight's figures go into `outcome` and `scales` before it does."""
    checkpoint, (store, tuned) = selection.checkpoint, finished
    found = ends_in(store) | {f"norm.{k}": v for k, v in (tuned.norm if tuned else {}).items()}
    ends = {naming.stored(None, name)[0]: tensor for name, tensor in found.items()}
    if HEAD not in found and EMBEDDING in found and naming.config.tie_word_embeddings:
        ends[naming.stored(None, HEAD)[0]] = found[EMBEDDING]
    for name, stored in checkpoint.tensors(lambda name: naming.block_of(name) is None):
        tensor = ends.get(name)
        if tensor is None:
            tensor = rounding.as_selected(selection, name, sources.dense(stored))
        yield name, tensor if isinstance(tensor, QArray) else np.asarray(tensor)
    for index in range(naming.config.num_hidden_layers):
        result = result_in(store, index)
        tensors = tuned.blocks[index] if tuned else result.tensors
        linear = {name for group in layer_groups(naming.config, index) for name in group.weights}
        for key, whole in sorted(tensors.items()):
            for expert, name in enumerate(naming.stored(index, key)):
                tensor = whole[expert] if whole.ndim > 2 else whole
                tensor = tensor.T if key in linear and naming.architecture.transposed else tensor
                if not isinstance(tensor, QArray):
                    yield name, np.asarray(tensor).astype(DTYPES[checkpoint.entries[name].dtype])
                    continue
                outcome.sqnr_db[name] = result.sqnr_db[key]
                if (note := result.notes[key][expert]) is not None:
                    outcome.fell_back[name] = note
                if key in result.input_scales:
                    scales[name] = result.input_scales[key]
                yield name, tensor
