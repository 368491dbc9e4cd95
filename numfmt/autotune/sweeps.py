"""Kernel settings against the XLA form, for tuning; and the winner against its peers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numfmt.autotune.trials import Outcome, Trial, run_trials

Shape = tuple[int, int]  # inputs, outputs
PROOF = "the proof"  # the key of a trial that must pass before any setting is enabled


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Trials of one kernel on one shape. Each trial has a result for each of `rows`.

    For tuning the keys are launch settings, and None for XLA. In a benchmark the key None is
    ours and the others are (peer, form).
    """

    kernel: str
    shape: Shape
    rows: Sequence[int]
    trials: Mapping[Any, Trial]


def trial_count(sweeps: Sequence[Sweep]) -> int:
    return len(_distinct(sweeps))


def run(
    sweeps: Sequence[Sweep],
    judge: Callable[[dict[Any, Outcome], int], dict[str, Any]],
    rounds: int,
    on_trial: Callable[[], None] = lambda: None,
) -> list[dict[str, Any]]:
    """A case for each sweep and row count. A trial that sweeps share runs once."""
    trials = _distinct(sweeps)
    outcomes = dict(zip(trials, run_trials(trials, rounds, on_trial), strict=True))
    return [
        {"kernel": each.kernel, "rows": rows, "inputs": each.shape[0], "outputs": each.shape[1]}
        | judge({key: outcomes[trial] for key, trial in each.trials.items()}, index)
        for each in sweeps
        for index, rows in enumerate(each.rows)
    ]


def verdict(outcomes: dict[Any, Outcome], index: int) -> dict[str, Any]:
    """The fastest right setting, enabled if it beats XLA. Lack of memory is no verdict."""
    times = {key: _microseconds(each, index) for key, each in outcomes.items() if key != PROOF}
    xla_us, proved = times.pop(None), PROOF not in outcomes or not outcomes[PROOF].failure
    right = {config: us for config, us in times.items() if us and proved}
    best = min(right, key=right.__getitem__, default=None)
    enabled = bool(best and xla_us and right[best] < xla_us)
    return {
        "config": best and dataclasses.asdict(best),
        "enabled": enabled,
        "lacked_memory": not enabled and any(each.lacked_memory for each in outcomes.values()),
        "kernel_us": best and right[best],
        "xla_us": xla_us,
        "failures": [f"{k or 'XLA'} {o.failure}" for k, o in outcomes.items() if o.failure],
    }


def speedups(outcomes: dict[Any, Outcome], index: int) -> dict[str, Any]:
    """Our time, and how much faster that is than each peer's fastest form."""
    times = {key: _microseconds(outcome, index) for key, outcome in outcomes.items()}
    us, peers = times.pop(None), dict[str, float]()
    for (peer, _), peer_us in times.items():
        if peer_us:
            peers[peer] = min(peer_us, peers.get(peer, peer_us))
    return {
        "us": us,
        "peer_us": peers,
        "speedup": {peer: us and round(peer_us / us, 2) for peer, peer_us in peers.items()},
        "failures": [outcome.failure for outcome in outcomes.values() if outcome.failure],
    }


def _distinct(sweeps: Sequence[Sweep]) -> list[Trial]:
    return list(dict.fromkeys(trial for each in sweeps for trial in each.trials.values()))


def _microseconds(outcome: Outcome, index: int) -> float | None:
    timing = outcome.timings[index] if outcome.timings else None
    return None if timing is None else round(timing.median * 1e6, 2)
