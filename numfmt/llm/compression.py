"""Quantize a decoder's blocks, and account for what that saves and disturbs."""

import dataclasses
import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.formats.registry import BF16, get_format
from numfmt.formats.widening import widen
from numfmt.llm import calibration, sites
from numfmt.llm.model import Llama
from numfmt.llm.pairing import pair_projections
from numfmt.nn.lossless import lossless_kernels, lossless_layout
from numfmt.nn.swap import swap_linears
from numfmt.ops.prepared import Weight
from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.report import sqnr_db
from numfmt.quant.scheme import NAMED_SCHEMES


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Sizes as stored, scales included. `bits_per_weight` covers the quantized layers only."""

    bits_per_weight: float
    model_bytes: int
    sqnr_db: float
    layer_sqnr_db: dict[str, float]


def scheme_named(name: str) -> Scheme:
    """What `--scheme` takes. A lossless name gives bf16 under that name, for `quantize_blocks`."""
    name = name.lower()
    if lossless_layout(name):
        return get_scheme("bf16", name=name)
    if name in NAMED_SCHEMES:
        return NAMED_SCHEMES[name]
    if not re.fullmatch(r"e\d+m\d+|int\d+", name):
        raise ValueError(
            f"unknown scheme {name!r}; use one of {', '.join(NAMED_SCHEMES)}, lossless, or an "
            "element format such as e2m2 or int5"
        )
    return Scheme(get_format(name), block=32, scale_format=BF16, name=name)


def in_a_block(path: str, _: nnx.Linear) -> bool:
    """The embedding and the output head stay as they are."""
    return path.startswith("layers/")


def block_kernels(model: Llama) -> list[jax.Array]:
    modules = nnx.iter_modules(model.layers)
    return [module.kernel[...] for _, module in modules if isinstance(module, nnx.Linear)]


def original_footprint(model: Llama) -> Footprint:
    kernels = block_kernels(model)
    bits = 8 * leaf_bytes(kernels) / sum(kernel.size for kernel in kernels)
    return Footprint(bits, leaf_bytes(model), np.inf, {})


def quantize_blocks(
    model: Llama,
    scheme: Scheme,
    on_layer: Callable[[], None] = lambda: None,
    activations: Scheme | None = None,
    chosen: Mapping[str, QArray] | None = None,
) -> tuple[Llama, Footprint]:
    """The model with each block's linear layers quantized, and its footprint.

    They are rounded to nearest, unless `chosen` has them by path.
    """
    sqnr, power, stored = {}, {}, {}
    layout = lossless_layout(scheme.name)
    exact = layout and lossless_kernels(model, layout, in_a_block)

    def quantized_kernel(path: str, kernel: jax.Array) -> Weight:
        if exact:
            sqnr[path], power[path], stored[path] = np.inf, 0.0, exact(path, kernel).nbytes
            on_layer()
            return exact(path, kernel)
        weight = kernel.T  # contiguous blocks are several times faster
        q = chosen[path] if chosen else quantize(weight, scheme)
        sqnr[path], power[path] = np.asarray(_sqnr_and_power(weight, dequantize(q))).tolist()
        stored[path] = q.nbytes
        on_layer()
        return q.T

    quantized = pair_projections(swap_linears(model, quantized_kernel, in_a_block, activations))
    kernels, packed = block_kernels(model), sum(stored.values())
    noise = sum(power[path] * 10 ** (-sqnr[path] / 10) for path in sqnr)
    return quantized, Footprint(
        bits_per_weight=8 * packed / sum(kernel.size for kernel in kernels),
        model_bytes=leaf_bytes(model) - leaf_bytes(kernels) + packed,
        sqnr_db=float(10 * np.log10(sum(power.values()) / noise)) if noise else np.inf,
        layer_sqnr_db=sqnr,
    )


@jax.jit
def _sqnr_and_power(w: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.stack([sqnr_db(widen(w), values), jnp.square(widen(w)).sum()])


def calibrate_blocks(
    model: Llama,
    scheme: Scheme,
    method: str,
    windows: np.ndarray,
    sensitivities: np.ndarray | None,
    on_layer: Callable[[], None],
) -> tuple[Llama, Footprint]:
    """As `quantize_blocks`, by a method that calibrates on `windows`."""
    weights = [name for site in sites.SITES for name in site.weights]
    names = [sites.prefix(index) + name for index in range(len(model.layers)) for name in weights]
    plan = calibration.Plan(calibration.steps_of(method, None), dict.fromkeys(names, scheme))
    rescaled, chosen = nnx.clone(model), {}
    blocks = calibration.calibrated_blocks(model, windows, plan, sensitivities)
    for index, results in enumerate(blocks):
        for name in weights:
            chosen[f"layers/{index}/{name.removesuffix('.weight').replace('.', '/')}"] = results[
                name
            ]
            on_layer()
        original = sites.tensors_of(model.layers[index])
        kept = results | {name: original[name] for name in weights}
        rescaled.layers[index] = sites.with_tensors(model.layers[index], kept, None)
    quantized, footprint = quantize_blocks(rescaled, scheme, chosen=chosen)
    if plan.steps.scaling:  # rescaled weights are not meant to be near the original ones
        footprint = dataclasses.replace(footprint, sqnr_db=np.nan, layer_sqnr_db={})
    return quantized, footprint
