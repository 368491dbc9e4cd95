"""How much memory this process may use."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

import jax

_M_MMAP_THRESHOLD = -3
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


def return_freed_memory() -> None:
    """glibc keeps freed arrays of up to 32 MB for each thread, which adds up to a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
