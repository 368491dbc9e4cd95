"""Which implementation runs a product, and why."""

import dataclasses
import functools
import warnings
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.lossless import Compressed
from numfmt.ops import admission, lossless_tiles, tiles
from numfmt.ops.launch import is_sharded
from numfmt.ops.lossless_tiles import LosslessTiles
from pallas_kernels.weight_only.config import BLOCK_ROWS, TILE_INPUTS, TILE_OUTPUTS, Config

Implementation = Literal["xla", "pallas", "interpret"]
HOPPER_SMS = 132


@dataclasses.dataclass(frozen=True)
class Choice:
    """An implementation, and the reason for it in words."""

    implementation: Implementation
    reason: str = dataclasses.field(compare=False)
    _config: Any = dataclasses.field(default=None, repr=False)


def choose(
    wanted: Implementation | None, w: Any, dtype: DTypeLike, shape: tuple[int, int, int]
) -> Choice:
    """Resolve `implementation=` for a weight-only product of `shape`: rows, inputs and outputs."""
    kernel = kernel_for(w)
    obstacle = _why_not_these_operands(kernel, dtype, shape)
    untuned = None if obstacle else untuned_config(*shape)
    return resolve(wanted, str(kernel), w, shape, obstacle, untuned)


def kernel_for(w: Any) -> str | None:
    """The name of the kernel that reads a weight, prepared or not."""
    stored = getattr(w, "_layout", w)
    if isinstance(stored, Compressed | LosslessTiles):
        return lossless_tiles.kind_of(stored)
    return tiles.kind_of(w.scheme)


def resolve(
    wanted: Implementation | None,
    kernel: str,
    operands: Any,
    shape: tuple[int, ...],
    obstacle: str | None,
    untuned: Any,
) -> Choice:
    """Consult the record's cases for `kernel`. `obstacle` says why the operands rule it out."""
    if wanted not in (None, *get_args(Implementation)):
        raise ValueError(f"unknown implementation {wanted!r}; use None, xla, pallas or interpret")
    if wanted == "xla":
        return Choice("xla", "asked for")
    machine = admission.why_no_interpreter if wanted == "interpret" else admission.why_no_kernels
    obstacle = obstacle or machine()
    if obstacle and wanted:
        raise ValueError(f"implementation={wanted!r} cannot run: {obstacle}")
    if obstacle:
        return Choice("xla", obstacle)
    if not wanted and is_sharded(operands):
        return Choice("xla", "a kernel would gather sharded operands; call it inside shard_map")

    record = None if wanted == "interpret" else admission.load()
    case = record and admission.nearest_case(record, kernel, *shape)
    config = type(untuned)(**case["config"]) if case and case["config"] else None
    if wanted:
        return Choice(wanted, "asked for", config or untuned)
    if not case:
        return Choice("xla", _say_once("no kernel is admitted on this GPU yet; run `nfmt tune`"))
    where = f"at {case['rows']} rows of {case['inputs']}x{case['outputs']}, the nearest case tuned"
    if config is None or not case["xla_us"]:
        return Choice("xla", f"no kernel setting proved right and faster {where}")
    speed = f"the kernel ran at {case['xla_us'] / case['kernel_us']:.2f}x XLA's speed {where}"
    return Choice("pallas", speed, config) if case["admitted"] else Choice("xla", speed)


def untuned_config(rows: int, inputs: int, outputs: int) -> Config:
    """For few rows, split the inputs until every SM has a block or two."""
    if rows >= BLOCK_ROWS:
        return Config(warpgroups=2, tiles=2)
    blocks, steps = -(-outputs // TILE_OUTPUTS), -(-inputs // TILE_INPUTS)
    return Config(split=max(1, min(-(-HOPPER_SMS // blocks), steps // 2)))


def _why_not_these_operands(
    kernel: str | None, dtype: DTypeLike, shape: tuple[int, int, int]
) -> str | None:
    if kernel is None:
        return f"the kernels take {tiles.SUPPORTED}; or a lossless matrix compressed as [out, in]"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"the kernels take bfloat16 activations, not {jnp.dtype(dtype)}"
    return None if all(shape) else "an operand is empty"


@functools.cache
def _say_once(message: str) -> str:
    warnings.warn(f"numfmt is using XLA: {message}", stacklevel=2)
    return message
