"""Models and tokenizers from a folder or the Hugging Face hub."""

import dataclasses
import json
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from numfmt.checkpoints import sources
from numfmt.checkpoints.containers.folder import Source, fetch, read_json
from numfmt.checkpoints.conventions import quantization_config
from numfmt.checkpoints.faults import blaming, interpreting
from numfmt.checkpoints.finite import check_finite
from numfmt.checkpoints.reading import Checkpoint
from numfmt.llm import extras
from numfmt.llm.config import Config
from numfmt.llm.model import Llama, abstract_model, tensor_name
from numfmt.lossless import Compressed
from numfmt.nn import QuantizedEmbed, QuantizedLinear
from numfmt.nn.lossless import sharing_compilations
from numfmt.nn.swap import replace_layers, with_kernel
from numfmt.quant import QArray, dequantize

_FLOATS = jnp.bfloat16, jnp.float16, jnp.float32
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def load_model(source: Source, *, dtype: DTypeLike = jnp.float32, dense: bool = False) -> Llama:
    """Load a hub name, or a folder with `config.json` and single or sharded safetensors.

    Weights keep their stored type; `dtype` is the type that the model computes in. Linear layers
    that are stored quantized or in a lossless layout stay so, and so does a quantized embedding.
    Inputs, keys and values are rounded as the checkpoint says. With `dense`, all weights are
    decoded instead, and nothing is rounded.

    Returns:
      The model, on the default device.

    Raises:
      ValueError: if a tensor is missing, left over or not finite, or a setting is not supported.
    """
    config, checkpoint = load_config(source), Checkpoint(source)
    if config.num_hidden_layers > len(checkpoint.entries):
        raise ValueError(f"{source} has too few tensors for its {config.num_hidden_layers} layers")
    cache_format = extras.cache_format(checkpoint)
    config, renamed = _with_stored_head(config, checkpoint)
    graph, state = nnx.split(abstract_model(config, dtype))
    wanted = {tensor_name(path): (path, variable) for path, variable in nnx.to_flat_state(state)}
    packed: dict[str, Any] = {}
    others: dict[str, Any] = {}
    embedding = None
    # The config gives the frequencies again.
    for name, tensor in checkpoint.tensors(lambda name: not name.endswith("rotary_emb.inv_freq")):
        check_finite(name, sources.dense(tensor))
        if (name := renamed.get(name, name)) not in wanted:
            others |= {name: tensor} if name else {}
            continue
        if isinstance(tensor, np.ndarray) and tensor.dtype not in _FLOATS:
            kind = checkpoint.entries[name].dtype
            raise ValueError(f"{name} is {kind} with no scales; BF16, F16 and F32 are supported")
        path, variable = wanted.pop(name)
        is_kernel = path[-1] == "kernel"
        expected = variable.shape[::-1] if is_kernel else variable.shape
        if tensor.shape != expected:
            raise ValueError(f"{name} has shape {tensor.shape}, but the config implies {expected}")
        if not isinstance(tensor, np.ndarray) and is_kernel and not dense:
            packed["/".join(map(str, path[:-1]))] = tensor.T
            continue
        by_row = isinstance(tensor, QArray) and (tensor.axis == -1 or tensor.scheme.transposable)
        if by_row and path[-1] == "embedding" and not dense:
            embedding = QuantizedEmbed(tensor)
            continue
        array = dequantize(tensor) if isinstance(tensor, QArray) else sources.dense(tensor)
        variable.set_value(jnp.asarray(array).T if is_kernel else jnp.asarray(array))
    model = nnx.merge(graph, state)
    inputs = {
        name: extras.input_rounding(name, assembly.declared, others)
        for name, assembly in checkpoint.assemblies.items()
    }
    extras.add_biases(model, others)
    extras.add_cache_scales(model, cache_format, others, applied=not dense)
    extras.check_leftovers(source, others)
    if wanted:
        raise ValueError(f"{source} lacks {len(wanted)} tensors, such as {next(iter(wanted))}")
    packed |= sharing_compilations({k: w for k, w in packed.items() if isinstance(w, Compressed)})

    def swap(path: str, layer: nnx.Linear) -> QuantizedLinear:
        rounding = inputs.get(tensor_name((*path.split("/"), "kernel")), {})
        return with_kernel(layer, packed[path], **rounding)

    if embedding is not None:
        model.embed_tokens = embedding
    return replace_layers(model, (nnx.Linear,), swap, lambda p, _: p in packed) if packed else model


def _with_stored_head(config: Config, checkpoint: Checkpoint) -> tuple[Config, dict[str, str]]:
    """The config, untied if a stored head differs; and the name, or none, that the head takes."""
    stored = {*checkpoint.entries, *checkpoint.assemblies}
    if not config.tie_word_embeddings or _HEAD not in stored:
        return config, {}
    if _EMBEDDING not in stored:  # safetensors keeps either name of a shared tensor
        return config, {_HEAD: _EMBEDDING}
    ends = checkpoint.tensors({_HEAD, _EMBEDDING}.__contains__)
    first, second = (jax.tree.leaves(tensor) for _, tensor in ends)
    if len(first) == len(second) and all(map(np.array_equal, first, second)):
        return config, {_HEAD: ""}
    warnings.warn(
        f"{checkpoint.source} sets tie_word_embeddings, but its {_HEAD} differs from the "
        "embedding; the stored head is used",
        stacklevel=3,
    )
    return dataclasses.replace(config, tie_word_embeddings=False), {}


def is_quantized(source: Source) -> bool:
    """By the config files alone, so no weights are fetched."""
    return quantization_config(fetch(source, "config.json"), {}) is not None


def load_config(source: Source) -> Config:
    content = read_json(path := fetch(source, "config.json") / "config.json")
    with interpreting(path):
        return Config.from_dict(content)


def load_tokenizer(source: Source) -> Any:
    """The model's `tokenizers` object, with `encode` and `decode`, and no padding or truncation.

    Returns:
      The tokenizer.

    Raises:
      FileNotFoundError: if the model has no `tokenizer.json`.
    """
    path = fetch(source, "tokenizer.json") / "tokenizer.json"
    settings = read_json(path) | {"padding": None, "truncation": None}
    with blaming(path, Exception):  # the only type that the library raises
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # Version 1 encodes only once compiled; transformers still holds its users to 0.x.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
