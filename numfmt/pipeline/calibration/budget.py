"""A scheme for each group, to meet a size at the least KL divergence."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.llm import Decoder
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.pipeline.calibration import blocks, layer_groups
from numfmt.pipeline.calibration.passes import GPTQ, Passes, scheme_under
from numfmt.ptq.cholesky import remaining_power
from numfmt.ptq.gptq import DAMPING
from numfmt.quant import Scheme, error_report, quantize

_STEPS = 2**16  # into which the spare bytes are cut


@functools.cache
def stored_bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), scheme)).nbytes


def estimated_kl(
    model: Decoder,
    windows: np.ndarray,
    sensitivities: np.ndarray,
    options: Mapping[tuple[int, int], Sequence[Scheme]],
    passes: Passes,
    on_block: Callable[[], None],
) -> np.ndarray:
    """`[groups, options]`: what each alone would cost, to second order."""
    streams, costs = blocks.streams_of(model, windows), {}
    for index, block in enumerate(model.layers):
        tensors, groups = (
            layer_groups.tensors_of(block),
            layer_groups.groups_of(model.config, index),
        )
        dense = layer_groups.with_tensors(block, tensors)
        seen = blocks.surveyed(dense, groups, streams, sensitivities[index])
        streams = [*each_window(through, dense, streams)]
        for number, (group, ((hessians, *_), _)) in enumerate(zip(groups, seen, strict=True)):
            power = sum(
                np.nan_to_num(remaining_power(h, DAMPING)) if GPTQ() in passes else jnp.trace(h)
                for h in hessians
            )
            power *= sensitivities[index, number].mean() if len(hessians) > 1 else 1
            w = jnp.concatenate([tensors[name] for name in group.weights], -2)
            errors = (
                error_report(w, scheme_under(passes, each))
                for each in options.get((index, number), ())
            )
            costs[index, number] = [10 ** (-float(e.sqnr_db) / 10) * float(power) for e in errors]
        on_block()
    return np.nan_to_num(np.array([costs[key] for key in options]) / (2 * windows.size))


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
