"""Progress on stderr: bars on a terminal, and a few plain lines in a log."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

from numfmt.cli.output import say

Advance = Callable[..., None]


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int], Advance]]:
    """Gives `stage(name, total)`, which returns the function that advances that stage."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:

        def stage(name: str, total: int) -> Advance:
            task, done = bars.add_task(name, total=total), 0

            def advance(amount: int = 1) -> None:
                nonlocal done
                done += amount
                bars.advance(task, amount)
                if not console.is_terminal and 4 * done // total > 4 * (done - amount) // total:
                    say(f"{name}: {100 * done // total}%", file=sys.stderr)

            return advance

        yield stage
