"""Quantize a decoder's blocks, and account for what that saves and disturbs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.checkpoints.selection import WeightShapes
from numfmt.formats.widening import widen
from numfmt.llm import Decoder, pair_projections
from numfmt.llm.calibration.tensors import tensors_of, with_tensors
from numfmt.llm.files.naming import EMBEDDING, HEAD
from numfmt.llm.loading import linear_layers
from numfmt.llm.model import Streamed, abstract_model, is_streamed, with_blocks
from numfmt.llm.models import transposed_types
from numfmt.lossless.naming import Lossless, Storage
from numfmt.nn import QuantizedEmbed, QuantizedLinear
from numfmt.nn.lossless import lossless_kernels
from numfmt.nn.swap import replace_layers, with_kernel
from numfmt.ops.prepared import Weight
from numfmt.pipeline.calibrating import Calibrated
from numfmt.quant import QArray, Scheme, dequantize, quantize, stack
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.report import sqnr_db

Dense = jax.Array | np.ndarray


class LayerFigures(NamedTuple):
    """A layer's count of weights, its stored bytes, its SQNR, and the sum of its squares."""

    values: int
    nbytes: int
    sqnr_db: float
    power: float


@dataclasses.dataclass
class Footprint:
    """Sizes as stored, scales included, and errors. It fills as each layer is quantized.

    Attributes:
      rest: the bytes outside the blocks.
      layers: each linear layer's figures, by its path.
      unquantized: by block, the bytes of its other tensors.
    """

    rest: int
    layers: dict[str, LayerFigures] = dataclasses.field(default_factory=dict)
    unquantized: dict[int, int] = dataclasses.field(default_factory=dict)

    def add(self, path: str, w: Dense, stored: Dense | Weight, is_rescaled: bool = False) -> None:
        """Count one layer. One that was rescaled or rotated has no SQNR against `w`."""
        db = np.nan if is_rescaled else np.inf
        power = 0.0
        if isinstance(stored, QArray) and not is_rescaled:
            db, power = np.asarray(_sqnr_and_power(w, dequantize(stored))).tolist()
        self.layers[path] = LayerFigures(w.size, stored.nbytes, db, power)

    @property
    def model_bytes(self) -> int:
        layer_bytes = sum(layer.nbytes for layer in self.layers.values())
        return self.rest + sum(self.unquantized.values()) + layer_bytes

    @property
    def bits_per_weight(self) -> float:
        """The bits that a weight of the linear layers takes."""
        layers = self.layers.values()
        return 8 * sum(layer.nbytes for layer in layers) / sum(layer.values for layer in layers)

    @property
    def sqnr_db(self) -> float:
        """The SQNR of all linear layers together, or NaN if one of them has none."""
        noise = sum(layer.power * 10 ** (-layer.sqnr_db / 10) for layer in self.layers.values())
        if noise == 0:
            return np.inf
        signal = sum(layer.power for layer in self.layers.values())
        return float(10 * np.log10(signal / noise))


def in_a_block(path: str) -> bool:
    """Says whether a layer is in a block, as the embedding and the output head are not."""
    return path.startswith("layers/")


def block_kernels(model: Decoder) -> list[jax.Array]:
    return [layer.kernel[...] for block in model.layers for layer in linear_layers(block).values()]


def weight_shapes(model: Decoder) -> WeightShapes:
    """Describes the blocks' weights as the model's checkpoint holds them. It reads no block."""
    shapes = abstract_model(model.config, model.dtype) if is_streamed(model) else model
    widths = {
        f"layers.{index}.{name}": layer.in_features
        for index, block in enumerate(shapes.layers)
        for name, layer in linear_layers(block).items()
    }
    return WeightShapes(widths, transposed=model.config.model_type in transposed_types())


def original_footprint(model: Decoder) -> Footprint:
    footprint = _empty_footprint(model)
    for index, block in enumerate(model.layers):
        for name, layer in linear_layers(block).items():
            footprint.add(f"layers/{index}/{name}", layer.kernel[...], layer.kernel[...])
        footprint.unquantized[index] = _other_bytes(block)
    return footprint


