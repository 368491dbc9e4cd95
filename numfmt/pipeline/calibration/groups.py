"""Rounding the layers that read one input."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt import ptq
from numfmt.formats.hadamard import hadamard
from numfmt.llm import LayerGroup
from numfmt.ops.activations import rounded_inputs
from numfmt.pipeline.calibration.layer_groups import Tensors, joined
from numfmt.pipeline.calibration.passes import (
    Layers,
    Passes,
    Rotation,
    Rounding,
    one_of,
    scheme_under,
)
from numfmt.pipeline.calibration.surveying import Seen
from numfmt.pipeline.calibration.tapping import InputRounding
from numfmt.ptq import Statistics
from numfmt.ptq.cholesky import shrinkage
from numfmt.ptq.correction import corrected
from numfmt.ptq.rotations import block_for, both_sides
from numfmt.ptq.statistics import dot, output_power
from numfmt.quant import QArray, Scheme, dequantize, qarray, stack

# Beside a block's own tensors, its results have these for each quantized layer.
INPUT_SCALE, SQNR, FELL_BACK = ".input_scale", ".output_sqnr_db", ".fell_back"


@dataclasses.dataclass(frozen=True)
class Plan:
    """`schemes` is by the numbers of a block and of a group in it. Other groups stay dense."""

    passes: Passes
    schemes: Mapping[tuple[int, int], Scheme]
    activations: Scheme | None = None
    static: bool = False

    @property
    def rotates_online(self) -> bool:
        return Rotation(online=True) in self.passes


def input_roundings(results: Tensors, plan: Plan) -> dict[str, InputRounding]:
    """Of the layers that round their inputs so far."""
    return {
        (layer := name.removesuffix(".weight")): InputRounding(
            results.get(layer + INPUT_SCALE),
            jnp.asarray(q.rotation > 1) if plan.rotates_online else None,
        )
        for name, q in results.items()
        if isinstance(q, QArray) and plan.activations
    }


def quantized_group(
    tensors: Tensors,
    group: LayerGroup,
    seen: Seen,
    scheme: Scheme,
    plan: Plan,
    weights: np.ndarray,
    outputs: jax.Array | None,
) -> Tensors:
    """`weights` are the tokens', and `outputs` the Hessian of the group's."""
    w, statistics, samples = joined(tensors, group.weights), seen.statistics, weights.size
    if len(folds := seen.folds(w)) == 2:
        w = corrected(w, *folds, shrinkage(statistics.hessian[0], samples))
    whole = Layers(
        w, statistics, scheme_under(plan.passes, scheme), plan.activations, samples, outputs
    )
    heights = {layer: tensors[f"{layer}.weight"].shape[-2] for layer in group.layers}
    return in_the_better_basis(whole, heights, plan, seen, float(weights.sum()))


def in_the_better_basis(
    whole: Layers, heights: dict[str, int], plan: Plan, seen: Seen, total: float
) -> Tensors:
    """Rounded as they are, or rotated. `total` is the weight of all the tokens."""
    w, statistics, (results, error) = whole.w, whole.statistics, _rounded(whole, heights, plan)
    if not plan.rotates_online or w.ndim > 2 or (block := block_for(w.shape[1])) == 1:
        return results

    amax = jnp.full_like(statistics.amax, seen.rotated_amax)
    statistics = statistics._replace(hessian=both_sides(statistics.hessian, block), amax=amax)
    turned = whole._replace(w=hadamard(w, block), statistics=statistics)
    others, other_error = _rounded(turned, heights, plan)
    if plan.activations:
        key = next(iter(heights)) + INPUT_SCALE
        error += total * _input_error(w, seen.sample, plan.activations, results.get(key))
        sample = hadamard(seen.sample, block)
        other_error += total * _input_error(turned.w, sample, plan.activations, others.get(key))
    if not other_error < error:
        return results
    names = (f"{layer}.weight" for layer in heights)
    return others | {name: qarray.with_rotation(others[name], block) for name in names}


def of_expert(statistics: Statistics, expert: int) -> Statistics:
    return jax.tree.map(lambda each: each[expert], statistics)


def _rounded(whole: Layers, heights: dict[str, int], plan: Plan) -> tuple[Tensors, float]:
    """And the outputs' squared error. The layers are one matrix, and share any tensor scale,
    unless tiles would straddle them."""
    rounding, results, error = one_of(plan.passes, Rounding) or Rounding(), Tensors(), 0.0
    tiled, end = isinstance(whole.scheme.block, tuple), 0
    for layers in [[layer] for layer in heights] if tiled else [[*heights]]:
        part = slice(end, end := end + sum(heights[layer] for layer in layers))
        w, outputs = (
            whole.w[..., part, :],
            None if whole.outputs is None else whole.outputs[part, part],
        )
        matrices, powers, fallbacks = [], np.zeros((2, w.shape[-2])), dict[Any, Any]()
        for expert, one in enumerate(w if w.ndim > 2 else [w]):
            own = of_expert(whole.statistics, expert)
            # Two experts for each token is usual, and damping needs no better count.
            samples = max(2 * whole.samples // len(w), 1) if w.ndim > 2 else whole.samples
            q, fallback = rounding._rounded(
                whole._replace(w=one, statistics=own, samples=samples, outputs=outputs)
            )
            matrices.append(q)
            powers += np.asarray(_powers(one, q, own.hessian))
            fallbacks |= {expert: fallback} if fallback else {}
        q, start = stack(matrices) if w.ndim > 2 else matrices[0], 0
        error += float(powers[1].sum())
        for layer in layers:
            rows = slice(start, start := start + heights[layer])
            results[f"{layer}.weight"] = q[..., rows, :]
            with np.errstate(all="ignore"):
                results[layer + SQNR] = 10 * np.log10(np.divide(*powers[:, rows].sum(1)))
            for expert, fallback in fallbacks.items():
                results[f"{layer}{FELL_BACK}.{expert}"] = np.frombuffer(fallback.encode(), np.uint8)
            if plan.static and plan.activations:  # experts share theirs
                results[layer + INPUT_SCALE] = ptq.static_scale(whole.statistics, plan.activations)
    return results, error


@jax.jit
def _powers(w: jax.Array, q: QArray, hessian: jax.Array) -> jax.Array:
    return jnp.stack([output_power(each, hessian) for each in (w, dequantize(q) - w)])


def _input_error(w: jax.Array, sample: Any, activations: Scheme, scale: Any) -> float:
    """What rounding a row of inputs adds to the outputs' squared error."""
    errors = rounded_inputs(jnp.asarray(sample), activations, scale) - sample
    return float(jnp.square(dot(errors, w.T)).sum(1).mean())
