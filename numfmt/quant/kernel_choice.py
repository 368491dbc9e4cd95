"""The choice between a CPU kernel and its reference."""

from collections.abc import Callable
from typing import Any

import jax

from numfmt.native import library
from numfmt.native.meshes import may_be_sharded
from numfmt.quant import platforms


def platform_branches(
    implementation: str | None, operands: object, why_not: Callable[[], str | None]
) -> tuple[str, ...]:
    """Name the platforms that get a branch: a kernel for "cpu", and JAX for "default".

    `why_not` says why the kernel does not take this work, or returns None if it does.

    Raises:
      ValueError: if `implementation` is unknown, or is "native" and cannot run.
    """
    if implementation not in (None, "native", "xla"):
        raise ValueError(f"unknown implementation {implementation!r}; use None, native or xla")
    if implementation == "xla":
        return ("default",)
    possible = platforms.possible_platforms(operands)
    obstacle: str | None = "the operands are not on a cpu device"
    if "cpu" in possible:
        warn = implementation is None and platforms.likely_platform(operands) == "cpu"
        obstacle = why_not() or library.why_not(warn)
    if obstacle and implementation == "native":
        raise ValueError(f"implementation='native' cannot run: {obstacle}")
    if obstacle:
        return ("default",)
    return ("cpu",) if implementation == "native" or possible == ("cpu",) else ("cpu", "default")


def kernel_or(kernel: Callable[..., Any], reference: Callable[..., Any], *operands: Any) -> Any:
    """Runs `kernel` on a CPU. `reference` serves other platforms, sharding and derivatives."""
    if library.why_not() or may_be_sharded(operands):
        return reference(*operands)

    @jax.custom_jvp
    def by_platform(*operands: Any) -> Any:
        return platforms.on_platforms(*operands, cpu=kernel, default=reference)

    @by_platform.defjvp
    def _(primals: tuple, tangents: tuple) -> Any:
        return jax.jvp(reference, primals, tangents)

    return by_platform(*operands)
