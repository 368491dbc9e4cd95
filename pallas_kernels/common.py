"""Small pieces that every kernel needs."""

import os
import sys
import warnings
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu


def swizzled(dtype: Any) -> tuple[Any, Any]:
    """The shared-memory layout of a wgmma operand."""
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def interpreter(interpret: bool, warpgroups: int = 1) -> Any:
    """The CPU interpreter's settings. jax 0.11.2 only prints a race that it finds."""
    if not interpret:
        return None
    # A warpgroup at a barrier can hold one of XLA's threads, and so can the launch itself.
    if warpgroups > 1 and (threads := _xla_threads()) <= warpgroups:
        warnings.warn(
            f"the interpreter can hang: {warpgroups} warpgroups need {warpgroups + 1} CPU threads, "
            f"and XLA has {threads}. Set PJRT_NPROC=8 before JAX starts.",
            RuntimeWarning,
            stacklevel=2,
        )
    return plgpu.InterpretGPUParams(detect_races=True)


def _xla_threads() -> int:
    """The size of XLA's CPU pool, by XLA's rule; JAX does not report it."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores or 1)


def left_operand(x: Any, staging: Any, warpgroup: Any) -> Any:
    """jax 0.11.2 interprets a wgmma only on references, so the interpreter passes `staging`."""
    if staging is None:
        return x
    staging[warpgroup] = x
    plgpu.commit_smem()
    return staging.at[warpgroup]
