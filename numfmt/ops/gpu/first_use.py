"""With no tuning record, a kernel's default setting is checked once before it is used."""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import warnings
from typing import Any

import jax

from numfmt.child import Child
from numfmt.ops.gpu import cards, checks, processes, tuning_record
from numfmt.ops.gpu.kernel import Kernel

_SECONDS = 120
_PATIENCE = 30  # further seconds, for a process that reaches the kernel later than this one
_CHECK = [sys.executable, "-P", "-c", f"import sys, {__name__} as m; m.serve(sys.argv[1])"]


@functools.cache
def why_not(kernel: Kernel, device: Any) -> str | None:
    """Check a kernel on a card, and return the reason if it fails there or in another process.

    Raises:
      RuntimeError: if it fails here, and other processes have already gone on with it.
    """
    topic = hashlib.sha256(kernel.name.encode()).hexdigest()[:12]
    own = _own_failure(kernel, device, topic)
    if own and jax.process_count() > 1:
        own = f"in process {jax.process_index()}, {own}"
    heard = processes.all_offered(f"checks/{topic}", own, _SECONDS + _PATIENCE)
    failure = processes.first_offered(f"verdicts/{topic}", next(filter(None, heard), None))
    if own and not failure:
        raise RuntimeError(
            f"other processes already use the {kernel.name} kernel, but its first check failed: "
            f'{own}. Pass implementation="xla" in all of them.'
        )
    if not failure:
        return None
    reason = f"the {kernel.name} kernel failed its first check: {failure}"
    warnings.warn(f"numfmt is using XLA, because {reason}", stacklevel=2)
    return reason


def _own_failure(kernel: Kernel, device: Any, topic: str) -> str | None:
    """Only a pass is stored, as a failure may have come from a busy GPU."""
    passed = tuning_record.cache_path().with_suffix(f".{topic}.passed")
    if os.path.exists(passed):
        return None
    failure = _in_a_child(kernel, device)
    if failure and not cards.can_be_shared(device):
        failure = _in_this_process(kernel, device)
    if not failure:
        with contextlib.suppress(OSError):  # then the next process checks again
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return failure


def _in_a_child(kernel: Kernel, device: Any) -> str | None:
    """A crash or a hang there costs nothing else."""
    command = [*_CHECK, pickle.dumps(kernel).hex()]
    with Child(command, environment=cards.environment(device)) as child:
        status = child.wait(_SECONDS)
        if status == 0:
            return None
        if status is None:
            cause = f"it took more than {_SECONDS} s"
        else:
            cause = child.stdout.strip()[-500:] or f"it crashed with status {status}"
        # ptxas and the driver say what is wrong only there.
        log = child.stderr.strip()[-1000:]
    return f"{cause}\nIts error output ends:\n{log}" if log else cause


def _in_this_process(kernel: Kernel, device: Any) -> str | None:
    checking = cards.in_a_thread(device, functools.partial(checks.check, kernel))
    try:
        error = checking.exception(_SECONDS)
    except TimeoutError:
        return f"it took more than {_SECONDS} s"
    return None if error is None else _described(error)


def serve(pickled: str) -> None:
    """Run in the child: check the kernel, and print one line if it fails."""
    try:
        checks.check(pickle.loads(bytes.fromhex(pickled)))
    except Exception as error:
        print(_described(error))
        sys.exit(1)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500]
