"""The weight-only kernels of `pallas_kernels`, on a GPU or on the interpreter."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed
from numfmt.ops import first_use, tuning_record
from numfmt.ops.choice import Backend, Choice, Problem, Shape
from numfmt.ops.layouts import lossless_tiles, tiles
from numfmt.ops.layouts.lossless_tiles import LosslessTiles
from numfmt.ops.layouts.tiles import Routed, Tiles
from numfmt.ops.layouts.unpacked import LOSSLESS, Unpacked
from numfmt.quant.platforms import PLATFORMS
from pallas_kernels import architectures
from pallas_kernels.weight_only.config import BLOCK_ROWS, TILE_INPUTS, TILE_OUTPUTS, Config

_LAYOUTS = Tiles, LosslessTiles
_FP8_TRAINING = "fp8_forward", "fp8_training", "fp8_block"


def consult(
    name: str, asked: bool, kernel: str, shape: tuple[int, ...], untuned: Any
) -> Choice | str:
    """Return the tuning record's settings for a kernel, or why XLA should run instead."""
    interpreted = name == "interpret"
    obstacle = tuning_record.why_no_interpreter() if interpreted else tuning_record.why_no_kernels()
    obstacle = obstacle or why_not_on(architectures.target(interpreted), kernel)
    if obstacle:
        return obstacle
    record = None if interpreted else tuning_record.load()
    case = record and tuning_record.nearest_case(record, kernel, *shape)
    config = type(untuned)(**case["config"]) if case and case["config"] else None
    if asked:
        return Choice(name, "asked for", config or untuned)
    if not case:
        checked = "the default setting passed its check on this GPU; `nfmt tune` tries others"
        return first_use.why_not(kernel) or Choice(name, checked, untuned)
    where = f"at {case['rows']} rows of {case['inputs']}x{case['outputs']}, the nearest case tuned"
    if config is None or not case["xla_us"]:
        return f"no kernel setting proved right and faster {where}"
    speed = f"the kernel ran at {case['xla_us'] / case['kernel_us']:.2f}x XLA's speed {where}"
    return Choice(name, speed, config) if case["enabled"] else speed


def why_not_on(architecture: int, kernel: str) -> str | None:
    """Say why a kernel cannot run on this GPU architecture, or return None if it can."""
    if (kernel == "tiered" or kernel in _FP8_TRAINING) and architecture != architectures.HOPPER:
        return f"the {kernel} kernel needs a Hopper GPU"
    if kernel.endswith("_training") and not architectures.has_tma(architecture):
        return f"the {kernel} kernel needs a Hopper or Blackwell GPU"
    return None


def untuned_config(rows: int, inputs: int, outputs: int, mma: bool) -> Config:
    """Choose default settings.

    For few rows, they split the inputs until every SM has a block or two.
    """
    if rows >= (BLOCK_ROWS // 2 if mma else BLOCK_ROWS):
        return Config(tiles=2, mma=True) if mma else Config(warpgroups=2, tiles=2)
    blocks = -(-outputs // TILE_OUTPUTS)
    steps = -(-inputs // TILE_INPUTS)
    # An mma is synchronous, so only another block can hide it; fewer stages leave that one room.
    wanted = architectures.multiprocessors() * (2 if mma else 1)
    split = max(1, min(-(-wanted // blocks), steps // 2))
    return Config(stages=3 if mma else 4, split=split, mma=mma)


def _kind_of(w: Any) -> str | None:
    return lossless_tiles.kind_of(w) or tiles.kind_of(getattr(w, "scheme", LOSSLESS))


def _for_shard(config: Config, w: Any, whole: Shape, own: Shape) -> Config:
    """Choose settings for a shard's shape in the way that those of the whole were chosen."""
    if config == untuned_config(*whole, config.mma):
        return untuned_config(*own, config.mma)
    case = tuning_record.nearest_case(tuning_record.load() or {}, str(_kind_of(w)), *own)
    return Config(**case["config"]) if case and case["config"] else config


def _choose(name: str, problem: Problem, asked: bool) -> Choice | str:
    w = problem.w
    shape = problem.shape
    mma = architectures.needs_mma(name == "interpret")
    kernel = _kind_of(w)
    if kernel is None:
        return f"the kernels take {tiles.SUPPORTED}; or a lossless matrix compressed as [out, in]"
    if jnp.dtype(problem.dtype) != jnp.bfloat16:
        return f"the kernels take bfloat16 activations, not {jnp.dtype(problem.dtype)}"
    if not all(shape):
        return "an operand is empty"
    if isinstance(w, Routed):
        kernel += "_experts"
    if not (asked or problem.preparing or isinstance(w, (*_LAYOUTS, Routed))):
        unprepared = "the weight was not prepared for the kernel; pass prepare(w)"
        return tuning_record.why_no_kernels() or unprepared

    def at(rows: int) -> Choice | str:
        sizes = rows, *shape[1:]
        return consult(name, asked, kernel, sizes, untuned_config(*sizes, mma))

    answer = at(shape[0])
    if asked or problem.preparing:
        return answer
    # XLA was timed on its own layout, and is far slower on this one, so any proven setting wins.
    if isinstance(answer, str) and isinstance(at(1), Choice):
        case = tuning_record.nearest_case(tuning_record.load() or {}, kernel, *shape)
        if case and case["config"]:
            return Choice(name, "the weight is laid out for the kernel", Config(**case["config"]))
    return answer


def _lay_out(w: Unpacked | Compressed, config: Config) -> Tiles | LosslessTiles:
    coded = isinstance(w, Compressed) or w.scheme.scale_format is None
    return lossless_tiles.of(w) if coded else tiles.of(w, config.lookup)  # type: ignore[arg-type]


def _multiply(interpret: bool, x: jax.Array, w: Any, config: Config) -> jax.Array:
    family = tiles if isinstance(w, Tiles) else lossless_tiles
    return family.kernel_product(x, w, config, interpret)


def _multiply_grouped(
    interpret: bool, x: jax.Array, owners: jax.Array, stack: Tiles, config: Config
) -> jax.Array:
    config = dataclasses.replace(config, split=-(-config.split // len(x)))  # each tile adds blocks
    return tiles.grouped_product(x, owners, stack, config, interpret)


def _backend(name: str, platforms: tuple[str, ...]) -> Backend:
    return Backend(
        name,
        platforms,
        choose=functools.partial(_choose, name),
        lay_out=_lay_out,
        multiply=functools.partial(_multiply, name == "interpret"),
        layouts=_LAYOUTS,
        partial_sums=jnp.bfloat16,
        for_shard=_for_shard,
        multiply_grouped=functools.partial(_multiply_grouped, name == "interpret"),
    )


PALLAS = _backend("pallas", ("cuda",))
INTERPRET = _backend("interpret", PLATFORMS)