def quantize_blocks(
    model: Decoder,
    scheme: Storage,
    on_block: Callable[[], object] = lambda: None,
    activations: Scheme | None = None,
    accumulator: Any = None,
) -> tuple[Decoder, Footprint]:
    """Round each block's linear layers to nearest. A streamed model's are rounded as it runs."""
    footprint = _empty_footprint(model)
    compressed = None
    if isinstance(scheme, Lossless) and not is_streamed(model):  # so that blocks share compilations
        compressed = _lossless(model, scheme, in_a_block)

    def convert(index: int) -> nnx.Module:
        block = model.layers[index]

        def swap(path: str, layer: nnx.Linear) -> QuantizedLinear:
            name = f"layers/{index}/{path}"
            kernel = layer.kernel[...]
            w: Weight
            if isinstance(scheme, Scheme):
                w = _rounded(kernel, scheme)
            elif compressed is not None:
                w = compressed(name, kernel).mT
            else:
                w = _lossless(block, scheme, path.__eq__)(path, kernel).mT
            footprint.add(name, kernel.mT, w)
            return with_kernel(layer, w.mT, activations=activations, accumulator=accumulator)

        footprint.unquantized[index] = _other_bytes(block)
        converted = _swapped(block, swap)
        on_block()
        return converted

    return _with_converted_blocks(model, convert), footprint


def calibrated_blocks(
    model: Decoder, calibrated: Calibrated, activations: Scheme | None, accumulator: Any = None
) -> tuple[Decoder, Footprint]:
    """Give the model the blocks that calibration made of its own."""
    footprint = _empty_footprint(model)
    if calibrated.tuned is not None:
        model = nnx.clone(model)
        model.norm = with_tensors(model.norm, calibrated.tuned.norm, None)

    def convert(index: int) -> nnx.Module:
        result = calibrated.block(index)

        def swap(path: str, layer: nnx.Linear) -> QuantizedLinear:
            key = f"{path.replace('/', '.')}.weight"
            w = result.tensors[key]
            footprint.add(f"layers/{index}/{path}", layer.kernel[...].mT, w, result.folded)
            scale = None
            if key in result.input_scales:
                scale = np.array([result.input_scales[key]], np.float32)
            return with_kernel(
                layer, w.mT, activations=activations, input_scale=scale, accumulator=accumulator
            )

        # Norms and biases take what was folded into them. The weights stay until they are swapped.
        block = model.layers[index]
        dense = {key: each for key, each in result.tensors.items() if not isinstance(each, QArray)}
        block = with_tensors(block, tensors_of(block) | dense, None)
        footprint.unquantized[index] = _other_bytes(block)
        return _swapped(block, swap)

    return _with_converted_blocks(model, convert), footprint


def calibrated_tables(model: Decoder, original: Decoder, calibrated: Calibrated) -> Decoder:
    """Give the model the embedding and the output head that calibration rounded, if any."""
    tables = calibrated.tables()
    model = nnx.clone(model)
    if EMBEDDING in tables:
        model.embed_tokens = QuantizedEmbed(tables[EMBEDDING])
    if HEAD in tables:
        model.lm_head = with_kernel(original.lm_head, tables[HEAD].mT)
    return model


def _empty_footprint(model: Decoder) -> Footprint:
    return Footprint(rest=leaf_bytes(with_blocks(model, [])))


def _rounded(kernel: jax.Array, scheme: Scheme) -> QArray:
    """Gives a kernel as `[..., out, in]`, since contiguous blocks are several times faster."""
    if kernel.ndim > 2:
        return stack([quantize(expert.T, scheme) for expert in kernel])
    return quantize(kernel.T, scheme)


def _swapped(block: nnx.Module, swap: Callable[[str, nnx.Linear], QuantizedLinear]) -> nnx.Module:
    return pair_projections(replace_layers(block, (nnx.Linear,), swap, None))


def _with_converted_blocks(model: Decoder, convert: Callable[[int], nnx.Module]) -> Decoder:
    converted = Streamed(len(model.layers), convert)
    return with_blocks(model, converted if is_streamed(model) else [*converted])


def _other_bytes(block: nnx.Module) -> int:
    return leaf_bytes(block) - leaf_bytes([layer.kernel for layer in linear_layers(block).values()])


def _lossless(
    module: nnx.Module, scheme: Lossless, where: Callable[[str], bool]
) -> Callable[[str, jax.Array], Weight]:
    try:
        return lossless_kernels(module, scheme.layout, where)
    except TypeError as error:
        raise ValueError(str(error)) from error


@jax.jit
def _sqnr_and_power(w: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.stack([sqnr_db(widen(w), values), jnp.square(widen(w)).sum()])
