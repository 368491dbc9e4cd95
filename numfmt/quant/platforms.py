"""Where a computation runs. Its operands decide; under `jit`, only lowering can tell."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

# As `lax.platform_dependent` names them. The last stands for TPUs and all else.
PLATFORMS = "cpu", "cuda", "default"


def on_platforms(*operands: Any, **branches: Callable[..., Any]) -> Any:
    """Run `lax.platform_dependent`, with no branching where there is only a default."""
    if [*branches] == ["default"]:
        return branches["default"](*operands)
    return lax.platform_dependent(*operands, **branches)


def likely_device(operands: object) -> Any:
    """Guess the operands' device, for a decision that cannot wait until lowering.

    Traced operands count as being on the default device.
    """
    arrays = [leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array)]
    placed = [array for array in arrays if not is_traced(array) and array.committed]
    device = next(iter(placed[0].devices())) if placed else jax.default_device.value
    is_named = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if is_named else device


def likely_platform(operands: object) -> str:
    """Return the entry of `PLATFORMS` for `likely_device`."""
    device = likely_device(operands)
    if device.platform == "cpu":
        return "cpu"
    return "cuda" if "cuda" in device.client.platform_version.lower() else "default"


def possible_platforms(operands: object) -> tuple[str, ...]:
    """Return one platform if the work runs at once, and all of them if it is being traced."""
    staged = is_traced(operands) or is_traced(_nothing())
    return PLATFORMS if staged else (likely_platform(operands),)


def is_traced(operands: object) -> bool:
    """Say whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(operands))


@jax.jit
def _nothing() -> int:
    """Return a tracer if the caller is being traced, even where its operands are concrete."""
    return 0
