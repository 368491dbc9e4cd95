"""Calibrated quantization of a decoder, one block at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt import ptq
from numfmt.formats import IntFormat
from numfmt.llm import sites
from numfmt.llm.config import Config
from numfmt.llm.model import Block, Llama, check_vocabulary
from numfmt.llm.packing import host_memory
from numfmt.llm.sites import SITES, Site, Tensors
from numfmt.nn.linear import rounded_inputs
from numfmt.ptq import Statistics, feedback, salience
from numfmt.ptq.statistics import output_power
from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize

_SAMPLE_ROWS = 256
# Sensitivities come from one draw a token, so they are noisy; a power under 1 trusts them less.
_TRUST = 0.75
_LEAST_WEIGHT = np.float32(1e-20)
# Beside a block's own tensors, its results have these for each quantized layer.
INPUT_SCALE, SQNR, DAMPING = ".input_scale", ".output_sqnr_db", ".damping"


class Steps(NamedTuple):
    """What a method does.

    Attributes:
      scaling: `"awq"`, `"smoothquant"` or None: how input channels are rescaled first.
      rounding: `"nearest"`, `"clipped"` or `"gptq"`.
      search: whether block scales are searched for.
      weighted: whether tokens count by their `sensitivities`.
    """

    scaling: str | None
    rounding: str
    search: bool = False
    weighted: bool = False

    def applied_to(self, scheme: Scheme) -> Scheme:
        # INT8 has so little error to save that clipping costs more, on unseen text.
        gains = scheme.scale_format is not None and scheme.element != IntFormat(8)
        return get_scheme(scheme, scale="search") if self.search and gains else scheme


def steps_of(method: str, activations: Scheme | None) -> Steps:
    # Scaling buys floats nothing, and nor does it help GPTQ on weights alone.
    has_outliers = activations is not None and isinstance(activations.element, IntFormat)
    return {
        "rtn": Steps(None, "nearest"),
        "gptq": Steps(None, "gptq", search=True),
        "awq": Steps("awq", "clipped"),
        "smoothquant": Steps("smoothquant", "nearest"),
        "auto": Steps("smoothquant" if has_outliers else None, "gptq", search=True, weighted=True),
    }[method]


@dataclasses.dataclass(frozen=True)
class Plan:
    """`schemes` is by the checkpoint's name of each weight to quantize; a site has one scheme."""

    steps: Steps
    schemes: Mapping[str, Scheme]
    activations: Scheme | None = None
    static: bool = False
    strength: float | None = None

    def scheme(self, index: int, site: Site) -> Scheme | None:
        return self.schemes.get(sites.prefix(index) + site.weights[0])


def check_fits(config: Config, windows: int, length: int) -> None:
    """Calibration holds a block's widest activations for every token, and the tokens' weights."""
    each = config.hidden_size + config.intermediate_size + len(SITES) * config.num_hidden_layers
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
        weights = np.ones((len(SITES), *windows.shape), np.float32)
        if sensitivities is not None and plan.steps.weighted:
            weights = _token_weights(sensitivities[index])
        earlier = finished(index)
        results = earlier or sites.tensors_of(block)
        if not earlier and plan.steps.scaling:
            results = _rescaled(model, index, results, streams, weights, plan)
        streams = _through_block(block, index, results, streams, None if earlier else weights, plan)
        yield results


def embedded(model: Llama, windows: np.ndarray) -> list[jax.Array]:
    check_vocabulary(model, windows)
    return [model.embed_tokens.embedding[window[None]].astype(model.dtype) for window in windows]


