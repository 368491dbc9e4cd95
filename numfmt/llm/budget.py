"""A scheme for each site, to meet a size at the least KL divergence."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.llm import calibration, sites
from numfmt.llm.model import Llama
from numfmt.llm.sites import SITES
from numfmt.ptq.factoring import remaining_power
from numfmt.ptq.feedback import DAMPING
from numfmt.quant import Scheme, error_report, quantize

_STEPS = 2**16  # into which the spare bytes are cut


def sizes(
    model_shapes: Sequence[Sequence[tuple[int, ...]]], options: Sequence[Scheme]
) -> np.ndarray:
    """`[sites, options]`, in bytes, from the shapes of each site's weights."""
    return np.array([[sum(_bytes(s, o) for s in site) for o in options] for site in model_shapes])


@functools.cache
def _bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), scheme)).nbytes


def estimated_kl(
    model: Llama,
    windows: np.ndarray,
    sensitivities: np.ndarray,
    options: Sequence[Scheme],
    steps: calibration.Steps,
    on_block: Callable[[], None],
) -> np.ndarray:
    """`[blocks, sites, options]`: what each alone would cost, to second order."""
    streams = calibration.embedded(model, windows)
    with_feedback = steps.rounding == "gptq"
    costs = np.zeros((len(model.layers), len(SITES), len(options)))
    for index, block in enumerate(model.layers):
        tensors = sites.tensors_of(block)
        dense = sites.with_tensors(block, tensors)
        streams, totals, _ = calibration.surveyed(dense, streams, sensitivities[index])
        for number, (site, (hessian, *_)) in enumerate(zip(SITES, totals, strict=True)):
            power = remaining_power(hessian, DAMPING) if with_feedback else jnp.trace(hessian)
            w = jnp.concatenate([tensors[name] for name in site.weights])
            for column, scheme in enumerate(options):
                noise = 10 ** (-float(error_report(w, steps.applied_to(scheme)).sqnr_db) / 10)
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
