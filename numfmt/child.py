"""A command in a child process, so that its crash or its hang costs nothing else."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self


class Child:
    """A running command. Leaving its `with` block kills it and removes its temporary files.

    It imports from where this process does. Unlike a child of `multiprocessing`, it inherits none
    of JAX's threads, and it does not import the user's script again.

    Args:
      command: the program and its arguments.
      environment: variables to add to this process's.
      pass_fds: the file descriptors that it inherits.
      own_group: whether it leads a process group, so that its own children are killed with it.
        Those must not lead groups in turn.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        own_group: bool = False,
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        self._kills_group = own_group
        self._start = time.monotonic()
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(self._folder)}
        with (self._folder / "out").open("wb") as out, (self._folder / "err").open("wb") as err:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **inherited, **(environment or {})},
                pass_fds=pass_fds,
                process_group=0 if own_group else None,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._temporary.cleanup()

    @property
    def seconds(self) -> float:
        """The time since it started."""
        return time.monotonic() - self._start

    @property
    def stdout(self) -> str:
        return (self._folder / "out").read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return (self._folder / "err").read_text(errors="replace")

    def wait(self, seconds: float) -> int | None:
        """Gives its exit status, or None if it is still running after this long."""
        try:
            return self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None

    def kill(self) -> None:
        if self._kills_group:
            self._kills_group = False  # the group's number may be another's later
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
