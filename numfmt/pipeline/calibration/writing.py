"""From a checkpoint to a quantized folder."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import exporting, rounding, sources
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.exporting import Inputs, Written
from numfmt.checkpoints.selection import GGUF, Selection
from numfmt.llm import Decoder
from numfmt.llm.files.naming import HEAD, Naming
from numfmt.llm.gguf import writing as gguf_writing
from numfmt.llm.loading import load_config
from numfmt.llm.text.windows import CALIBRATION_SEED, sampled_windows
from numfmt.pipeline import options
from numfmt.pipeline.calibration import blocks, budget, layer_groups
from numfmt.pipeline.calibration.blocks import Plan
from numfmt.pipeline.calibration.passes import Layers, Passes, Rounding, TokenWeights, all_of
from numfmt.pipeline.calibration.resuming import Kept
from numfmt.pipeline.calibration.sensitivity import sensitivities
from numfmt.ptq import Statistics
from numfmt.quant import QArray, Scheme, error_report
from numfmt.reporting import Stage

Groups = dict[tuple[int, int], list[str]]  # the stored weights of each group, by block and number


@dataclasses.dataclass(frozen=True)
class Request:
    """Calibration takes `windows` of `length` tokens. With `bits`, each group picks a scheme."""

    passes: Passes
    activations: Scheme | None
    static: bool
    bits: float | None
    windows: int
    length: int


@dataclasses.dataclass
class Outcome:
    """By weight: the SQNR, of its outputs if it was calibrated; and what it fell back to."""

    written: Written = dataclasses.field(default_factory=Written)
    sqnr_db: dict[str, float] = dataclasses.field(default_factory=dict)
    fell_back: dict[str, str] = dataclasses.field(default_factory=dict)
    resumed_blocks: int = 0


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
    output: Path,
    force: bool,
    stage: Stage,
) -> Outcome:
    """Without `tokens`, on the model's own samples. Finished work outlives an interruption."""
    paths = selection.checkpoint.paths
    files = [*paths, paths[0].with_name("config.json")]
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    kept = Kept(
        output,
        stamps,
        selection.schemes,
        selection.tool,
        selection.embeddings,
        request,
        tokens is None or tokens.tobytes(),
    )
    naming = _naming(selection)
    count = naming.config.num_hidden_layers
    outcome = Outcome(resumed_blocks=sum(kept.has(f"block{index}") for index in range(count)))
    _calibrate(selection, naming, request, tokens, kept, stage)
    scales: dict[str, float] = {}
    tensors = _tensors(selection, naming, kept, outcome, scales)
    inputs = Inputs(request.activations, scales) if request.activations else None
    outcome.written = _write(selection, tensors, inputs, output, force)
    kept.clear()
    return outcome


def own_samples(model: Decoder, windows: int, length: int, stage: Stage) -> np.ndarray:
    advance = stage("Sampling", windows * (length - 1))
    return np.stack([*sampled_windows(model, windows, length, advance, CALIBRATION_SEED)])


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
            assert selection.folder is not None
            return gguf_writing.write(draft, selection.folder, _naming(selection), tensors)
        return exporting.write_model(draft, selection.folder, tensors, selection.tool, inputs)


