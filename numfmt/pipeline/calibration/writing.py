"""From a checkpoint to a quantized folder."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints import exporting, rounding, sources
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.exporting import Inputs, Written
from numfmt.checkpoints.reading import Checkpoint
from numfmt.checkpoints.selection import GGUF, Selection
from numfmt.llm import Decoder
from numfmt.llm.files.naming import EMBEDDING, HEAD, Naming
from numfmt.llm.gguf import writing as gguf_writing
from numfmt.llm.loading import load_config
from numfmt.pipeline import options
from numfmt.pipeline.calibration import budget, layer_groups
from numfmt.pipeline.calibration.calibrating import Calibration, own_samples, samples_itself
from numfmt.pipeline.calibration.choices import Choices, choices_of, stored_tables
from numfmt.pipeline.calibration.groups import FELL_BACK, INPUT_SCALE, SQNR, Plan
from numfmt.pipeline.calibration.passes import Passes
from numfmt.pipeline.calibration.resuming import Kept
from numfmt.pipeline.calibration.student import Params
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

    kept: Kept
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
    kept = Kept(output, stamps, request.windows, request.length, tokens is None or tokens.tobytes())
    calibration = _calibration(selection, request, tokens, kept, stage)
    finished = _calibrated(calibration, selection, naming, request, choices, scored, outcome)
    del calibration  # and its model
    scales: dict[str, float] = {}
    tensors = _tensors(selection, naming, finished, outcome, scales)
    inputs = Inputs(request.activations, scales) if request.activations else None
    outcome.written = _write(selection, tensors, inputs, output, force)
    kept.clear()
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


def _calibration(
    selection: Selection, request: Request, tokens: np.ndarray | None, kept: Kept, stage: Stage
) -> Calibration:
    samples = samples_itself(request.passes) or (tokens is None and not kept.has("tokens"))
    model = options.loaded(selection.checkpoint.source, samples=samples, dense=True)
    if tokens is None:
        shape = request.windows, request.length
        tokens = kept.array("tokens", lambda: own_samples(model, *shape, stage))
    return Calibration(model, tokens, request.passes, kept, stage)


def _calibrated(
    calibration: Calibration,
    selection: Selection,
    naming: Naming,
    request: Request,
    choices: Choices,
    scored: Callable[[Decoder], np.ndarray],
    outcome: Outcome,
) -> Finished:
    count, stage = naming.config.num_hidden_layers, calibration.stage
    given = {own: selection.embeddings[n[0]] for own, n in stored_tables(selection, naming).items()}

    def run(columns: list[int]) -> tuple[Plan, Finished]:
        chosen: Any = choices.chosen(columns)
        tables = given | {name: chosen.pop(name) for name in given if name in chosen}
        plan = Plan(request.passes, chosen, request.activations, request.static)
        kept = calibration.kept.under(request, [*chosen.items()], tables)
        outcome.resumed_blocks = sum(kept.has(f"block{index}") for index in range(count))
        calibration.prepare()
        advance = stage("Calibrating", count)
        for _ in calibration.blocks(plan, tables, kept):
            advance()
        tuned, losses = calibration.distilled(plan, kept) or (None, [])
        outcome.held_out_kl = [*map(float, losses)]
        return plan, Finished(kept, tuned)

    if request.bits is None and request.max_kl is None:
        return run([0] * len(choices.sizes))[1]
    pricing = calibration.kept.under(request.passes, [*choices.options.items()])
    costs = pricing.array("costs", lambda: budget.estimated_kl(calibration, choices.options))
    costs = choices.by_row(costs)
    if request.max_kl is None:
        assert request.bits is not None
        return run(budget.cheapest_within(costs, choices.sizes, choices.budget(request.bits)))[1]
    lessons = calibration.lessons(scored(calibration.model))

    def measure(columns: list[int]) -> float:
        plan, finished = run(columns)
        student = calibration.student(plan, finished.kept)
        return student.loss(finished.tuned or student.params, lessons)

    finished = run(budget.measured_within(costs, choices.sizes, request.max_kl, measure))[1]
    outcome.resumed_blocks = 0  # the last run only read what its try had kept
    return finished


def _tensors(
    selection: Selection,
    naming: Naming,
    finished: Finished,
    outcome: Outcome,
    scales: dict[str, float],
) -> Iterator[tuple[str, Any]]:
    """The whole model's. A weight's figures go into `outcome` and `scales` before it does."""
    checkpoint, (kept, tuned) = selection.checkpoint, finished
    found = (kept.get("ends") or {}) | {
        f"norm.{k}": v for k, v in (tuned.norm if tuned else {}).items()
    }
    ends = {naming.stored(None, own)[0]: tensor for own, tensor in found.items()}
    if HEAD not in found and EMBEDDING in found and naming.config.tie_word_embeddings:
        ends[naming.stored(None, HEAD)[0]] = found[EMBEDDING]
    for name, stored in checkpoint.tensors(lambda name: naming.block_of(name) is None):
        tensor = (
            ends[name]
            if name in ends
            else rounding.as_selected(selection, name, sources.dense(stored))
        )
        yield name, tensor if isinstance(tensor, QArray) else np.asarray(tensor)
    for index in range(naming.config.num_hidden_layers):
        results = (kept.get(f"block{index}") or {}) | (tuned.blocks[index] if tuned else {})
        linear = {
            n for group in layer_groups.groups_of(naming.config, index) for n in group.weights
        }
        for key in sorted(key for key in results if key.endswith((".weight", ".bias"))):
            layer, names = key.removesuffix(".weight"), naming.stored(index, key)
            for expert, name in enumerate(names):
                tensor = results[key][expert] if results[key].ndim > 2 else results[key]
                tensor = tensor.T if key in linear and naming.architecture.transposed else tensor
                if not isinstance(tensor, QArray):
                    yield name, np.asarray(tensor).astype(DTYPES[checkpoint.entries[name].dtype])
                    continue
                outcome.sqnr_db[name] = float(results[layer + SQNR])
                if (cause := results.get(f"{layer}{FELL_BACK}.{expert}")) is not None:
                    outcome.fell_back[name] = np.asarray(cause).tobytes().decode()
                if layer + INPUT_SCALE in results:
                    scales[name] = float(results[layer + INPUT_SCALE])
                yield name, tensor
