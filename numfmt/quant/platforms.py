"""Where a computation runs. Its operands decide; under `jit`, only lowering can tell."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

# As `lax.platform_dependent` names them. The last stands for TPUs and all else.
PLATFORMS = "cpu", "cuda", "default"


def on_platforms(*operands: Any, **branches: Callable[..., Any]) -> Any:
    """`lax.platform_dependent`, with no branching where there is only a default."""
    if [*branches] == ["default"]:
        return branches["default"](*operands)
    return lax.platform_dependent(*operands, **branches)


def likely_device(operands: Any) -> Any:
    """For what cannot wait until lowering. Traced operands count as on the default device."""
    arrays = [leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array)]
    placed = [array for array in arrays if not is_traced(array) and array.committed]
    device = next(iter(placed[0].devices())) if placed else jax.default_device.value
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def likely_platform(operands: Any) -> str:
    device = likely_device(operands)
    if device.platform == "cpu":
        return "cpu"
    return "cuda" if "cuda" in device.client.platform_version.lower() else "default"


def possible_platforms(operands: Any) -> tuple[str, ...]:
    """One if the work runs at once; all if it is traced, and so could be lowered for any."""
    staged = is_traced(operands) or is_traced(_nothing())
    return PLATFORMS if staged else (likely_platform(operands),)


def is_traced(operands: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands))


@jax.jit
def _nothing() -> int:
    return 0