def _calibrate(
    selection: Selection,
    naming: Naming,
    request: Request,
    tokens: np.ndarray | None,
    kept: Kept,
    stage: Stage,
) -> None:
    """Leaves each block's results in `kept`."""
    groups, entries = _groups(selection, naming), selection.checkpoint.entries
    choices = {
        key: [selection.scheme_for(names[0], s) for s in selection.schemes]
        for key, names in groups.items()
    }
    shapes = {
        key: [entries[n].shape[:: 2 * selection.axis - 1] for n in names]
        for key, names in groups.items()
    }
    sizes = np.array(
        [
            [sum(budget.stored_bytes(s, each) for s in shapes[key]) for each in choices[key]]
            for key in groups
        ]
    )
    values = sum(math.prod(shape) for each in shapes.values() for shape in each)
    if request.bits is not None and not request.bits >= (least := 8 * sizes.min(1).sum() / values):
        names = ", ".join(scheme.name for scheme in selection.schemes)
        raise ValueError(
            f"--bits {request.bits:g} is under the {math.ceil(least * 100) / 100} that the "
            f"smallest of these schemes takes: {names}"
        )
    source, count = selection.checkpoint.source, naming.config.num_hidden_layers
    model = options.loaded(source, samples=tokens is None and not kept.has("tokens"), dense=True)
    if tokens is None:
        tokens = kept.array(
            "tokens", lambda: own_samples(model, request.windows, request.length, stage)
        )
    windows, weights, chosen = tokens, None, [0] * len(groups)
    if all_of(request.passes, TokenWeights) or request.bits is not None:
        weights = kept.array(
            "sensitivities", lambda: sensitivities(model, windows, stage("Weighing tokens", count))
        )
    if request.bits is not None and weights is not None:
        given = weights, choices, request.passes
        costs = kept.array(
            "costs", lambda: budget.estimated_kl(model, windows, *given, stage("Pricing", count))
        )
        chosen = budget.cheapest_within(costs, sizes, request.bits * values / 8)
    schemes = {key: choices[key][column] for key, column in zip(groups, chosen, strict=True)}
    plan, streams = (
        Plan(request.passes, schemes, request.activations, request.static),
        blocks.streams_of(model, windows),
    )
    advance = stage("Calibrating", count)
    finished = blocks.calibrated_blocks(
        model, streams, plan, weights, lambda i: kept.get(f"block{i}")
    )
    for index, (_, results) in enumerate(finished):
        if not kept.has(f"block{index}"):
            kept.put(f"block{index}", results)
        advance()
    scheme = selection.embeddings.get(head := naming.stored(None, HEAD)[0])
    if scheme is not None and model.lm_head is not None and not kept.has("ends"):
        kept.put("ends", {head: _calibrated_head(model, streams, scheme, request.passes)})


def _calibrated_head(model: Decoder, streams: list, scheme: Scheme, passes: Passes) -> QArray:
    statistics = Statistics.init(model.config.hidden_size)
    for stream in streams:
        statistics = statistics.update(model.norm(stream))
    (rounding,) = all_of(passes, Rounding) or [Rounding()]
    return rounding._rounded(
        Layers(model.lm_head.kernel[...].T.astype(jnp.float32), statistics, scheme, None)
    )[0]


def _groups(selection: Selection, naming: Naming) -> Groups:
    chosen = set(selection.weights)
    every = {
        (index, number): [stored for name in group.weights for stored in naming.stored(index, name)]
        for index in range(naming.config.num_hidden_layers)
        for number, group in enumerate(layer_groups.groups_of(naming.config, index))
    }
    if not (groups := {key: names for key, names in every.items() if chosen.issuperset(names)}):
        raise ValueError(
            f"{selection.checkpoint.source} lacks its layers' weights, such as {every[0, 0][0]}"
        )
    return groups


def _tensors(
    selection: Selection, naming: Naming, kept: Kept, outcome: Outcome, scales: dict[str, float]
) -> Iterator[tuple[str, Any]]:
    """The whole model's. A weight's figures go into `outcome` and `scales` before it does."""
    checkpoint, ends = selection.checkpoint, kept.get("ends") or {}
    for name, stored in checkpoint.tensors(lambda name: naming.block_of(name) is None):
        yield name, ends.get(name) or rounding.as_selected(selection, name, sources.dense(stored))
    for index in range(naming.config.num_hidden_layers):
        results = kept.get(f"block{index}") or {}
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
                outcome.sqnr_db[name] = float(results[layer + blocks.SQNR])
                if (cause := results.get(f"{layer}{blocks.FELL_BACK}.{expert}")) is not None:
                    outcome.fell_back[name] = np.asarray(cause).tobytes().decode()
                if layer + blocks.INPUT_SCALE in results:
                    scales[name] = float(results[layer + blocks.INPUT_SCALE])
                yield name, tensor
