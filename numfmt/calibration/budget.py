"""A scheme for each group: the least KL divergence at a size, or the least size at a KL."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from numfmt.quant import Scheme

_MOST_TRIES, _AIM, _NEAR_ENOUGH = 4, 0.93, 0.85
_STEPS = 2**16  # into which the spare bytes are cut


def spare_bytes(
    bits: float, values: int, fixed: int, sizes: np.ndarray, schemes: Iterable[Scheme], option: str
) -> float:
    """Gives the bytes that the rows of `sizes` may take, so that `values` average `bits` each.

    Raises:
      ValueError: if their smallest columns and the `fixed` bytes already take more.
    """
    least = 8 * (sizes.min(1).sum() + fixed) / values
    if not bits >= least:
        names = dict.fromkeys(scheme.name for scheme in schemes)
        raise ValueError(
            f"{option}{bits:g} is under the {math.ceil(least * 100) / 100} that the smallest of "
            f"these schemes takes: {', '.join(names)}"
        )
    return bits * values / 8 - fixed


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
