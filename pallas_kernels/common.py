"""Small pieces that every kernel needs."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu


def swizzled(dtype: Any) -> tuple[Any, Any]:
    """The shared-memory layout of a wgmma operand."""
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def interpreter(interpret: bool) -> Any:
    """The CPU interpreter's settings. jax 0.11.2 only prints a race that it finds."""
    return plgpu.InterpretGPUParams(detect_races=True) if interpret else None


def left_operand(x: Any, staging: Any, warpgroup: Any) -> Any:
    """jax 0.11.2 interprets a wgmma only on references, so the interpreter passes `staging`."""
    if staging is None:
        return x
    staging[warpgroup] = x
    plgpu.commit_smem()
    return staging.at[warpgroup]
