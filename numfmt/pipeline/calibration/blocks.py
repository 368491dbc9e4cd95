"""Calibrated quantization of a decoder, one block at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt import ptq
from numfmt.llm.config import Config
from numfmt.llm.model import Block, Llama, check_vocabulary
from numfmt.llm.packing import host_memory
from numfmt.ops.activations import rounded_inputs
from numfmt.pipeline.calibration import layer_groups
from numfmt.pipeline.calibration.layer_groups import GROUPS, LayerGroup, Tensors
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
from numfmt.quant import QArray, Scheme, dequantize

_SAMPLE_ROWS = 256
# Beside a block's own tensors, its results have these for each quantized layer.
INPUT_SCALE, SQNR, FELL_BACK = ".input_scale", ".output_sqnr_db", ".fell_back"


@dataclasses.dataclass(frozen=True)
class Plan:
    """`schemes` is by the checkpoint's name of each weight to quantize; a group has one scheme."""

    passes: Passes
    schemes: Mapping[str, Scheme]
    activations: Scheme | None = None
    static: bool = False

    def scheme(self, index: int, group: LayerGroup) -> Scheme | None:
        return self.schemes.get(layer_groups.prefix(index) + group.weights[0])


def check_fits(config: Config, windows: int, length: int) -> None:
    """Calibration holds a block's widest activations for every token, and the tokens' weights."""
    each = config.hidden_size + config.intermediate_size + len(GROUPS) * config.num_hidden_layers
    if (needed := 4 * each * windows * length) > host_memory():
        raise ValueError(
            f"calibrating on {windows} windows of {length} needs {needed / 1e9:.0f} GB, and the "
            f"limit is this machine's {host_memory() / 1e9:.0f}; lower --windows or --length"
        )


def calibrated_blocks(
    model: Llama,
    windows: np.ndarray,
    plan: Plan,
    sensitivities: np.ndarray | None,
    finished: Callable[[int], Tensors | None] = lambda _: None,
) -> Iterator[Tensors]:
    """Each block's results. Each is calibrated on what the quantized blocks before it give.

    `finished(index)` may supply a block's results from an earlier run.
    """
    streams = embedded(model, windows)
    for index, block in enumerate(model.layers):
        weights = np.ones((len(GROUPS), *windows.shape), np.float32)
        for weighing in all_of(plan.passes, TokenWeights):
            assert sensitivities is not None
            weights = weighing._weights(sensitivities[index])
        earlier = finished(index)
        results = earlier or layer_groups.tensors_of(block)
        for scaling in () if earlier else all_of(plan.passes, ChannelScaling):
            results = _rescaled(model, index, results, streams, weights, plan, scaling)
        streams = _through_block(block, index, results, streams, None if earlier else weights, plan)
        yield results


def embedded(model: Llama, windows: np.ndarray) -> list[jax.Array]:
    check_vocabulary(model, windows)
    return [model.embed_tokens.embedding[window[None]].astype(model.dtype) for window in windows]


