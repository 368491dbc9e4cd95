"""Calibrated quantization of a decoder, one block at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt import ptq
from numfmt.llm import Config, Decoder, LayerGroup
from numfmt.llm.devices import each_window
from numfmt.llm.memory import host_memory
from numfmt.llm.model import check_vocabulary, embedded
from numfmt.pipeline.calibration import layer_groups, tapping
from numfmt.pipeline.calibration.layer_groups import Tensors, groups_of
from numfmt.pipeline.calibration.passes import (
    ChannelScaling,
    Layers,
    Passes,
    Rounding,
    TokenWeights,
    all_of,
    scheme_under,
)
from numfmt.ptq import Statistics
from numfmt.ptq.statistics import output_power
from numfmt.quant import QArray, Scheme, dequantize, stack

_SAMPLE_ROWS = 256
# Beside a block's own tensors, its results have these for each quantized layer.
INPUT_SCALE, SQNR, FELL_BACK = ".input_scale", ".output_sqnr_db", ".fell_back"


@dataclasses.dataclass(frozen=True)
class Plan:
    """`schemes` is by the numbers of a block and of a group in it. Other groups stay dense."""

    passes: Passes
    schemes: Mapping[tuple[int, int], Scheme]
    activations: Scheme | None = None
    static: bool = False


def check_fits(config: Config, windows: int, length: int) -> None:
    """Calibration holds three copies of the residual stream, and the tokens' weights."""
    each = 3 * config.hidden_size + 4 * config.num_hidden_layers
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
    finished: Callable[[int], Tensors | None] = lambda _: None,
) -> Iterator[tuple[Any, Tensors]]:
    """Each block, and its results. It is calibrated on what the quantized blocks before it give,
    and those outputs replace `streams`. `finished(index)` may supply results from an earlier run.
    """
    for index, block in enumerate(model.layers):
        groups = groups_of(model.config, index)
        schemes = {
            n: plan.schemes[index, n] for n in range(len(groups)) if (index, n) in plan.schemes
        }
        weights = np.ones((len(groups), len(streams), streams[0].shape[1]), np.float32)
        for weighing in all_of(plan.passes, TokenWeights):
            assert sensitivities is not None
            weights = weighing._weights(sensitivities[index, : len(groups)])
        results = (earlier := finished(index)) or layer_groups.tensors_of(block)
        for scaling in () if earlier else all_of(plan.passes, ChannelScaling):
            seen = surveyed(_dense(block, results), groups, streams, weights, samples=True)
            for number, scheme in schemes.items():
                results = _rescaled(
                    results, groups[number], seen[number], scheme, plan, scaling, model.config
                )
        for number, scheme in () if earlier else schemes.items():
            group, shared = (
                groups[number],
                (_dense(block, results), _rounding_inputs(results, plan)),
            )
            ((statistics, _),) = _gathered(
                shared, [group], streams, weights[number, None], plan.activations
            )
            figures = _joined(results, group.weights), statistics.amax
            if not all(np.isfinite(each).all() for each in figures):
                raise ValueError(
                    f"NaN or infinity is in, or reaches, {group.layers[0]} of block {index}"
                )
            results |= _quantized_group(results, group, statistics, scheme, plan)
        shared = _dense(block, results), _rounding_inputs(results, plan)
        outputs = each_window(tapping.observer((), plan.activations), shared, streams, weights[0])
        streams[:] = jax.block_until_ready([*outputs])
        yield block, results


def surveyed(
    block: Any,
    groups: Sequence[LayerGroup],
    streams: list,
    weights: np.ndarray,
    samples: bool = False,
) -> list[tuple[Statistics, np.ndarray]]:
    """For each group of a dense block: statistics by expert, and a weighted sample of inputs."""
    return _gathered((block, {}), groups, streams, weights, None, samples)


