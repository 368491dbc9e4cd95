"""How much memory this process may use."""

import contextlib
import os
from pathlib import Path

import jax

_GROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def host_memory() -> int:
    """The least of the machine's, the container's and `ulimit`'s."""
    if os.name != "posix":
        return 2**33
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _GROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limit for limit in limits if limit > 0)


def device_memory() -> int:
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit") or host_memory()
