"""Quantize a decoder's blocks, and account for what that saves and disturbs."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.formats.widening import widen
from numfmt.llm.model import Llama
from numfmt.llm.pairing import pair_projections
from numfmt.lossless.naming import Lossless, Storage
from numfmt.nn.lossless import lossless_kernels
from numfmt.nn.swap import swap_linears
from numfmt.ops.prepared import Weight
from numfmt.pipeline.calibration import blocks, layer_groups
from numfmt.pipeline.calibration.passes import ChannelScaling, Passes, all_of
from numfmt.quant import QArray, Scheme, dequantize, quantize
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.report import sqnr_db


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Sizes as stored, scales included. `bits_per_weight` covers the quantized layers only."""

    bits_per_weight: float
    model_bytes: int
    sqnr_db: float
    layer_sqnr_db: dict[str, float]


def in_a_block(path: str) -> bool:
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
    scheme: Storage,
    on_layer: Callable[[], None] = lambda: None,
    activations: Scheme | None = None,
    chosen: Mapping[str, QArray] | None = None,
) -> tuple[Llama, Footprint]:
    """The model with each block's linear layers quantized, and its footprint.

    They are rounded to nearest, unless `chosen` has them by path.
    """
    sqnr, power, stored = {}, {}, {}
    if isinstance(scheme, Lossless):
        if others := {str(kernel.dtype) for kernel in block_kernels(model)} - {"bfloat16"}:
            raise ValueError(f"{scheme.name} holds bfloat16, and these weights are {min(others)}")
        exact = lossless_kernels(model, scheme.layout, in_a_block)

    def quantized_kernel(path: str, kernel: jax.Array) -> Weight:
        if isinstance(scheme, Lossless):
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
    passes: Passes,
    windows: np.ndarray,
    sensitivities: np.ndarray | None,
    on_layer: Callable[[], None],
) -> tuple[Llama, Footprint]:
    """As `quantize_blocks`, by a method that calibrates on `windows`."""
    weights = [name for group in layer_groups.GROUPS for name in group.weights]
    names = [
        layer_groups.prefix(index) + name for index in range(len(model.layers)) for name in weights
    ]
    plan = blocks.Plan(passes, dict.fromkeys(names, scheme))
    rescaled, chosen = nnx.clone(model), {}
    for index, results in enumerate(blocks.calibrated_blocks(model, windows, plan, sensitivities)):
        for name in weights:
            chosen[f"layers/{index}/{name.removesuffix('.weight').replace('.', '/')}"] = results[
                name
            ]
            on_layer()
        original = layer_groups.tensors_of(model.layers[index])
        kept = results | {name: original[name] for name in weights}
        rescaled.layers[index] = layer_groups.with_tensors(model.layers[index], kept, None)
    quantized, footprint = quantize_blocks(rescaled, scheme, chosen=chosen)
    if all_of(
        passes, ChannelScaling
    ):  # rescaled weights are not meant to be near the original ones
        footprint = dataclasses.replace(footprint, sqnr_db=np.nan, layer_sqnr_db={})
    return quantized, footprint
