"""Check and time GPU code in child processes, so that a crash or a hang costs one trial only."""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numfmt.autotune.timing import Timing, seconds_per_call
from numfmt.child import Child
from numfmt.ops.gpu import cards
from numfmt.ops.gpu.kernel import mismatch
from numfmt.quant.qarray import leaf_bytes

COMPILE_SECONDS = 150
RUN_SECONDS = 20
_ROTATED_BYTES = 250e6  # five times an H100's L2 cache
_MOST_CHILDREN = 16  # each holds a CUDA context
_OUT_OF_MEMORY = re.compile(
    "RESOURCE_EXHAUSTED|MemoryError|out.of.memory|ALLOC_FAILED", re.IGNORECASE
)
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

    @property
    def lacked_memory(self) -> bool:
        """Whether the failure is the machine's, and so no verdict on what was tried."""
        return bool(_OUT_OF_MEMORY.search(self.failure or ""))


def save_problem(path: Path, xs: Sequence[Any], w: Any, expected: Sequence[Any]) -> Path:
    """`path` must be in a private temporary folder, since the children unpickle it."""
    with path.open("wb") as file:
        pickle.dump(jax.device_get((xs, w, expected)), file, pickle.HIGHEST_PROTOCOL)
    return path


def children_at_once() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)


def run_trials(
    trials: Sequence[Trial], rounds: int, on_trial: Callable[[], None] = lambda: None
) -> list[Outcome]:
    """Compile as many trials at once as there are cores; then they take turns on the device."""
    outcomes = []
    in_children = cards.can_be_shared(cards.in_use())
    at_once = children_at_once() if in_children else 1
    for first in range(0, len(trials), at_once):
        group = trials[first : first + at_once]
        for trial, outcome in zip(group, _in_turns(group, rounds, in_children), strict=True):
            if outcome.lacked_memory and len(group) > 1:  # The others may have taken it.
                (outcome,) = _in_turns([trial], rounds, in_children)
            outcomes.append(outcome)
            on_trial()
    return outcomes


def _in_turns(trials: Sequence[Trial], rounds: int, in_children: bool) -> list[Outcome]:
    with contextlib.ExitStack() as stack:
        workers = [_Worker(trial, stack, in_children) for trial in trials]
        deadline = time.monotonic() + COMPILE_SECONDS
        for worker in workers:
            worker.receive("compiling", deadline - time.monotonic())
        errors = [worker.ask("check") for worker in workers]
        samples = [[worker.ask("time") for worker in workers] for _ in range(rounds)]
    each = zip(workers, errors, *samples, strict=True)
    return [worker.outcome(error, times) for worker, error, *times in each]


class _Worker:
    """A child that has compiled one trial, and checks or times it on request.

    A card in exclusive mode admits no child, so there a thread takes its place.
    """

    def __init__(self, trial: Trial, stack: contextlib.ExitStack, is_child: bool) -> None:
        self.trial = trial
        self.failure = ""
        self.process: Child | None = None
        self.pipe, far_end = multiprocessing.Pipe()
        stack.enter_context(self.pipe)
        device = cards.in_use()
        with far_end:
            if is_child:
                command = [*_SERVE, str(far_end.fileno())]
                child = Child(
                    command, environment=cards.environment(device), pass_fds=[far_end.fileno()]
                )
                self.process = stack.enter_context(child)
            else:
                cards.in_a_thread(device, functools.partial(serve, os.dup(far_end.fileno())))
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
            answer = self._last_words()
        if isinstance(answer, str):
            self.failure = f"while {activity}: {answer}"
            if self.process:
                self.process.kill()
        return answer

    def _last_words(self) -> str:
        if self.process is None:
            return "crashed"
        if self.process.wait(RUN_SECONDS) == -signal.SIGKILL:
            return "killed, as by a system that is out of memory"
        return " ".join(["crashed", *self.process.stderr.strip()[-500:].splitlines()[-3:]])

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
        with contextlib.suppress(OSError):  # unless it has finished, and closed the pipe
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
