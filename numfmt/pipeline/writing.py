"""From a stored model to a quantized folder or GGUF file."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from numfmt.calibration.protocol import needs_of
from numfmt.calibration.results import Store
from numfmt.checkpoints import exporting, rounding, sources
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.conventions.own import Tensor
from numfmt.checkpoints.exporting import Inputs, Written
from numfmt.checkpoints.reading import Checkpoint
from numfmt.checkpoints.selection import Selection
from numfmt.llm.calibration.blocks import layer_groups
from numfmt.llm.files.naming import EMBEDDING, HEAD
from numfmt.llm.stored import StoredModel
from numfmt.llm.to_gguf import writing as gguf_writing
from numfmt.pipeline import streaming
from numfmt.pipeline.calibrating import SAMPLES, Calibrated, Calibrator
from numfmt.pipeline.choices import choices_of
from numfmt.pipeline.options import Options
from numfmt.pipeline.resuming import FileStore
from numfmt.pipeline.scoring import HeldOut
from numfmt.quant import QArray, error_report
from numfmt.reporting import Stage

Named = Iterator[tuple[str, Tensor]]


@dataclasses.dataclass(frozen=True)
class Job:
    """A model to quantize, with everything decided and checked.

    Attributes:
      selection: what happens to each of the model's tensors.
      force: whether a model that is at `output` may be replaced.
      stage: reports progress.
    """

    model: StoredModel
    options: Options
    selection: Selection
    output: Path
    force: bool
    stage: Stage


@dataclasses.dataclass
class Outcome:
    """What a job found as it wrote.

    Attributes:
      sqnr_db: by weight, the SQNR of its outputs if it was calibrated, or else of its values.
      fell_back: by weight, what its rounding fell back to.
      input_scales: by weight, the static scale of its inputs.
      held_out_kl: the KL divergence at each check of a distillation.
    """

    written: Written = dataclasses.field(default_factory=Written)
    sqnr_db: dict[str, float] = dataclasses.field(default_factory=dict)
    fell_back: dict[str, str] = dataclasses.field(default_factory=dict)
    input_scales: dict[str, float] = dataclasses.field(default_factory=dict)
    resumed_blocks: int = 0
    held_out_kl: list[float] = dataclasses.field(default_factory=list)


def write_rounded(job: Job, measure: bool) -> Outcome:
    """Round each weight to nearest, and with `measure`, find its SQNR."""
    outcome = Outcome()
    advance = job.stage("Quantizing", len(job.selection.weights))

    def on_weight(name: str, w: np.ndarray, q: QArray) -> None:
        if measure:
            outcome.sqnr_db[name] = float(error_report(w, q).sqnr_db)
        advance()

    outcome.written = _write(job, rounding.rounded(job.selection, on_weight), {})
    return outcome


def write_calibrated(job: Job, tokens: np.ndarray | None, held_out: HeldOut) -> Outcome:
    """Calibrate on `tokens`, or on the model's own samples, and write the result.

    Finished work outlives an interruption. A `max_kl` is measured on `held_out`.
    """
    store = _resumable_store(job, tokens)
    calibrated = _calibrated(job, tokens, held_out, store)
    outcome = Outcome(resumed_blocks=calibrated.resumed_blocks, held_out_kl=calibrated.held_out_kl)

    def tensors() -> Named:
        yield from _outside_blocks(job, calibrated)
        for index in range(job.model.config.num_hidden_layers):
            yield from _in_block(job.model, calibrated, index, outcome)

    outcome.written = _write(job, tensors(), outcome.input_scales)
    store.clear()
    return outcome


def _resumable_store(job: Job, tokens: np.ndarray | None) -> FileStore:
    """Gives a store whose work is found again only for the same files and the same windows."""
    shards = job.model.checkpoint.paths
    files = [*shards, shards[0].with_name("config.json")]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    text = None if tokens is None else tokens.tobytes()
    return FileStore(job.output, stamps, job.options.windows, job.options.length, text)


def _calibrated(job: Job, tokens: np.ndarray | None, held_out: HeldOut, store: Store) -> Calibrated:
    """Load the model and calibrate it. The model is freed on return, before anything is written."""
    options = job.options
    choices = choices_of(job.selection, job.model.naming, options)
    if options.bits is not None:
        choices.budget(options.bits)  # a size that cannot be met is refused before any work
    needs = needs_of(options.passes)
    lacks_windows = tokens is None and not store.has(SAMPLES)
    samples = lacks_windows or bool(needs.more_batches or needs.tuning)
    decoder = streaming.load(job.model, samples=samples, dense=True)
    calibrator = Calibrator(decoder, options, job.selection.tool, tokens, store, job.stage)
    if options.bits is not None:
        return calibrator.run_within_bits(choices, options.bits)
    if options.max_kl is not None:
        return calibrator.run_within_kl(choices, options.max_kl, held_out)
    return calibrator.run(choices.chosen([0] * len(choices.sizes)))


def _outside_blocks(job: Job, calibrated: Calibrated) -> Named:
    """Gives the tensors that are in no block, under their stored names."""
    naming = job.model.naming
    changed = {**calibrated.tables()}
    if calibrated.tuned is not None:
        changed |= {f"norm.{name}": each for name, each in calibrated.tuned.norm.items()}
    if EMBEDDING in changed and naming.config.tie_word_embeddings:
        changed.setdefault(HEAD, changed[EMBEDDING])
    by_stored_name = {naming.stored(None, name)[0]: each for name, each in changed.items()}
    for name, stored in job.model.checkpoint.tensors(lambda name: naming.block_of(name) is None):
        tensor = by_stored_name.get(name)
        if tensor is None:
            tensor = rounding.as_selected(job.selection, name, sources.dense(stored))
        yield name, tensor if isinstance(tensor, QArray) else np.asarray(tensor)


def _in_block(model: StoredModel, calibrated: Calibrated, index: int, outcome: Outcome) -> Named:
    """Gives a block's tensors as stored. A weight's figures go into `outcome` before it does."""
    naming = model.naming
    result = calibrated.block(index)
    linear = {name for group in layer_groups(model.config, index) for name in group.weights}
    for key, whole in sorted(result.tensors.items()):
        for expert, name in enumerate(naming.stored(index, key)):
            tensor = whole[expert] if whole.ndim > 2 else whole
            if key in linear and naming.architecture.transposed:
                tensor = tensor.T
            if not isinstance(tensor, QArray):
                dtype = DTYPES[model.checkpoint.entries[name].dtype]
                yield name, np.asarray(tensor).astype(dtype)
                continue
            outcome.sqnr_db[name] = result.sqnr_db[key]
            note = result.notes[key][expert]
            if note is not None:
                outcome.fell_back[name] = note
            if key in result.input_scales:
                outcome.input_scales[name] = result.input_scales[key]
            yield name, tensor


def _write(
    job: Job, tensors: Iterable[tuple[str, Tensor]], input_scales: Mapping[str, float]
) -> Written:
    """Write the output, which appears whole or not at all."""
    selection = job.selection
    targets = job.options.targets
    if targets.gguf:
        with atomically(job.output, folder=False, force=job.force) as draft:
            return gguf_writing.write(draft, job.model, tensors)
    inputs = Inputs(targets.activations, input_scales) if targets.activations else None
    with atomically(job.output, folder=True, force=job.force, source=selection.folder) as draft:
        written = exporting.write_model(
            draft, selection.folder, selection.config, tensors, selection.tool, inputs
        )
        try:  # from the headers alone, and before the draft replaces anything
            Checkpoint(draft)
        except ValueError as error:
            raise ValueError(
                f"{job.output} would not read back, so it is not written: {error}"
            ) from error
        return written
