"""The way from a training product to the FP8 kernels, and the choice of whether to take it."""

from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats import Format
from numfmt.formats.registry import E4M3, E5M2, native_dtype
from numfmt.native.launch import per_device
from numfmt.ops import backends
from numfmt.ops.backends import pallas
from numfmt.ops.choice import Choice, Implementation
from numfmt.quant import QArray
from numfmt.quant.division import divide
from numfmt.quant.platforms import is_traced, likely_platform
from numfmt.quant.sharding import is_sharded
from numfmt.training import casting, counters
from numfmt.training.recipes import DotState
from pallas_kernels.fp8.config import TILE, Config


def choose(
    wanted: Implementation | None, x: jax.Array, w: jax.Array, dtype: Any, state: DotState
) -> tuple[Choice, Choice]:
    """For a product that is differentiated, and for one that is not.

    Only the second can fuse the cast: the first needs the FP8 copy for its backward pass.
    """
    block = state.recipe._scheme(state.lhs.element, "activation").block
    shape, obstacle = (*x.shape[-2:], w.shape[-1]), None
    if block not in ("tensor", TILE) or {state.lhs.element, state.grad.element} - {E4M3, E5M2}:
        obstacle = "the kernels take E4M3 and E5M2, scaled per tensor or per 128"
    elif {x.dtype, w.dtype, dtype} != {jnp.dtype(jnp.bfloat16)}:
        obstacle = "the kernels take and return bfloat16"
    elif x.ndim > 2 or any(size % TILE or not size for size in shape):
        obstacle = f"the kernels take unbatched matrices in multiples of {TILE}, not {shape}"
    names = ("fp8_block",) * 2 if block == TILE else ("fp8_two_step", "fp8_forward")
    if wanted is not None and backends.named(wanted).name not in ("xla", "pallas", "interpret"):
        obstacle = "it has no training kernels"
    if wanted is None and not is_traced((x, w)) and likely_platform((x, w)) != "cuda":
        obstacle = "the operands are not on a GPU"

    def resolved(kernel: str) -> Choice:
        if wanted == "xla":
            return Choice("xla", "asked for")
        problem = kernel, shape, is_sharded((x, w)), Config()
        answer = obstacle or pallas.consult(wanted or "pallas", wanted is not None, *problem)
        if isinstance(answer, str) and wanted:
            raise ValueError(f"implementation={wanted!r} cannot run: {answer}")
        return Choice("xla", answer) if isinstance(answer, str) else answer

    return resolved(names[0]), resolved(names[1])


def cast(
    x: jax.Array, amax: jax.Array, element: Format, choice: Choice
) -> tuple[QArray, QArray, jax.Array]:
    """`x` quantized, then the same stored transposed, then the counts."""
    from pallas_kernels.fp8 import cast

    *copies, seen = per_device(
        cast.cast_transpose,
        x,
        casting.multiplier(amax, element),
        dtype=native_dtype(element),
        interpret=choice.implementation == "interpret",
    )
    plain, transposed = (casting.with_one_scale(c.view(jnp.uint8), amax, element) for c in copies)
    return plain, transposed.T, counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)


def cast_product(
    x: jax.Array, amax: jax.Array, element: Format, w: QArray, choice: Choice
) -> tuple[jax.Array, jax.Array]:
    """The product with no FP8 copy of `x` in memory, and the counts of `x`."""
    from pallas_kernels.fp8 import fused

    assert w.scale is not None
    y, seen = per_device(
        fused.cast_matmul,
        x,
        w.T.codes.view(native_dtype(w.scheme.element)),
        casting.multiplier(amax, element),
        divide(amax, element.max) * w.scale.reshape(()),
        config=choice._config,
        interpret=choice.implementation == "interpret",
    )
    return y, counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)
