"""Wall-clock times that can be compared on a noisy machine."""

import collections
import math
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from numfmt.autotune.timing import Timing, seconds_per_call

# A dot, or a library call or fusion that XLA made from one, or one of our product kernels.
_PRODUCT = re.compile(
    r"%(\S+) = .*(?: dot\(|(?:custom-call\(|kind=kCustom).*op_name=\"[^\"]*(?:dot_general|matmul))"
)
_SETTLING_SECONDS = 0.02  # OpenMP's threads spin for a while after their work, and slow the next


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
            time.sleep(_SETTLING_SECONDS)
            seconds[name] += [seconds_per_call(function) for _ in range(calls[name])]
    return {name: Timing.of(each) for name, each in seconds.items()}


def matmul_share(compiled: Any, *arguments: Any) -> float:
    """Of the time that a profile gives to a program's operations, the share in matrix products."""
    products = set(_PRODUCT.findall(compiled.as_text()))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            seconds_per_call(lambda: compiled(*arguments), calls=5)
        (file,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    times: collections.Counter[bool] = collections.Counter()
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        if operation := dict(event.stats).get("hlo_op"):
            times[operation in products] += int(event.duration_ns)
    return times[True] / times.total() if times.total() else math.nan
