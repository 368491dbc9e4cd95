"""Models and tokenizers from a folder, a GGUF file or the Hugging Face hub."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from numfmt.checkpoints import sources
from numfmt.checkpoints.containers.folder import Source
from numfmt.llm.files import extras
from numfmt.llm.files.naming import own_name
from numfmt.llm.files.reading import Part, Reader
from numfmt.llm.gguf import tensors
from numfmt.llm.model import Decoder, Streamed, abstract_model, with_blocks
from numfmt.llm.stored import StoredModel
from numfmt.lossless import Compressed
from numfmt.nn import QuantizedEmbed
from numfmt.nn.lossless import sharing_compilations
from numfmt.nn.swap import with_kernel
from numfmt.quant import QArray, dequantize


def load_model(
    source: Source, *, dtype: DTypeLike = jnp.float32, dense: bool = False, streamed: bool = False
) -> Decoder:
    """Load a hub name, a GGUF file, or a folder with `config.json` and safetensors.

    Weights keep their stored type; `dtype` is the type that the model computes in. Linear layers
    that are stored quantized or in a lossless layout stay so, and so does a quantized embedding.
    Inputs, keys and values are rounded as the checkpoint says. With `dense`, all weights are
    decoded instead, and nothing is rounded. A `streamed` model reads each block whenever it runs.

    Returns:
      The model, on the default device.

    Raises:
      ValueError: if a tensor is missing, left over or not finite, or a setting is not supported.
    """
    return read_decoder(StoredModel(source), dtype=dtype, dense=dense, streamed=streamed)


def read_decoder(
    stored: StoredModel, *, dtype: DTypeLike, dense: bool = False, streamed: bool = False
) -> Decoder:
    """Read the weights of a model that is already open, with the options of `load_model`."""
    config = stored.config
    checkpoint = stored.checkpoint
    count = config.num_hidden_layers
    if count > len(checkpoint.entries):
        raise ValueError(f"{stored} has too few tensors for its {count} layers")
    cache_format = extras.cache_format(checkpoint)
    reader = (tensors.Reader if stored.gguf_path else Reader)(checkpoint, config)
    shapes = abstract_model(reader.config, dtype)
    reader.read([None] if streamed else [None, *range(count)])
    ends = with_blocks(shapes, [])

    def block(index: int, part: Part) -> Any:
        filled = _filled(shapes.layers[index], part, dense)
        if not dense:
            extras.add_cache_rounding(filled, cache_format, part.cache_scales)
        return filled

    def read_block(index: int) -> Any:
        reader.read([index])
        return block(index, reader.part(index, *_needs(shapes.layers[index])))

    model = _filled(ends, reader.part(None, *_needs(ends)), dense)
    if streamed:
        return with_blocks(model, Streamed(count, read_block))
    parts = [reader.part(index, *_needs(each)) for index, each in enumerate(shapes.layers)]
    exact = {
        (i, n): w
        for i, p in enumerate(parts)
        for n, w in p.tensors.items()
        if isinstance(w, Compressed)
    }
    for (index, name), w in sharing_compilations(exact).items():
        parts[index].tensors[name] = w
    return with_blocks(model, [block(index, part) for index, part in enumerate(parts)])


def linear_layers(module: nnx.Module) -> dict[str, nnx.Linear]:
    found = nnx.iter_modules(module)
    return {".".join(map(str, path)): each for path, each in found if isinstance(each, nnx.Linear)}


def _needs(module: nnx.Module) -> tuple[dict[str, tuple], list[str]]:
    def shape(path: tuple, variable: Any) -> tuple:
        own = variable.shape
        return (*own[:-2], own[-1], own[-2]) if path[-1] == "kernel" else own

    variables = nnx.to_flat_state(nnx.state(module))
    return {own_name(path): shape(path, each) for path, each in variables}, [*linear_layers(module)]


def _filled(shapes: Any, part: Part, dense: bool) -> Any:
    """It empties `part`, so that a tensor is not held twice."""
    module, packed = nnx.clone(shapes), {}
    for path, variable in nnx.to_flat_state(nnx.state(module)):
        tensor, is_kernel = part.tensors.pop(own_name(path)), path[-1] == "kernel"
        by_row = isinstance(tensor, QArray) and (tensor.axis == -1 or tensor.scheme.transposable)
        stays = (
            not isinstance(tensor, np.ndarray) if is_kernel else by_row and path[-1] == "embedding"
        )
        if stays and not dense:
            packed[path] = tensor
            continue
        array = jnp.asarray(
            dequantize(tensor) if isinstance(tensor, QArray) else sources.dense(tensor)
        )
        variable.set_value(array.mT if is_kernel else array)
    for name, layer in linear_layers(module).items():
        if (bias := part.tensors.pop(f"{name}.bias", None)) is not None:
            if bias.shape[-1:] != (layer.out_features,):
                raise ValueError(f"{name}.bias has shape {bias.shape}, not ({layer.out_features},)")
            layer.bias, layer.use_bias = nnx.data(nnx.Param(jnp.asarray(bias))), True
    modules: dict[Any, Any] = dict(nnx.iter_modules(module))
    for path, tensor in packed.items():
        if path[-1] == "kernel":
            new: Any = with_kernel(
                modules[path[:-1]], tensor.mT, **part.inputs.get(own_name(path), {})
            )
        else:
            new = QuantizedEmbed(tensor)
        setattr(modules[path[:-2]], str(path[-2]), new)
    return module


def load_tokenizer(source: Source) -> Any:
    """The model's `tokenizers` object, with `encode` and `decode`, and no padding or truncation.

    Returns:
      The tokenizer.

    Raises:
      FileNotFoundError: if the model has no `tokenizer.json`.
    """
    return StoredModel(source).tokenizer
