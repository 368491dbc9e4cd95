"""Calibrated quantization of a decoder, one block at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from numfmt.llm import Config, Decoder, LayerGroup
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.llm.memory import host_memory
from numfmt.llm.model import check_vocabulary, embedded
from numfmt.pipeline.calibration import folding, layer_groups, surveying, tapping
from numfmt.pipeline.calibration.folding import Hessians
from numfmt.pipeline.calibration.groups import Plan, input_roundings, of_expert, quantized_group
from numfmt.pipeline.calibration.layer_groups import Tensors, groups_of, joined
from numfmt.pipeline.calibration.passes import (
    ChannelScaling,
    ErrorCorrection,
    Layers,
    OwnSamples,
    Passes,
    Rotation,
    TokenWeights,
    all_of,
    one_of,
)
from numfmt.pipeline.calibration.tapping import Watch
from numfmt.quant import Scheme


def check_fits(config: Config, windows: int, length: int, passes: Passes = ()) -> None:
    """Calibration holds three copies of the residual stream, and the tokens' weights.
    A correction holds two of the original's too."""
    each = 3 * config.hidden_size + 4 * config.num_hidden_layers
    each += 2 * config.hidden_size * (ErrorCorrection() in passes)
    each *= 1 + sum(more.factor for more in all_of(passes, OwnSamples))
    if (needed := 4 * each * windows * length) > host_memory():
        raise ValueError(
            f"calibrating on {windows} windows of {length} needs {needed / 1e9:.0f} GB, and the "
            f"limit is this machine's {host_memory() / 1e9:.0f}; lower --windows or --length"
        )


def streams_of(model: Decoder, windows: np.ndarray) -> list[jax.Array]:
    check_vocabulary(model, windows)
    return [embedded(model, window[None]) for window in windows]


def calibrated_blocks(
    model: Decoder,
    streams: list[jax.Array],
    plan: Plan,
    sensitivities: np.ndarray | None,
    hessians_of: Callable[[int], Hessians] = lambda _: {},
    finished: Callable[[int], Tensors | None] = lambda _: None,
) -> Iterator[tuple[Any, Tensors]]:
    """Each block, and its results. It is calibrated on what the quantized blocks before it give,
    and those outputs replace `streams`. `finished(index)` may supply results from an earlier run.
    """
    corrects = ErrorCorrection() in plan.passes and len(streams) > 1
    originals = [*streams] if corrects else []
    power = next((each.power for each in all_of(plan.passes, TokenWeights) if each.robust), 1)
    for index, block in enumerate(model.layers):
        groups = groups_of(model.config, index)
        schemes = {
            n: plan.schemes[index, n] for n in range(len(groups)) if (index, n) in plan.schemes
        }
        weights = np.ones((len(groups), len(streams), streams[0].shape[1]), np.float32)
        for weighing in all_of(plan.passes, TokenWeights):
            assert sensitivities is not None
            weights = weighing._weights(sensitivities[index, : len(groups)])
        originals = jax.block_until_ready([*each_window(through, block, originals)])
        if (results := finished(index)) is None:
            given = groups, schemes, plan, streams, weights, model.config
            results, hessians = _transformed(block, hessians_of(index), *given)
        else:
            schemes = {}
        for number, scheme in schemes.items():
            group, first = groups[number], groups[number].layers[0]
            # The rounding of its own inputs is known, unless their basis is still open.
            rounded = corrects and bool(plan.activations) and not plan.rotates_online
            watch = Watch(
                (first,), rounded=rounded and results[group.weights[0]].ndim == 2, power=power
            )
            (seen,) = surveying.gathered(
                (_dense(block, results), input_roundings(results, plan)),
                watch,
                streams,
                weights[number, None],
                plan.activations,
                plan.rotates_online,
                originals if group.is_last else (),
            )
            figures = joined(results, group.weights), seen.statistics.amax
            if not all(np.isfinite(each).all() for each in figures):
                raise ValueError(f"NaN or infinity is in, or reaches, {first} of block {index}")
            outputs = hessians.get(group.layers)
            results |= quantized_group(results, group, seen, scheme, plan, weights[number], outputs)
        shared = _dense(block, results), input_roundings(results, plan)
        streams[:] = jax.block_until_ready(
            [*each_window(tapping.runner(plan.activations), shared, streams)]
        )
        yield block, results


def _transformed(
    block: Any,
    hessians: Hessians,
    groups: Sequence[LayerGroup],
    schemes: dict[int, Scheme],
    plan: Plan,
    streams: list,
    weights: np.ndarray,
    config: Config,
) -> tuple[Tensors, Hessians]:
    """With channel scales and rotations folded in."""
    tensors = layer_groups.tensors_of(block)
    foldable = [number for number in schemes if groups[number].producer is not None]
    for scaling in all_of(plan.passes, ChannelScaling):
        some = streams[: scaling._windows(len(streams))]
        own = weights[:, : len(some)]
        seen = surveying.surveyed(_dense(block, tensors), groups, some, own, samples=True)
        for number in foldable:
            group, statistics = groups[number], of_expert(seen[number].statistics, 0)
            w, samples = joined(tensors, group.weights), own[number].size
            layers = Layers(w, statistics, schemes[number], plan.activations, samples)
            sources = np.unique(folding.sources(group, layers.w.shape[1]), return_inverse=True)[1]
            scales = scaling._scales(layers, seen[number].sample, sources)
            tensors, hessians = folding.with_scales(tensors, hessians, group, scales, config)
    for number in foldable if one_of(plan.passes, Rotation) else ():
        tensors, hessians = folding.with_rotation(tensors, hessians, groups[number])
    return tensors, hessians


def _dense(block: Any, results: Tensors) -> Any:
    return layer_groups.with_tensors(block, layer_groups.as_dense(results))
