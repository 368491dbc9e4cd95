"""From a checkpoint to a quantized folder."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numfmt.checkpoints import exporting, rounding, sources
from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.exporting import Inputs, Written
from numfmt.checkpoints.selection import Selection
from numfmt.llm.loading import load_config, load_model
from numfmt.llm.model import Llama
from numfmt.llm.text.windows import CALIBRATION_SEED, sampled_windows
from numfmt.pipeline.calibration import blocks, budget, layer_groups
from numfmt.pipeline.calibration.blocks import Plan
from numfmt.pipeline.calibration.layer_groups import GROUPS
from numfmt.pipeline.calibration.passes import Passes, TokenWeights, all_of
from numfmt.pipeline.calibration.resuming import Kept
from numfmt.pipeline.calibration.sensitivity import sensitivities
from numfmt.quant import QArray, Scheme, error_report
from numfmt.reporting import Stage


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

    with atomically(output, folder=True, force=force, source=selection.folder) as draft:
        tensors = rounding.rounded(selection, on_weight)
        inputs = Inputs(activations, {}) if activations else None
        outcome.written = exporting.write_model(
            draft, selection.folder, tensors, selection.tool, inputs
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
    kept = Kept(output, stamps, selection.schemes, request, tokens is None or tokens.tobytes())
    count = load_config(selection.checkpoint.source).num_hidden_layers
    outcome = Outcome(resumed_blocks=sum(kept.has(f"block{index}") for index in range(count)))
    _calibrate(selection, request, tokens, kept, stage)
    scales: dict[str, float] = {}
    with atomically(output, folder=True, force=force, source=selection.folder) as draft:
        tensors = _tensors(selection, kept, count, outcome, scales)
        inputs = Inputs(request.activations, scales) if request.activations else None
        outcome.written = exporting.write_model(
            draft, selection.folder, tensors, selection.tool, inputs
        )
    kept.clear()
    return outcome


def _calibrate(
    selection: Selection, request: Request, tokens: np.ndarray | None, kept: Kept, stage: Stage
) -> None:
    """Leaves each block's results in `kept`."""
    names = _group_names(selection)
    sizes = _sizes(selection, names, request.bits)
    model = load_model(selection.checkpoint.source, dense=True)
    count = len(model.layers)
    if tokens is None:
        tokens = kept.array(
            "tokens", lambda: own_samples(model, request.windows, request.length, stage)
        )
    windows, weights, choices = tokens, None, [0] * len(names)
    if all_of(request.passes, TokenWeights) or request.bits is not None:
        weights = kept.array(
            "sensitivities",
            lambda: sensitivities(model, windows, stage("Weighing tokens", len(windows))),
        )
    if request.bits is not None and weights is not None:
        options = weights, selection.schemes, request.passes
        costs = kept.array(
            "costs",
            lambda: budget.estimated_kl(model, windows, *options, stage("Pricing", count)),
        )
        allowed = request.bits * _values(selection) / 8
        choices = budget.cheapest_within(
            np.array([costs[group] for group in names]), sizes, allowed
        )
    schemes = {
        name: selection.schemes[choice]
        for group, choice in zip(names.values(), choices, strict=True)
        for name in group
    }
    plan = Plan(request.passes, schemes, request.activations, request.static)
    advance = stage("Calibrating", count)
    finished = blocks.calibrated_blocks(
        model, windows, plan, weights, lambda i: kept.get(f"block{i}")
    )
    for index, results in enumerate(finished):
        if not kept.has(f"block{index}"):
            kept.put(f"block{index}", results)
        advance()


def own_samples(model: Llama, windows: int, length: int, stage: Stage) -> np.ndarray:
    advance = stage("Sampling", windows * (length - 1))
    return np.stack([*sampled_windows(model, windows, length, advance, CALIBRATION_SEED)])


def _group_names(selection: Selection) -> dict[tuple[int, int], list[str]]:
    """The weights to quantize, by block and group."""
    chosen = set(selection.weights)
    every = {
        (index, number): [layer_groups.prefix(index) + name for name in group.weights]
        for index in range(len(selection.checkpoint.entries))
        for number, group in enumerate(GROUPS)
    }
    return {group: names for group, names in every.items() if chosen.issuperset(names)}


def _values(selection: Selection) -> int:
    return sum(math.prod(selection.checkpoint.entries[name].shape) for name in selection.weights)


def _sizes(selection: Selection, names: dict[Any, list[str]], bits: float | None) -> np.ndarray:
    entries = selection.checkpoint.entries
    shapes = [[entries[name].shape for name in group] for group in names.values()]
    sizes = budget.sizes(shapes, selection.schemes)
    if bits is not None and not bits >= (least := 8 * sizes.min(1).sum() / _values(selection)):
        raise ValueError(
            f"--bits {bits:g} is under the {math.ceil(least * 100) / 100} that the smallest of "
            f"these schemes takes: {', '.join(scheme.name for scheme in selection.schemes)}"
        )
    return sizes


def _tensors(
    selection: Selection, kept: Kept, count: int, outcome: Outcome, scales: dict[str, float]
) -> Iterator[tuple[str, Any]]:
    """The whole model's. A weight's figures go into `outcome` and `scales` before it does."""
    checkpoint = selection.checkpoint
    prefixes = tuple(layer_groups.prefix(index) for index in range(count))
    for name, stored in checkpoint.tensors(lambda name: not name.startswith(prefixes)):
        yield name, rounding.as_selected(selection, name, sources.dense(stored))
    for index, prefix in enumerate(prefixes):
        results = kept.get(f"block{index}") or {}
        for key, tensor in sorted(results.items()):
            name, layer = prefix + key, key.removesuffix(".weight")
            if isinstance(tensor, QArray):
                outcome.sqnr_db[name] = float(results[layer + blocks.SQNR])
                if (cause := results.get(layer + blocks.FELL_BACK)) is not None:
                    outcome.fell_back[name] = np.asarray(cause).tobytes().decode()
                if layer + blocks.INPUT_SCALE in results:
                    scales[name] = float(results[layer + blocks.INPUT_SCALE])
                yield name, tensor
            elif name in checkpoint.entries:
                yield name, np.asarray(tensor).astype(DTYPES[checkpoint.entries[name].dtype])
