"""The choice between the kernels and XLA for a training product."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.formats import Format
from numfmt.formats.registry import E2M1, E4M3, E5M2
from numfmt.ops import backends
from numfmt.ops.backends import pallas
from numfmt.ops.choice import Choice, Implementation
from numfmt.quant.platforms import is_traced, likely_platform
from numfmt.quant.sharding import is_sharded
from numfmt.training.recipes import DotState
from pallas_kernels.fp8.config import Config


class _Kernels(NamedTuple):
    """The names of one recipe's kernels, and the elements that they take."""

    differentiated: str
    forward_only: str
    elements: set[Format]


_NO_KERNELS = _Kernels("", "", set())
_BY_ACTIVATION_BLOCK: dict[object, _Kernels] = {
    "tensor": _Kernels("fp8_training", "fp8_forward", {E4M3, E5M2}),
    128: _Kernels("fp8_block", "fp8_block", {E4M3, E5M2}),
    32: _Kernels("mxfp8_training", "mxfp8_training", {E4M3, E5M2}),
    16: _Kernels("nvfp4_training", "nvfp4_training", {E2M1}),
}


def choose(
    wanted: Implementation | None, x: jax.Array, w: jax.Array, dtype: jnp.dtype, state: DotState
) -> tuple[Choice, Choice]:
    """Choose how `x @ w` runs when it is differentiated, and how it runs when it is not."""
    block = state.recipe._scheme(state.lhs.element, "activation").block
    kernels = _BY_ACTIVATION_BLOCK.get(block, _NO_KERNELS)
    shape = (*x.shape[-2:], w.shape[-1])

    obstacle = None
    if wanted is not None and backends.named(wanted).name not in ("xla", "pallas", "interpret"):
        obstacle = "it has no training kernels"
    elif wanted is None and not is_traced((x, w)) and likely_platform((x, w)) != "cuda":
        obstacle = "the operands are not on a GPU"
    elif {state.lhs.element, state.grad.element} - kernels.elements:
        obstacle = "the kernels take FP8 scaled per tensor or per 128, MXFP8 and NVFP4"
    elif {x.dtype, w.dtype, dtype} != {jnp.dtype(jnp.bfloat16)}:
        obstacle = "the kernels take and return bfloat16"
    elif x.ndim > 2 or not all(shape) or max(x.size, w.size, shape[0] * shape[2]) > 2**31:
        obstacle = f"the kernels take unbatched matrices of 1 to 2^31 values, not {shape}"

    def choice_for(kernel: str) -> Choice:
        if wanted == "xla":
            return Choice("xla", "asked for")
        problem = kernel, shape, is_sharded((x, w)), Config()
        answer = obstacle or pallas.consult(wanted or "pallas", wanted is not None, *problem)
        if not isinstance(answer, str):
            return answer
        if wanted:
            raise ValueError(f"implementation={wanted!r} cannot run: {answer}")
        return Choice("xla", answer)

    return choice_for(kernels.differentiated), choice_for(kernels.forward_only)
