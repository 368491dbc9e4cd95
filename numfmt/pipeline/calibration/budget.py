"""A scheme for each group: the least KL divergence at a size, or the least size at a KL."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats.hadamard import hadamard
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.llm.model import with_blocks
from numfmt.pipeline.calibration import blocks, layer_groups
from numfmt.pipeline.calibration.calibrating import Calibration
from numfmt.pipeline.calibration.passes import GPTQ, Rotation, one_of, scheme_under
from numfmt.pipeline.calibration.sensitivity import table_hessians
from numfmt.pipeline.calibration.surveying import surveyed
from numfmt.ptq import Statistics
from numfmt.ptq.cholesky import remaining_power, shrinkage
from numfmt.ptq.rotations import block_for, both_sides
from numfmt.quant import Scheme, error_report, quantize

Key = tuple[int, int] | str  # the numbers of a block and of a group in it, or a table's own name
_PRICED_ROWS = 256
_MOST_TRIES, _AIM, _NEAR_ENOUGH = 4, 0.93, 0.85
_STEPS = 2**16  # into which the spare bytes are cut


@functools.cache
def stored_bytes(shape: tuple[int, ...], scheme: Scheme) -> int:
    return jax.eval_shape(lambda: quantize(jnp.zeros(shape), scheme)).nbytes


def estimated_kl(calibration: Calibration, options: Mapping[Key, Sequence[Scheme]]) -> np.ndarray:
    """`[keys, options]`: what each alone would cost, to second order."""
    model, found = calibration.model, calibration.sensitivities
    count, costs = len(calibration.given), dict[Key, list[float]]()
    streams, advance = (
        blocks.streams_of(model, calibration.given),
        calibration.stage("Pricing", len(model.layers)),
    )
    for index, block in enumerate(model.layers):
        tensors, groups = (
            layer_groups.tensors_of(block),
            layer_groups.groups_of(model.config, index),
        )
        dense, weights = layer_groups.with_tensors(block, tensors), found.tokens[index, :, :count]
        seen, outputs = (
            surveyed(dense, groups, streams, weights),
            calibration.output_hessians(index),
        )
        streams = [*each_window(through, dense, streams)]
        for number, (group, each) in enumerate(zip(groups, seen, strict=True)):
            hessians, w = each.statistics.hessian, layer_groups.joined(tensors, group.weights)
            share = weights[number].mean() if len(hessians) > 1 else 1
            if (output := outputs.get(group.layers)) is not None:
                share *= _left_by_feedback(output, calibration.windows.size)
            schemes = options.get((index, number), ())
            costs[index, number] = [share * c for c in _costs(w, hessians, schemes, calibration)]
        advance()
    if tables := [key for key in options if isinstance(key, str)]:
        head = Statistics.init(model.config.hidden_size).update(
            model.norm(jnp.concatenate(streams))
        )
        found = found._replace(lookups=found.lookups * count / len(calibration.windows))
        of_table, tensors = (
            table_hessians(model, head.hessian, found),
            layer_groups.tensors_of(with_blocks(model, [])),
        )
        for name in tables:
            w = tensors[name][:: -(-len(tensors[name]) // _PRICED_ROWS)].astype(jnp.float32)
            power = float(jnp.square(w).mean())
            costs[name] = [
                power * c for c in _costs(w, of_table[name][None], options[name], calibration)
            ]
    return np.nan_to_num(np.array([costs[key] for key in options]) / (2 * calibration.given.size))


def _costs(
    w: jax.Array, hessians: jax.Array, schemes: Sequence[Scheme], calibration: Calibration
) -> list[float]:
    """Each scheme's relative error, times the power of the inputs that it meets."""
    passes, rows = calibration.passes, w.reshape(-1, w.shape[-1])
    rows = rows[:: -(-len(rows) // _PRICED_ROWS)]
    if Rotation(online=True) in passes and w.ndim == 2:
        block = block_for(w.shape[1])
        rows, hessians = hadamard(rows, block), both_sides(hessians, block)
    rounding, samples = one_of(passes, GPTQ), calibration.given.size
    power = sum(
        np.nan_to_num(remaining_power(h, rounding._damping(h, samples)))
        if rounding
        else jnp.trace(h)
        for h in hessians
    )
    errors = (error_report(rows, scheme_under(passes, each)) for each in schemes)
    return [10 ** (-float(error.sqnr_db) / 10) * float(power) for error in errors]


def _left_by_feedback(outputs: jax.Array, samples: int) -> float:
    damping = shrinkage(outputs, samples)
    share = remaining_power(outputs, damping) / (jnp.trace(outputs) * (1 + damping))
    return float(np.nan_to_num(share, nan=1))


def smallest_within(costs: np.ndarray, sizes: np.ndarray, most_cost: float) -> list[int]:
    """A column for each row, of the least total size whose total cost is within the limit.

    If there is none, the cheapest.
    """
    low, high, rows = sizes.min(1).sum(), sizes.max(1).sum(), np.arange(len(costs))
    if costs[rows, sizes.argmin(1)].sum() <= most_cost:
        return sizes.argmin(1).tolist()
    while high - low > max(high / 1024, 1):
        middle = (low + high) / 2
        passes = costs[rows, cheapest_within(costs, sizes, middle)].sum() <= most_cost
        low, high = (low, middle) if passes else (middle, high)
    return cheapest_within(costs, sizes, high)


def measured_within(
    costs: np.ndarray, sizes: np.ndarray, most_kl: float, measure: Callable[[list[int]], float]
) -> list[int]:
    """The smallest try whose measured KL is within the limit. Each one corrects the next."""
    rows, ratio, tried = np.arange(len(costs)), 1.0, dict[tuple[int, ...], float]()
    while len(tried) < _MOST_TRIES:
        chosen = (*smallest_within(costs, sizes, _AIM * most_kl / ratio),)
        if chosen in tried:
            break
        tried[chosen] = kl = measure([*chosen])
        if _NEAR_ENOUGH * most_kl <= kl <= most_kl:
            break
        ratio = max(kl / max(costs[rows, chosen].sum(), 1e-30), 1e-3)
    finest = (*costs.argmin(1).tolist(),)
    if not any(kl <= most_kl for kl in tried.values()) and finest not in tried:
        tried[finest] = measure([*finest])
    if not (passing := [chosen for chosen, kl in tried.items() if kl <= most_kl]):
        raise ValueError(
            f"--max-kl {most_kl:g} is under the {tried[finest]:.2g} of the finest schemes"
        )
    return [*min(passing, key=lambda chosen: sizes[rows, chosen].sum())]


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
