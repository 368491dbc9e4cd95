"""Which implementation runs a product, and why."""

import dataclasses
import functools
import warnings
from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.ops import admission, tiles
from numfmt.ops.launch import is_sharded
from numfmt.quant import Scheme
from pallas_kernels.weight_only.config import MAX_ROWS, TILE_INPUTS, TILE_OUTPUTS, Config

Implementation = Literal["xla", "pallas", "interpret"]
HOPPER_SMS = 132


@dataclasses.dataclass(frozen=True)
class Choice:
    """An implementation, and the reason for it in words."""

    implementation: Implementation
    reason: str = dataclasses.field(compare=False)
    _config: Any = dataclasses.field(default=None, repr=False)
    _named: bool = dataclasses.field(default=False, repr=False)


def choose(
    wanted: Implementation | None, w: Any, dtype: DTypeLike, shape: tuple[int, int, int]
) -> Choice:
    """Resolve `implementation=` for a weight-only product of `shape`: rows, inputs and outputs."""
    obstacle = _why_not_these_operands(w.scheme, dtype, shape)
    return resolve(wanted, "nvfp4", w, shape, obstacle, obstacle or untuned_config(*shape[1:]))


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
        return Choice(wanted, "asked for", config or untuned, _named=True)
    if not case:
        return Choice("xla", _say_once("no kernel is admitted on this GPU yet; run `nfmt tune`"))
    where = f"at {case['rows']} rows of {case['inputs']}x{case['outputs']}, the nearest case tuned"
    if config is None or not case["xla_us"]:
        return Choice("xla", f"no kernel setting proved right and faster {where}")
    speed = f"the kernel ran at {case['xla_us'] / case['kernel_us']:.2f}x XLA's speed {where}"
    return Choice("pallas", speed, config) if case["admitted"] else Choice("xla", speed)


def untuned_config(inputs: int, outputs: int) -> Config:
    """Split the inputs until every SM has a block or two."""
    blocks, steps = -(-outputs // TILE_OUTPUTS), -(-inputs // TILE_INPUTS)
    return Config(split=max(1, min(-(-HOPPER_SMS // blocks), steps // 2)))


def _why_not_these_operands(
    scheme: Scheme, dtype: DTypeLike, shape: tuple[int, int, int]
) -> str | None:
    if not tiles.supports(scheme):
        return f"the kernel takes nvfp4 weights in blocks of a multiple of 16, not {scheme.name}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"the kernel takes bfloat16 activations, not {jnp.dtype(dtype)}"
    if not 1 <= shape[0] <= MAX_ROWS:
        return f"the kernel takes 1 to {MAX_ROWS} rows, not {shape[0]}"
    return None if all(shape) else "the weight is empty"


@functools.cache
def _say_once(message: str) -> str:
    warnings.warn(f"numfmt is using XLA: {message}", stacklevel=2)
    return message