def _token_weights(sensitivities: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        weights = (sensitivities / sensitivities.mean((1, 2), keepdims=True)) ** _TRUST
    # No token is padding, so none may be absent from the maxima, however little it sways the rest.
    return np.maximum(np.nan_to_num(weights, nan=1), _LEAST_WEIGHT)


def surveyed(
    block: Block, streams: list[jax.Array], weights: np.ndarray
) -> tuple[list[jax.Array], list[Statistics], list[np.ndarray]]:
    """A dense block's outputs; and for each site, statistics and a weighted sample of inputs."""
    totals: list[Any] = [None] * len(SITES)
    samples: list[list[np.ndarray]] = [[] for _ in SITES]
    outputs, rng = [], np.random.default_rng(0)
    for window, stream in enumerate(streams):
        x = None
        for site in range(len(SITES)):
            stream, x = sites.advance(site, block, stream, x)
            own = weights[site, window]
            totals[site] = (totals[site] or Statistics.init(x.shape[-1])).update(x[0], own)
            chances = np.float64(own) + 1e-30
            rows = rng.choice(len(own), -(-_SAMPLE_ROWS // len(streams)), p=chances / chances.sum())
            samples[site].append(np.asarray(x)[0, rows])
        outputs.append(sites.advance(len(SITES), block, stream, x)[0])
    return outputs, totals, [np.concatenate(rows) for rows in samples]


def _rescaled(
    model: Llama, index: int, tensors: Tensors, streams: list, weights: np.ndarray, plan: Plan
) -> Tensors:
    _, totals, samples = surveyed(
        sites.with_tensors(model.layers[index], tensors), streams, weights
    )
    for site, statistics, sample in zip(SITES, totals, samples, strict=True):
        if (scheme := plan.scheme(index, site)) is None:
            continue
        w = _joined(tensors, site.weights)
        origins = sites.sources(site, model.config, w.shape[1])
        if plan.steps.scaling == "awq":
            scales = ptq.awq_scales(w, statistics, scheme, origins)
        else:
            search: Any = {"sample": sample, "scheme": scheme, "activations": plan.activations}
            search = search if plan.strength is None else {}
            scales = ptq.smoothquant_scales(w, statistics, plan.strength, sources=origins, **search)
        tensors = sites.folded(tensors, site, scales, origins)
    return tensors


def _through_block(
    block: Block, index: int, results: Tensors, streams: list, weights: Any, plan: Plan
) -> list[jax.Array]:
    """The block's outputs. Given token `weights`, it quantizes `results` on the way."""
    inputs: list[Any] = [None] * len(streams)
    for number, site in enumerate([*SITES, None]):
        dense = {k: dequantize(t) if isinstance(t, QArray) else t for k, t in results.items()}
        current = sites.with_tensors(block, dense)
        for window, stream in enumerate(streams):
            streams[window], inputs[window] = sites.advance(number, current, stream, inputs[window])
        if site is None or (scheme := plan.scheme(index, site)) is None:
            continue
        if weights is not None:
            statistics = Statistics.init(inputs[0].shape[-1])
            for x, own in zip(inputs, weights[number], strict=True):
                statistics = statistics.update(x[0], own)
            if (
                not np.isfinite(_joined(results, site.weights)).all()
                or not np.isfinite(statistics.amax).all()
            ):
                raise ValueError(
                    f"NaN or infinity is in, or reaches, {sites.prefix(index)}{site.layers[0]}"
                )
            results |= _quantized_site(results, site, statistics, scheme, plan)
        if plan.activations is not None:
            scale = results.get(site.layers[0] + INPUT_SCALE)
            inputs = [_rounded_inputs(x, plan.activations, scale) for x in inputs]
    return streams


_rounded_inputs = jax.jit(rounded_inputs, static_argnums=1)


def _quantized_site(
    tensors: Tensors, site: Site, statistics: Statistics, scheme: Scheme, plan: Plan
) -> Tensors:
    """Its layers are one matrix, and share any tensor scale, unless tiles would straddle them."""
    scheme = plan.steps.applied_to(scheme)
    apart = isinstance(scheme.block, tuple)
    results: Tensors = {}
    for layers in [(layer,) for layer in site.layers] if apart else [site.layers]:
        w, damping = _joined(tensors, [f"{layer}.weight" for layer in layers]), feedback.DAMPING
        if plan.steps.rounding == "gptq":
            q, damping = feedback.solve(w, statistics.hessian, scheme, damping)
        elif plan.steps.rounding == "clipped":
            q = salience.clipped(w, statistics.hessian, scheme)
        if plan.steps.rounding == "nearest" or np.isinf(damping):
            q = quantize(w, scheme)
        signal, noise = np.asarray(_powers(w, q, statistics.hessian), np.float64)
        start = 0
        for layer in layers:
            rows = slice(start, start := start + len(tensors[f"{layer}.weight"]))
            results[f"{layer}.weight"] = q if apart else _rows(q, rows)
            with np.errstate(all="ignore"):
                results[layer + SQNR] = 10 * np.log10(signal[rows].sum() / noise[rows].sum())
            results[layer + DAMPING] = np.float32(damping)
            if plan.static and plan.activations:
                results[layer + INPUT_SCALE] = ptq.static_scale(statistics, plan.activations)
    return results


@jax.jit
def _powers(w: jax.Array, q: QArray, hessian: jax.Array) -> jax.Array:
    return jnp.stack([output_power(each, hessian) for each in (w, dequantize(q) - w)])


def _joined(tensors: Tensors, names: list[str]) -> jax.Array:
    return jnp.concatenate([tensors[name].astype(jnp.float32) for name in names])


def _rows(q: QArray, rows: slice) -> QArray:
    return jax.tree.map(lambda leaf: leaf[rows] if leaf.shape[:1] == q.shape[:1] else leaf, q)
