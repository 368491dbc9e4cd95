"""The choice between a CPU kernel and its reference."""

from collections.abc import Callable
from typing import Any

import jax

from numfmt.native import library
from numfmt.native.meshes import may_be_sharded
from numfmt.quant import platforms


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
