"""Quantize a decoder's blocks, and account for what that saves and disturbs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.calibration.engine import Calibration, result_in
from numfmt.calibration.network import Precisions
from numfmt.formats.widening import widen
from numfmt.llm import Decoder, pair_projections
from numfmt.llm.calibration.blocks import layer_groups
from numfmt.llm.calibration.tensors import tensors_of, with_tensors
from numfmt.llm.loading import linear_layers
from numfmt.llm.model import Streamed, is_streamed, with_blocks
from numfmt.lossless.naming import Lossless, Storage
from numfmt.nn.lossless import lossless_kernels
from numfmt.nn.swap import swap_linears
from numfmt.ops.prepared import Weight
from numfmt.quant import QArray, Scheme, dequantize, quantize, stack
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.report import sqnr_db


@dataclasses.dataclass
class Footprint:
    """Sizes as stored, scales included, and errors. It fills as each layer is quantized.

    Attributes:
      rest: the bytes outside the blocks.
      layers: by path: its values, its bytes, its SQNR and its power.
      unquantized: by block, the bytes of its other tensors.
    """

    rest: int
    layers: dict[str, tuple[int, int, float, float]] = dataclasses.field(default_factory=dict)
    unquantized: dict[Any, int] = dataclasses.field(default_factory=dict)

    def add(self, path: str, w: Any, stored: Any, is_near: bool = True) -> None:
        errors = [np.inf if is_near else np.nan, 0.0]
        if isinstance(stored, QArray) and is_near:
            errors = np.asarray(_sqnr_and_power(w, dequantize(stored))).tolist()
        self.layers[path] = w.size, stored.nbytes, errors[0], errors[1]

    @property
    def model_bytes(self) -> int:
        return (
            self.rest
            + sum(self.unquantized.values())
            + sum(size for _, size, *_ in self.layers.values())
        )

    @property
    def bits_per_weight(self) -> float:
        """In the quantized layers."""
        values, size, *_ = map(sum, zip(*self.layers.values(), strict=True))
        return 8 * size / values

    @property
    def sqnr_db(self) -> float:
        noise = sum(power * 10 ** (-db / 10) for *_, db, power in self.layers.values())
        signal = sum(power for *_, power in self.layers.values())
        return (
            np.inf
            if noise == 0
            else np.nan
            if np.isnan(noise)
            else float(10 * np.log10(signal / noise))
        )


def in_a_block(path: str) -> bool:
    """The embedding and the output head stay as they are."""
    return path.startswith("layers/")


def block_kernels(model: Decoder) -> list[jax.Array]:
    return [layer.kernel[...] for block in model.layers for layer in linear_layers(block).values()]


def original_footprint(model: Decoder) -> Footprint:
    footprint = Footprint(leaf_bytes(with_blocks(model, [])))
    for index, block in enumerate(model.layers):
        for name, layer in linear_layers(block).items():
            footprint.add(f"layers/{index}/{name}", layer.kernel[...], layer.kernel[...])
        footprint.unquantized[index] = _other_bytes(block)
    return footprint


def quantize_blocks(
    model: Decoder,
    scheme: Storage,
    on_block: Callable[[], Any] = lambda: None,
    activations: Scheme | None = None,
) -> tuple[Decoder, Footprint]:
    """With each block's linear layers rounded to nearest. A streamed model's are as it runs."""
    footprint = Footprint(leaf_bytes(with_blocks(model, [])))
    whole = None
    if isinstance(scheme, Lossless) and not is_streamed(model):  # so that blocks share compilations
        whole = _lossless(model, scheme, in_a_block)

    def convert(index: int) -> Any:
        block = model.layers[index]

        def rounded(path: str, kernel: jax.Array) -> Weight:
            if isinstance(scheme, Lossless):
                exact = (
                    whole(f"layers/{index}/{path}", None)
                    if whole
                    else _lossless(block, scheme, path.__eq__)(path, None)
                )
                return exact.mT
            # Contiguous blocks are several times faster.
            return (
                stack([quantize(each.T, scheme) for each in kernel])
                if kernel.ndim > 2
                else quantize(kernel.T, scheme)
            )

        converted = _swapped(block, index, rounded, footprint, activations)
        on_block()
        return converted

    return _with(model, convert), footprint


def calibrate_blocks(
    model: Decoder, calibration: Calibration, scheme: Scheme, on_block: Callable[[], Any]
) -> tuple[Decoder, Footprint]:
    """As `quantize_blocks`, by a method that calibrates."""
    footprint, count = Footprint(leaf_bytes(with_blocks(model, []))), len(model.layers)
    keys = [(i, n) for i in range(count) for n in range(len(layer_groups(model.config, i)))]
    precisions, store = Precisions(dict.fromkeys(keys, scheme)), calibration.store.under(scheme)
    for _ in calibration.blocks(precisions, store):
        on_block()
    tuned = calibration.tuned(precisions, store)
    if tuned is not None:
        model = nnx.clone(model)
        model.norm = with_tensors(model.norm, tuned.params.norm, None)

    def convert(index: int) -> Any:
        block, result = model.layers[index], result_in(store, index)
        tensors = result.tensors if tuned is None else tuned.params.blocks[index]
        originals = {n: w for n, w in tensors_of(block).items() if isinstance(tensors[n], QArray)}

        def rounded(path: str, _: jax.Array) -> QArray:
            return tensors[f"{path.replace('/', '.')}.weight"]

        block = with_tensors(block, tensors | originals, None)
        return _swapped(block, index, rounded, footprint, None, is_near=not result.folded)

    return _with(model, convert), footprint


def _with(model: Decoder, convert: Callable[[int], Any]) -> Decoder:
    converted = Streamed(len(model.layers), convert)
    return with_blocks(model, converted if is_streamed(model) else [*converted])


def _swapped(
    block: Any,
    index: int,
    rounded: Any,
    footprint: Footprint,
    activations: Any,
    is_near: bool = True,
) -> Any:
    """`rounded` gives each layer's `[out, in]`."""

    def kernel_for(path: str, kernel: jax.Array) -> Weight:
        footprint.add(f"layers/{index}/{path}", kernel.mT, w := rounded(path, kernel), is_near)
        return w.mT

    footprint.unquantized[index] = _other_bytes(block)
    return pair_projections(swap_linears(block, kernel_for, None, activations))


def _other_bytes(block: Any) -> int:
    return leaf_bytes(block) - leaf_bytes([layer.kernel for layer in linear_layers(block).values()])


def _lossless(module: Any, scheme: Lossless, where: Any) -> Callable[[str, Any], Any]:
    try:
        return lossless_kernels(module, scheme.layout, where)
    except TypeError as error:
        raise ValueError(str(error)) from error


@jax.jit
def _sqnr_and_power(w: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.stack([sqnr_db(widen(w), values), jnp.square(widen(w)).sum()])
