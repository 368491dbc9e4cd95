"""What each GPU architecture offers a kernel. One is named by its number: 80 for sm_80."""

from jax.extend.backend import get_default_device

HOPPER = 90
# KiB of shared memory that one block may have, from the CUDA programming guide.
_SHARED = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
SUPPORTED = frozenset(_SHARED)


def of(device: object) -> int | None:
    """None for anything but an NVIDIA GPU."""
    number = str(getattr(device, "compute_capability", "")).replace(".", "")
    return int(number) if number.isdigit() else None


def target(interpret: bool = False) -> int:
    """What Mosaic will compile for, by its own rule. The interpreter has Hopper's instructions."""
    return HOPPER if interpret else of(get_default_device()) or HOPPER


def needs_mma(interpret: bool = False) -> bool:
    """Only Hopper has wgmma."""
    return target(interpret) != HOPPER


def multiprocessors() -> int:
    """Of the GPU at hand, or else of an H100."""
    return getattr(get_default_device(), "core_count", None) or 132


def shared_bytes(architecture: int) -> int:
    return 1024 * _SHARED[architecture]


def has_tma(architecture: int) -> bool:
    return architecture >= HOPPER


def converts_fp4(architecture: int) -> bool:
    """Blackwell rounds two floats to E2M1 in one instruction."""
    return architecture > HOPPER
