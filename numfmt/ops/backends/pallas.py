"""The weight-only kernels of `pallas_kernels`, on a GPU or on the interpreter."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed
from numfmt.ops.backends.weight_kernels import Experts, Lossless, Quantized
from numfmt.ops.choice import Backend, Choice, Problem, Shape
from numfmt.ops.gpu import admission, tuning_record
from numfmt.ops.layouts import lossless_tiles, tiles
from numfmt.ops.layouts.lossless_tiles import LosslessTiles
from numfmt.ops.layouts.tiles import Routed, Tiles
from numfmt.ops.layouts.unpacked import LOSSLESS, Unpacked
from numfmt.quant.platforms import PLATFORMS, likely_device
from pallas_kernels import architectures
from pallas_kernels.weight_only.config import Config

_LAYOUTS = Tiles, LosslessTiles


def _kernel_for(w: Any) -> Quantized | None:
    if kind := lossless_tiles.kind_of(w):
        return Lossless(kind)
    kind = tiles.kind_of(getattr(w, "scheme", LOSSLESS))
    return None if kind is None else (Experts if isinstance(w, Routed) else Quantized)(kind)


def _for_shard(config: Config, w: Any, whole: Shape, own: Shape) -> Config:
    """Choose settings for a shard's shape in the way that those of the whole were chosen."""
    kernel = _kernel_for(w)
    assert kernel is not None
    default = functools.partial(
        dataclasses.replace(kernel, portable=config.mma).default, architecture=architectures.HOPPER
    )
    return default(own) if config == default(whole) else admission.tuned(kernel, own) or config


def _choose(name: str, problem: Problem, asked: bool) -> Choice | str:
    w = problem.w
    shape = problem.shape
    kernel = _kernel_for(w)
    if kernel is None:
        lossless = "a lossless matrix that was compressed as [out, in], and not as tiered"
        return f"the kernels take {tiles.SUPPORTED}; or {lossless}"
    if jnp.dtype(problem.dtype) != jnp.bfloat16:
        return f"the kernels take bfloat16 activations, not {jnp.dtype(problem.dtype)}"
    if not all(shape):
        return "an operand is empty"
    if not (asked or problem.preparing or isinstance(w, (*_LAYOUTS, Routed))):
        unprepared = "the weight was not prepared for the kernel; pass prepare(w)"
        return tuning_record.why_no_kernels() or unprepared

    def at(rows: int) -> Choice | str:
        return admission.consult(kernel, (rows, *shape[1:]), name, asked, likely_device(w))

    answer = at(shape[0])
    if asked or problem.preparing:
        return answer
    # XLA was timed on its own layout, and is far slower on this one, so any proven setting wins.
    is_laid_out = isinstance(answer, str) and isinstance(at(1), Choice)
    if is_laid_out and (config := admission.tuned(kernel, shape)):
        return Choice(name, "the weight is laid out for the kernel", config)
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
