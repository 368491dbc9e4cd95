"""Small pieces that every kernel needs."""

import os
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu


def swizzled(dtype: Any) -> tuple[Any, Any]:
    """The shared-memory layout of a wgmma operand."""
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)


def padded(x: jax.Array, *multiples: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % each) for size, each in zip(x.shape, multiples, strict=True)])


def in_whole_swizzles(x: jax.Array) -> jax.Array:
    """A bf16 matrix that TMA can read. Past its end, TMA supplies zeros by itself."""
    return padded(x, 8, 64)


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


def copy_through_registers(source: Any, destination: Any) -> None:
    """Mosaic would search long for a layout, if none were named."""
    layout = plgpu.Layout.WG_STRIDED(source.shape, vec_size=1)
    destination[...] = plgpu.load(source, layout=layout, optimized=False)


def wgmma_from_registers(accumulator: Any, a: jax.Array, b_smem: Any, stand_in: Any) -> Any:
    """Add `a @ b.T` to the accumulator; or, for the interpreter, to `stand_in`, which is returned.

    jax 0.11.2 interprets a wgmma only on references, and staging `a` would add a fence.
    """
    if stand_in is not None:
        return plain_product(stand_in, a, b_smem)
    plgpu.wgmma(accumulator, a, b_smem.T)
    return None


def new_stand_in(accumulator: Any, interpret: bool) -> Any:
    return jnp.zeros(accumulator.shape, accumulator.dtype) if interpret else None


def total(accumulator: Any, stand_in: Any) -> jax.Array:
    return accumulator[...] if stand_in is None else accumulator[...] + stand_in


def plain_product(sums: jax.Array, a: jax.Array, b_smem: Any) -> jax.Array:
    """`sums + a @ b.T` in float32, for the interpreter."""
    a, b = a.astype(jnp.float32), b_smem[...].astype(jnp.float32)
    return sums + jnp.dot(a, b.T, precision="highest")
