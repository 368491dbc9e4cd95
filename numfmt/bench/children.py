"""The cases of a stage, each in a child process, under time limits."""

import contextlib
import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numfmt.child import Child

Result = dict[str, Any]


class Limits(NamedTuple):
    """Seconds for each command and for all, and how many run at once."""

    each: float
    total: float
    at_once: int


def results(commands: Mapping[str, Sequence[str]], limits: Limits) -> Iterator[tuple[str, Result]]:
    """Give each command's result as it comes. Those that the total limit cuts off give none.

    A command gets one more argument: the file for its result, in JSON.
    """
    waiting = list(commands)
    running: dict[str, Child] = {}
    deadline = time.monotonic() + limits.total
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        answers = {name: Path(folder, f"{index}.json") for index, name in enumerate(commands)}
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < limits.at_once:
                name = waiting.pop(0)
                child = Child([*commands[name], str(answers[name])], own_group=True)
                running[name] = stack.enter_context(child)
            time.sleep(0.05)
            for name, child in list(running.items()):
                if child.wait(0) is not None or child.seconds > limits.each:
                    yield name, _result(running.pop(name), answers[name])


def _result(child: Child, answer: Path) -> Result:
    """Stop a child, and give what it answered or how it failed."""
    status = child.wait(0)
    seconds = round(child.seconds, 1)
    child.kill()
    if status == 0:
        result = json.loads(answer.read_bytes())
    else:
        result = {"failures": ["timed out" if status is None else f"ended with status {status}"]}
    if result["failures"]:
        result["output"] = child.stdout[-3000:] + child.stderr[-3000:]
    return result | {"seconds": seconds}
