"""Wall-clock times that can be compared on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    """Seconds a call: the median, and the first and third quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        if len(seconds) == 1:
            return cls(*seconds * 3)
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        return cls(median, low, high)


def seconds_per_call(function: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def interleaved(
    functions: Mapping[str, Callable[[], Any]], rounds: int, round_seconds: float = 0.03
) -> dict[str, Timing]:
    """Time the functions in turn, so that a slow spell hits them all. Compilation is left out."""
    calls = {}
    for name, function in functions.items():
        seconds_per_call(function)
        calls[name] = max(1, int(round_seconds / seconds_per_call(function)))
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            seconds[name] += [seconds_per_call(function) for _ in range(calls[name])]
    return {name: Timing.of(each) for name, each in seconds.items()}
