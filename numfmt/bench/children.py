"""Commands in child processes under time limits, so that a crash or a hang costs one of them."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Result = dict[str, Any]


class Limits(NamedTuple):
    """Seconds for each command and for all, and how many run at once."""

    each: float
    total: float
    at_once: int


def results(commands: Mapping[str, Sequence[str]], limits: Limits) -> Iterator[tuple[str, Result]]:
    """Each result as it comes. Those that the total limit cuts off give none.

    A command gets one more argument: the file for its result, in JSON.
    """
    waiting, running = list(commands), dict[str, _Child]()
    deadline = time.monotonic() + limits.total
    with contextlib.ExitStack() as stack:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < limits.at_once:
                name = waiting.pop(0)
                running[name] = _Child(commands[name], stack)
            time.sleep(0.05)
            for name, child in list(running.items()):
                if child.process.poll() is not None or child.seconds > limits.each:
                    yield name, running.pop(name).result()


class _Child:
    def __init__(self, command: Sequence[str], stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.answer, self.log, self.start = folder / "result.json", folder / "log", time.monotonic()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, str(self.answer)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(folder)},  # so a killed one leaves no operands
                process_group=0,
            )
        self.stopped = False
        stack.callback(self.stop)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def stop(self) -> None:
        """With any children of its own."""
        if not self.stopped:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.stopped = True

    def result(self) -> Result:
        status, seconds = self.process.poll(), round(self.seconds, 1)
        self.stop()
        result = json.loads(self.answer.read_bytes()) if status == 0 else {}
        if status != 0:
            result["failures"] = ["timed out" if status is None else f"ended with status {status}"]
        if result["failures"]:
            result["output"] = self.log.read_text(errors="replace")[-3000:]
        return result | {"seconds": seconds}
