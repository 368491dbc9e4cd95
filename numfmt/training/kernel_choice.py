"""Whether a training product takes the kernels, and with what settings."""

from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats.registry import E2M1, E4M3, E5M2
from numfmt.ops import backends
from numfmt.ops.backends import pallas
from numfmt.ops.choice import Choice, Implementation
from numfmt.quant.platforms import is_traced, likely_platform
from numfmt.quant.sharding import is_sharded
from numfmt.training.recipes import DotState
from pallas_kernels.fp8.config import Config

# By the activations' block: the kernels with a gradient and without, and the elements they take.
_KERNELS = {
    "tensor": ("fp8_training", "fp8_forward", {E4M3, E5M2}),
    128: ("fp8_block", "fp8_block", {E4M3, E5M2}),
    32: ("mxfp8_training", "mxfp8_training", {E4M3, E5M2}),
    16: ("nvfp4_training", "nvfp4_training", {E2M1}),
}


def choose(
    wanted: Implementation | None, x: jax.Array, w: jax.Array, dtype: Any, state: DotState
) -> tuple[Choice, Choice]:
    """For a product that is differentiated, and for one that is not."""
    block: Any = state.recipe._scheme(state.lhs.element, "activation").block
    *names, elements = _KERNELS.get(block, ("", "", set()))
    shape, obstacle = (*x.shape[-2:], w.shape[-1]), None
    if {state.lhs.element, state.grad.element} - elements:
        obstacle = "the kernels take FP8 scaled per tensor or per 128, MXFP8 and NVFP4"
    elif {x.dtype, w.dtype, dtype} != {jnp.dtype(jnp.bfloat16)}:
        obstacle = "the kernels take and return bfloat16"
    elif x.ndim > 2 or not all(shape) or max(x.size, w.size, shape[0] * shape[2]) > 2**31:
        obstacle = f"the kernels take unbatched matrices of 1 to 2^31 values, not {shape}"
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
