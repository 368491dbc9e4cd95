"""A scheme for each group, to meet a size at the least KL divergence."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.llm.model import Llama
from numfmt.pipeline.calibration import blocks, layer_groups
from numfmt.pipeline.calibration.layer_groups import GROUPS
from numfmt.pipeline.calibration.passes import GPTQ, Passes, scheme_under
from numfmt.ptq.cholesky import remaining_power
from numfmt.ptq.gptq import DAMPING
from numfmt.quant import Scheme, error_report, quantize

_STEPS = 2**16  # into which the spare bytes are cut


def sizes(
    model_shapes: Sequence[Sequence[tuple[int, ...]]], options: Sequence[Scheme]
) -> np.ndarray:
    """`[groups, options]`, in bytes, from the shapes of each group's weights."""
    return np.array([[sum(_bytes(s, o) for s in group) for o in options] for group in model_shapes])


@functools.cache
def _bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), scheme)).nbytes


def estimated_kl(
    model: Llama,
    windows: np.ndarray,
    sensitivities: np.ndarray,
    options: Sequence[Scheme],
    passes: Passes,
    on_block: Callable[[], None],
) -> np.ndarray:
    """`[blocks, groups, options]`: what each alone would cost, to second order."""
    streams = blocks.embedded(model, windows)
    with_feedback = GPTQ() in passes
    costs = np.zeros((len(model.layers), len(GROUPS), len(options)))
    for index, block in enumerate(model.layers):
        tensors = layer_groups.tensors_of(block)
        dense = layer_groups.with_tensors(block, tensors)
        streams, totals, _ = blocks.surveyed(dense, streams, sensitivities[index])
        for number, (group, (hessian, *_)) in enumerate(zip(GROUPS, totals, strict=True)):
            power = remaining_power(hessian, DAMPING) if with_feedback else jnp.trace(hessian)
            w = jnp.concatenate([tensors[name] for name in group.weights])
            for column, scheme in enumerate(options):
                noise = 10 ** (-float(error_report(w, scheme_under(passes, scheme)).sqnr_db) / 10)
                costs[index, number, column] = noise * float(power) / (2 * windows.size)
        on_block()
    return np.nan_to_num(costs)


def cheapest_within(costs: np.ndarray, sizes: np.ndarray, budget: float) -> list[int]:
    """A column for each row, of the least total cost whose total size is within the budget."""
    spare = budget - sizes.min(1).sum()
    extra = np.ceil((sizes - sizes.min(1, keepdims=True)) * _STEPS / max(spare, 0.5)).astype(int)
    if sizes[np.arange(len(sizes)), costs.argmin(1)].sum() <= budget:
        return costs.argmin(1).tolist()
    best, choices = np.zeros(_STEPS + 1), []  # by the steps that may be spent
    for row, needs in zip(costs, extra.clip(max=_STEPS + 1), strict=True):
        totals = np.full((len(row), _STEPS + 1), np.inf)
        for total, cost, need in zip(totals, row, needs, strict=True):
            total[need:] = best[: _STEPS + 1 - need] + cost
        best = totals.min(0)
        choices.append(totals.argmin(0).astype(np.uint8))
    chosen, left = [], _STEPS
    for choice, needs in zip(choices[::-1], extra[::-1], strict=True):
        chosen.append(int(choice[left]))
        left -= needs[chosen[-1]]
    return chosen[::-1]