def _gathered(
    shared: tuple,
    groups: Sequence[LayerGroup],
    streams: list,
    weights: np.ndarray,
    activations: Scheme | None,
    samples: bool = False,
) -> list[tuple[Statistics, np.ndarray]]:
    observe = tapping.observer(tuple(group.layers[0] for group in groups), activations, samples)
    totals: list[Any] = [None] * len(groups)
    rows: list[list[np.ndarray]] = [[] for _ in groups]
    rng, count = np.random.default_rng(0), -(-_SAMPLE_ROWS // len(streams)) * samples
    for window, found in enumerate(
        each_window(observe, shared, streams, [*weights.swapaxes(0, 1)])
    ):
        for number, (seen, x) in enumerate(found):
            totals[number] = jax.block_until_ready(
                tapping.summed(totals[number], seen) if window else seen
            )
            chances = weights[number, window].astype(np.float64) + 1e-30
            rows[number].append(
                np.asarray(x)[rng.choice(len(chances), count, p=chances / chances.sum())]
            )
    return [*zip(totals, map(np.concatenate, rows), strict=True)]


def _dense(block: Any, results: Tensors) -> Any:
    dense = {name: dequantize(t) if isinstance(t, QArray) else t for name, t in results.items()}
    return layer_groups.with_tensors(block, dense)


def _rounding_inputs(results: Tensors, plan: Plan) -> dict[str, Any]:
    """The layers that round their inputs so far, each with its static scale or None."""
    layers = [name.removesuffix(".weight") for name, t in results.items() if isinstance(t, QArray)]
    return {layer: results.get(layer + INPUT_SCALE) for layer in layers if plan.activations}


def _rescaled(
    tensors: Tensors,
    group: LayerGroup,
    seen: tuple,
    scheme: Scheme,
    plan: Plan,
    scaling: ChannelScaling,
    config: Config,
) -> Tensors:
    if group.producer is None:
        return tensors
    w, statistics = _joined(tensors, group.weights), _one_of(seen[0], 0)
    sources = np.unique(layer_groups.sources(group, w.shape[1]), return_inverse=True)[1]
    scales = scaling._scales(Layers(w, statistics, scheme, plan.activations), seen[1], sources)
    return layer_groups.folded(tensors, group, scales, config)


def _quantized_group(
    tensors: Tensors, group: LayerGroup, statistics: Statistics, scheme: Scheme, plan: Plan
) -> Tensors:
    """Its layers are one matrix, and share any tensor scale, unless tiles would straddle them."""
    scheme = scheme_under(plan.passes, scheme)
    (rounding,) = all_of(plan.passes, Rounding) or [Rounding()]
    results: Tensors = {}
    for layers in (
        [(layer,) for layer in group.layers] if isinstance(scheme.block, tuple) else [group.layers]
    ):
        w = _joined(tensors, [f"{layer}.weight" for layer in layers])
        matrices, powers, fallbacks = [], np.zeros((2, w.shape[-2])), dict[Any, Any]()
        for expert, one in enumerate(w if w.ndim > 2 else [w]):
            own = _one_of(statistics, expert)
            q, fallback = rounding._rounded(Layers(one, own, scheme, plan.activations))
            matrices.append(q)
            powers += np.asarray(_powers(one, q, own.hessian))
            fallbacks |= {expert: fallback} if fallback else {}
        q, start = stack(matrices) if w.ndim > 2 else matrices[0], 0
        for layer in layers:
            rows = slice(start, start := start + tensors[f"{layer}.weight"].shape[-2])
            results[f"{layer}.weight"] = q[..., rows, :]
            with np.errstate(all="ignore"):
                results[layer + SQNR] = 10 * np.log10(np.divide(*powers[:, rows].sum(1)))
            for expert, fallback in fallbacks.items():
                results[f"{layer}{FELL_BACK}.{expert}"] = np.frombuffer(fallback.encode(), np.uint8)
            if plan.static and plan.activations:  # experts share theirs
                results[layer + INPUT_SCALE] = ptq.static_scale(statistics, plan.activations)
    return results


def _one_of(statistics: Statistics, expert: int) -> Statistics:
    return jax.tree.map(lambda each: each[expert], statistics)


@jax.jit
def _powers(w: jax.Array, q: QArray, hessian: jax.Array) -> jax.Array:
    return jnp.stack([output_power(each, hessian) for each in (w, dequantize(q) - w)])


def _joined(tensors: Tensors, names: list[str]) -> jax.Array:
    return jnp.concatenate([tensors[name].astype(jnp.float32) for name in names], -2)
