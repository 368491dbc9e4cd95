"""Progress on stderr: bars on a terminal, and a few plain lines in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, TaskID

from numfmt.cli.output import say


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Gives the callback that a job takes."""
    console = Console(stderr=True)
    tasks: dict[str, tuple[TaskID, int]] = {}
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:

        def report(name: str, done: int, total: int) -> None:
            task, before = tasks[name] if done else (bars.add_task(name, total=total), 0)
            tasks[name] = task, done
            bars.update(task, completed=done)
            if done and not console.is_terminal and 4 * done // total > 4 * before // total:
                say(f"{name}: {100 * done // total}%", file=sys.stderr)

        yield report
