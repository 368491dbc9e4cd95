"""Check and time GPU code in child processes, so that a crash or a hang costs one trial only."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numfmt.autotune.timing import Timing, seconds_per_call
from numfmt.child import SHARED_GPU, Child
from numfmt.quant.qarray import leaf_bytes

COMPILE_SECONDS = 150
RUN_SECONDS = 20
_ROTATED_BYTES = 250e6  # five times an H100's L2 cache
_MOST_CHILDREN = 16  # each holds a CUDA context
_SERVE = [sys.executable, "-P", "-c", f"import sys, {__name__} as m; m.serve(int(sys.argv[1]))"]


@dataclasses.dataclass(frozen=True)
class Trial:
    """`function(x, w)`, to be run for each `x` of a problem.

    Attributes:
      function: must be picklable, and defined in a module that can be imported.
      problem: a file from `save_problem`.
      tolerance: the largest `mismatch` that counts as right.
      calls: how many calls share one compiled program, which hides the cost of dispatch.
      identical_to: another function, whose result must be the same bit for bit.
    """

    function: Callable[[Any, Any], Any]
    problem: Path
    tolerance: float
    calls: int
    identical_to: Callable[[Any, Any], Any] | None = None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """For each `x`, the time of a call, or None if the result was wrong or never came."""

    timings: Sequence[Timing | None]
    failure: str | None


def save_problem(path: Path, xs: Sequence[Any], w: Any, expected: Sequence[Any]) -> Path:
    """`path` must be in a private temporary folder, since the children unpickle it."""
    with path.open("wb") as file:
        pickle.dump(jax.device_get((xs, w, expected)), file, pickle.HIGHEST_PROTOCOL)
    return path


def mismatch(actual: Any, expected: Any) -> float:
    """The worst error, relative to the expected value plus the typical one. NaN if any is."""

    def worst(a: Any, b: Any) -> np.floating:
        a, b = np.asarray(a).astype(np.float32), np.asarray(b).astype(np.float32)
        return np.max(np.abs(a - b) / (np.abs(b) + np.sqrt(np.mean(b * b))))

    return float(np.max(jax.tree.leaves(jax.tree.map(worst, actual, expected))))


def children_at_once() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)


def run_trials(
    trials: Sequence[Trial], rounds: int, on_trial: Callable[[], None] = lambda: None
) -> list[Outcome]:
    """Compile as many trials at once as there are cores; then they take turns on the device."""
    outcomes = []
    at_once = children_at_once()
    for first in range(0, len(trials), at_once):
        with contextlib.ExitStack() as stack:
            children = [_Worker(trial, stack) for trial in trials[first : first + at_once]]
            deadline = time.monotonic() + COMPILE_SECONDS
            for child in children:
                child.receive("compiling", deadline - time.monotonic())
            errors = [child.ask("check") for child in children]
            samples = [[child.ask("time") for child in children] for _ in range(rounds)]
        for child, error, *times in zip(children, errors, *samples, strict=True):
            outcomes.append(child.outcome(error, times))
            on_trial()
    return outcomes


class _Worker:
    """A child process that has compiled one trial, and checks or times it on request."""

    def __init__(self, trial: Trial, stack: contextlib.ExitStack) -> None:
        self.trial = trial
        self.failure = ""
        self.pipe, far_end = multiprocessing.Pipe()
        stack.enter_context(self.pipe)
        with far_end:
            command = [*_SERVE, str(far_end.fileno())]
            child = Child(command, environment=SHARED_GPU, pass_fds=[far_end.fileno()])
            self.process = stack.enter_context(child)
            self.pipe.send(trial)

    def ask(self, request: str) -> Any:
        if self.failure:
            return None
        with contextlib.suppress(OSError):  # `receive` reports a dead child
            self.pipe.send(request)
        return self.receive("running", RUN_SECONDS)

    def receive(self, activity: str, seconds: float) -> Any:
        try:
            answer = self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else "timed out"
        except (EOFError, OSError):
            answer = "crashed"
        if isinstance(answer, str):
            self.failure = f"while {activity}: {answer}"
            self.process.kill()
        return answer

    def outcome(self, errors: list[float], rounds: list[list[float]]) -> Outcome:
        if self.failure:
            return Outcome((), self.failure)
        timings = [
            Timing.of(seconds) if error <= self.trial.tolerance else None
            for error, *seconds in zip(errors, *rounds, strict=True)
        ]
        return Outcome(
            timings, None if all(timings) else f"wrong result: off by {np.max(errors):.2g}"
        )


def serve(descriptor: int) -> None:
    """Run in a worker: take a trial from the pipe with this descriptor, and answer requests."""
    pipe = Connection(descriptor)
    try:
        trial = pipe.recv()
        programs, expected, references = _compiled(trial)
        pipe.send(None)
        while True:
            if pipe.recv() == "check":
                results = [program()[-1] for program in programs]
                if not all(map(np.array_equal, results, (reference() for reference in references))):
                    raise ValueError("the result is not bit-identical to the plain form's")
                pipe.send(list(map(mismatch, results, expected)))
            else:
                pipe.send([_warm_seconds(program, trial.calls) for program in programs])
    except Exception as error:  # whatever it is, the parent records it and goes on
        pipe.send(f"{type(error).__name__}: {error}"[:500])


def _compiled(trial: Trial) -> tuple[list[Callable[[], Any]], list[Any], list[Callable[[], Any]]]:
    xs, w, expected = pickle.loads(trial.problem.read_bytes())
    w = jax.device_put(w)
    count = min(trial.calls, max(2, int(_ROTATED_BYTES / leaf_bytes(w)) + 1))
    copies = [w, *(jax.device_put(w, may_alias=False) for _ in range(count - 1))]
    # Each call has arguments of its own, or XLA would share work between them.
    ws = [copies[index % count] for index in range(trial.calls)]
    repeated = jax.jit(lambda xs, ws: list(map(trial.function, xs, ws)))
    arguments = [([x] * trial.calls, ws) for x in jax.device_put(xs)]
    references = (
        [_ready(jax.jit(trial.identical_to), x, w) for x in xs] if trial.identical_to else []
    )
    return [_ready(repeated, *each) for each in arguments], expected, references


def _ready(jitted: Any, *arguments: Any) -> Callable[[], Any]:
    return functools.partial(jitted.lower(*arguments).compile(), *arguments)


def _warm_seconds(program: Callable[[], Any], calls: int) -> float:
    once = seconds_per_call(program)
    return (once if once > 0.05 else seconds_per_call(program, int(0.01 / once) + 1)) / calls
