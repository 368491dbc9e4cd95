"""Which format to serve a model in: memory, GPUs and roofline bounds, from shapes alone."""

import dataclasses
import functools
import math
import os
import re

import jax
import jax.numpy as jnp

from numfmt.defaults import PLAN_RANGES, check_ranges
from numfmt.llm import Config, sizes
from numfmt.llm.stored import StoredModel
from numfmt.planner.gpus import GPUS, Gpu
from numfmt.quant import get_scheme, quantize
from numfmt.reporting import Parts, Printable, Table

USABLE_MEMORY = 0.9  # the rest is left for activations and the runtime
_COUNT = re.compile(r"(\d+\.?\d*(?:e\d+)?)([mbt]?)")
# Each format, and the `Gpu` field that holds its native rate.
_RATES = {"bf16": "half", "fp8": "fp8", "int8": "int8", "int4": "", "nvfp4": "fp4", "mxfp4": "fp4"}
_LOSSLESS_BITS = 12.03  # the fixed layout, on trained weights


@dataclasses.dataclass(frozen=True)
class Option:
    """One format. The two rates are upper bounds, in tokens a second for the whole batch.

    Attributes:
      element_bytes: the weights before scales.
      weight_bytes: with scales.
      kv_bytes: for the batch at full context.
      native: whether the tensor cores multiply it directly, activations included. If not, weights
        are widened and the 16-bit rate applies.
    """

    format: str
    element_bytes: float
    weight_bytes: float
    kv_bytes: float
    gpus_needed: int
    native: bool
    prefill_bound: float
    decode_bound: float


@dataclasses.dataclass(frozen=True)
class Plan(Printable):
    """`options` by format name, the one recommended, why, and what was assumed."""

    gpu: Gpu
    parameters: float
    options: dict[str, Option]
    recommendation: str
    reason: str
    assumptions: tuple[str, ...]

    def _parts(self) -> Parts:
        card = self.gpu
        yield f"{card.name} ({card.architecture}): {card.memory_gb} GB, {card.bandwidth_gb_s} GB/s"
        headers = ["Format", "Weights GB", "Before scales", "KV GB", "GPUs", "Native"]
        yield Table([*headers, "Prefill bound", "Decode bound"], map(_cells, self.options.values()))
        yield "Bounds are roofline limits in tokens a second on that many GPUs, not measurements."
        yield from (*self.assumptions, f"GPU figures: {card.source}", "")
        yield f"Recommended: {self.recommendation}. {self.reason}"

    def __repr__(self) -> str:
        rows = "".join(
            f"  {name:<9}{each.weight_bytes / 1e9:8.2f} GB, {each.gpus_needed} x {self.gpu.name}, "
            f"decoding at most {each.decode_bound:,.0f} tokens a second\n"
            for name, each in self.options.items()
        )
        return (
            f"Plan({self.parameters / 1e9:.3g}B parameters:\n{rows}"
            f"  Recommended: {self.recommendation}. {self.reason}\n)"
        )


def _cells(each: Option) -> list[str]:
    return [
        each.format,
        *(f"{n / 1e9:.2f}" for n in (each.weight_bytes, each.element_bytes, each.kv_bytes)),
        str(each.gpus_needed),
        "yes" if each.native else "no",
        *(f"{bound:,.0f}" for bound in (each.prefill_bound, each.decode_bound)),
    ]


def plan(
    model: Config | str | os.PathLike[str] | float,
    gpu: Gpu | str = "H100",
    *,
    batch: int = 1,
    context: int = 4096,
    gpus: int = 1,
    kv: str = "bf16",
    outliers: bool = False,
    exact: bool = False,
) -> Plan:
    """Compare the formats for serving `model` on `gpu`.

    Args:
      model: a `Config`; a hub name or folder, of which only the config is read; or a parameter
        count, such as `70e9` or `"70B"`.
      gpu: a `Gpu`, or a name in `GPUS`.
      batch: sequences served together.
      context: tokens in each.
      gpus: how many are available.
      kv: the scheme of the KV cache.
      outliers: whether the model's activations have large outliers.
      exact: whether its answers must not change.

    Returns:
      Each format's memory and bounds, and the one recommended. It prints as a table.

    Raises:
      ValueError: if the GPU, the scheme or the model's architecture is unknown.

    Examples:
      >>> plan(70e9).options["int4"].element_bytes / 1e9
      35.0
    """
    gpu = _gpu(gpu)
    check_ranges(PLAN_RANGES, batch=batch, context=context, gpus=gpus)
    config, count = _described(model)
    assumptions = [f"{USABLE_MEMORY:.0%} of memory is usable, and GPUs share work perfectly."]
    if count is None:
        assumptions.append("The embedding and the output head stay in bf16.")
    else:
        assumptions.append(
            f"Every parameter is quantized. The KV cache is that of a model with "
            f"{config.num_hidden_layers} layers and {config.num_key_value_heads} KV heads; give a "
            "model for its own."
        )
    kv_bits = _bits(kv, (1, config.head_dim))
    kv_bytes = batch * context * sizes.kv_values_per_token(config) * kv_bits / 8
    options = {
        name: _option(name, config, count, gpu, batch, context, kv_bytes)
        for name in [*_RATES, "lossless"]
    }
    name, reason = _recommend(options, gpu, gpus, outliers, exact)
    if (needed := options[name].gpus_needed) > gpus:
        reason += f" It still needs {needed} GPUs rather than {gpus}."
    parameters = count or sizes.parameter_count(config)
    return Plan(gpu, parameters, options, name, reason, tuple(assumptions))


