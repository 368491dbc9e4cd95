"""With no tuning record, a kernel's default setting is checked once before it is used."""

import contextlib
import functools
import os
import sys
import warnings

from numfmt.child import SHARED_GPU, Child
from numfmt.ops import tuning_record

_SECONDS = 120
_CHECK = [sys.executable, "-P", "-m", "numfmt.autotune.checks"]


@functools.cache
def why_not(kernel: str) -> str | None:
    """Check a kernel on this GPU, and return the reason if it fails.

    A child process runs the check, so a crash or a hang costs nothing else. Only a pass is stored,
    as a failure may have come from a busy GPU.
    """
    passed = tuning_record.cache_path().with_suffix(f".{kernel}.passed")
    if os.path.exists(passed):
        return None
    failure = _failure(kernel)
    if failure:
        reason = f"the {kernel} kernel failed its first check: {failure}"
        warnings.warn(f"numfmt is using XLA, because {reason}", stacklevel=2)
        return reason
    with contextlib.suppress(OSError):  # then the next process checks again
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return None


def _failure(kernel: str) -> str | None:
    with Child([*_CHECK, kernel], environment=SHARED_GPU) as child:
        status = child.wait(_SECONDS)
        if status is None:
            return f"it took more than {_SECONDS} s"
        if status != 0:
            return child.stdout.strip()[-500:] or f"it crashed with status {status}"
    return None