def surveyed(
    block: Block, streams: list[jax.Array], weights: np.ndarray
) -> tuple[list[jax.Array], list[Statistics], list[np.ndarray]]:
    """A dense block's outputs; and for each group, statistics and a weighted sample of inputs."""
    totals: list[Any] = [None] * len(GROUPS)
    samples: list[list[np.ndarray]] = [[] for _ in GROUPS]
    outputs, rng = [], np.random.default_rng(0)
    for window, stream in enumerate(streams):
        x = None
        for group in range(len(GROUPS)):
            stream, x = layer_groups.advance(group, block, stream, x)
            own = weights[group, window]
            totals[group] = (totals[group] or Statistics.init(x.shape[-1])).update(x[0], own)
            chances = np.float64(own) + 1e-30
            rows = rng.choice(len(own), -(-_SAMPLE_ROWS // len(streams)), p=chances / chances.sum())
            samples[group].append(np.asarray(x)[0, rows])
        outputs.append(layer_groups.advance(len(GROUPS), block, stream, x)[0])
    return outputs, totals, [np.concatenate(rows) for rows in samples]


def _rescaled(
    model: Llama,
    index: int,
    tensors: Tensors,
    streams: list,
    weights: np.ndarray,
    plan: Plan,
    scaling: ChannelScaling,
) -> Tensors:
    _, totals, samples = surveyed(
        layer_groups.with_tensors(model.layers[index], tensors), streams, weights
    )
    for group, statistics, sample in zip(GROUPS, totals, samples, strict=True):
        if (scheme := plan.scheme(index, group)) is None:
            continue
        w = _joined(tensors, group.weights)
        origins = layer_groups.sources(group, model.config, w.shape[1])
        scales = scaling._scales(Layers(w, statistics, scheme, plan.activations), sample, origins)
        tensors = layer_groups.folded(tensors, group, scales, origins)
    return tensors


def _through_block(
    block: Block, index: int, results: Tensors, streams: list, weights: Any, plan: Plan
) -> list[jax.Array]:
    """The block's outputs. Given token `weights`, it quantizes `results` on the way."""
    inputs: list[Any] = [None] * len(streams)
    for number, group in enumerate([*GROUPS, None]):
        dense = {k: dequantize(t) if isinstance(t, QArray) else t for k, t in results.items()}
        current = layer_groups.with_tensors(block, dense)
        for window, stream in enumerate(streams):
            streams[window], inputs[window] = layer_groups.advance(
                number, current, stream, inputs[window]
            )
        if group is None or (scheme := plan.scheme(index, group)) is None:
            continue
        if weights is not None:
            statistics = Statistics.init(inputs[0].shape[-1])
            for x, own in zip(inputs, weights[number], strict=True):
                statistics = statistics.update(x[0], own)
            figures = _joined(results, group.weights), statistics.amax
            if not all(np.isfinite(each).all() for each in figures):
                name = layer_groups.prefix(index) + group.layers[0]
                raise ValueError(f"NaN or infinity is in, or reaches, {name}")
            results |= _quantized_group(results, group, statistics, scheme, plan)
        if plan.activations is not None:
            scale = results.get(group.layers[0] + INPUT_SCALE)
            inputs = [_rounded_inputs(x, plan.activations, scale) for x in inputs]
    return streams


_rounded_inputs = jax.jit(rounded_inputs, static_argnums=1)


def _quantized_group(
    tensors: Tensors, group: LayerGroup, statistics: Statistics, scheme: Scheme, plan: Plan
) -> Tensors:
    """Its layers are one matrix, and share any tensor scale, unless tiles would straddle them."""
    scheme, (rounding,) = (
        scheme_under(plan.passes, scheme),
        all_of(plan.passes, Rounding) or [Rounding()],
    )
    apart = isinstance(scheme.block, tuple)
    results: Tensors = {}
    for layers in [(layer,) for layer in group.layers] if apart else [group.layers]:
        w = _joined(tensors, [f"{layer}.weight" for layer in layers])
        q, fallback = rounding._rounded(Layers(w, statistics, scheme, plan.activations))
        signal, noise = np.asarray(_powers(w, q, statistics.hessian), np.float64)
        start = 0
        for layer in layers:
            rows = slice(start, start := start + len(tensors[f"{layer}.weight"]))
            results[f"{layer}.weight"] = q[rows]
            with np.errstate(all="ignore"):
                results[layer + SQNR] = 10 * np.log10(signal[rows].sum() / noise[rows].sum())
            if fallback:
                results[layer + FELL_BACK] = np.frombuffer(fallback.encode(), np.uint8)
            if plan.static and plan.activations:
                results[layer + INPUT_SCALE] = ptq.static_scale(statistics, plan.activations)
    return results


@jax.jit
def _powers(w: jax.Array, q: QArray, hessian: jax.Array) -> jax.Array:
    return jnp.stack([output_power(each, hessian) for each in (w, dequantize(q) - w)])


def _joined(tensors: Tensors, names: list[str]) -> jax.Array:
    return jnp.concatenate([tensors[name].astype(jnp.float32) for name in names])