def _gpu(gpu: Gpu | str) -> Gpu:
    if isinstance(gpu, str) and gpu.upper() not in GPUS:
        raise ValueError(f"unknown GPU {gpu!r}; use one of {', '.join(GPUS)}")
    return GPUS[gpu.upper()] if isinstance(gpu, str) else gpu


def _described(model: Config | str | os.PathLike[str] | float) -> tuple[Config, float | None]:
    """A config, and the parameter count if that is all that was given."""
    if (
        isinstance(model, str)
        and not os.path.isdir(model)
        and (number := _COUNT.fullmatch(model.lower()))
    ):
        model = float(number[1]) * {"": 1, "m": 1e6, "b": 1e9, "t": 1e12}[number[2]]
    if isinstance(model, str | os.PathLike):
        return StoredModel(model).config, None
    if isinstance(model, Config):
        return model, None
    if not 1e6 <= model <= 1e15:
        raise ValueError(f"a parameter count is from 1M to 1000T, such as 70B; not {model:g}")
    count = float(model)
    nearest = min(
        sizes.NAMED_SIZES.values(), key=lambda c: abs(math.log(sizes.parameter_count(c) / count))
    )
    return nearest, count


@functools.cache
def _bits(name: str, shape: tuple[int, int]) -> float:
    if name == "lossless":
        return _LOSSLESS_BITS
    weight = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return jax.eval_shape(functools.partial(quantize, scheme=name), weight).bits_per_weight


def _option(
    name: str, config: Config, count: float | None, gpu: Gpu, batch: int, context: int, kv: float
) -> Option:
    shapes, in_blocks = sizes.linear_shapes(config).items(), sizes.linear_count(config)
    bits = sum(n * _bits(name, shape[-2:]) * math.prod(shape) for shape, n in shapes) / in_blocks
    linear = count or in_blocks
    head = 0 if count else config.vocab_size * config.hidden_size
    rest = 0 if count else sizes.parameter_count(config) - linear
    weight_bytes = linear * bits / 8 + 2 * rest
    needed = math.ceil((weight_bytes + kv) / (USABLE_MEMORY * gpu.memory_gb * 1e9))
    native = getattr(gpu, _RATES.get(name, ""), None)

    def bound(tokens: int, attended: float) -> float:
        """Tokens a second, for passes of `tokens` a sequence that each attend to so many."""
        width = config.num_hidden_layers * config.num_attention_heads * config.head_dim
        in_half = 2 * head + 4 * tokens * attended * width
        # Of a mixture's experts, only those that the tokens are routed to count.
        active, read = (count or sizes.linear_count(config, n) for n in (1, batch * tokens))
        compute = batch * (2 * tokens * active / (native or gpu.half) + in_half / gpu.half) / 1e12
        memory = (read * bits / 8 + 2 * head + kv) / (gpu.bandwidth_gb_s * 1e9)
        return batch * tokens * needed / max(compute, memory)

    element_bits = get_scheme(name).element.bits if name in _RATES else bits
    element_bytes = linear * element_bits / 8 + 2 * rest
    is_native = bool(native) and (name, gpu.architecture) != ("bf16", "Turing")
    bounds = bound(context, context / 2), bound(1, context)
    return Option(name, element_bytes, weight_bytes, kv, needed, is_native, *bounds)


def _recommend(
    options: dict[str, Option], gpu: Gpu, gpus: int, outliers: bool, exact: bool
) -> tuple[str, str]:
    if exact and options["bf16"].gpus_needed > max(gpus, options["lossless"].gpus_needed):
        return "lossless", "The answers must not change; the same weights then fit in fewer GPUs."
    if exact:
        return "bf16", "The answers must not change, and every quantized format rounds the weights."
    if gpu.fp4:
        return (
            "nvfp4",
            f"{gpu.architecture} multiplies NVFP4 natively, at under a third of the bytes.",
        )
    name, reason = "fp8", f"FP8 is native on {gpu.architecture}: half the bytes, twice the rate."
    if not gpu.fp8:
        name, reason = "int8", f"{gpu.architecture} has no FP8; use INT8 with SmoothQuant."
    elif outliers:
        name, reason = "int8", "Use INT8 with SmoothQuant, which moves outliers into the weights."
    needed = options[name].gpus_needed
    if needed > max(gpus, options["int4"].gpus_needed):
        return "int4", f"Eight bits need {needed} GPUs; use INT4 with GPTQ or AWQ to fit in fewer."
    return name, reason
