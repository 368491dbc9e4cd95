"""Models and tokenizers from a folder or the Hugging Face hub."""

import json
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from numfmt.checkpoints import sources
from numfmt.checkpoints.conventions import INPUT_SCALES
from numfmt.checkpoints.declarations import Declared, quantization_config
from numfmt.checkpoints.faults import blaming
from numfmt.checkpoints.reading import Checkpoint
from numfmt.checkpoints.sources import Source, fetch, read_json
from numfmt.llm.config import Config
from numfmt.llm.model import Llama, abstract_model, stored_name
from numfmt.lossless import Compressed
from numfmt.nn import QuantizedEmbed, QuantizedLinear
from numfmt.nn.lossless import sharing_compilations
from numfmt.nn.swap import replace_layers, with_kernel
from numfmt.quant import QArray, dequantize

_FLOATS = jnp.bfloat16, jnp.float16, jnp.float32


def load_model(source: Source, *, dtype: DTypeLike = jnp.float32, dense: bool = False) -> Llama:
    """Load a hub name, or a folder with `config.json` and single or sharded safetensors.

    Weights keep their stored type; `dtype` is the type that the model computes in. Linear layers
    that are stored quantized or in a lossless layout stay so, and round their inputs as the
    checkpoint says; so does a quantized embedding. With `dense`, all are decoded instead.
    """
    config, checkpoint = load_config(source), Checkpoint(source)
    graph, state = nnx.split(abstract_model(config, dtype))
    wanted = {tensor_name(path): (path, variable) for path, variable in nnx.to_flat_state(state)}
    packed: dict[str, Any] = {}
    others: dict[str, Any] = {}
    embedding = None
    for name, tensor in checkpoint.tensors():
        if name.endswith("rotary_emb.inv_freq") or (
            name == "lm_head.weight" and name not in wanted
        ):
            continue  # copies of what the config or the embedding already gives
        if name not in wanted:
            others[name] = tensor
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
    inputs = {
        name: _input_rounding(name, assembly.declared, others)
        for name, assembly in checkpoint.assemblies.items()
    }
    _check_leftovers(checkpoint, others)
    if wanted:
        raise ValueError(f"{source} lacks {len(wanted)} tensors, such as {next(iter(wanted))}")
    packed |= sharing_compilations({k: w for k, w in packed.items() if isinstance(w, Compressed)})

    def swap(path: str, layer: nnx.Linear) -> QuantizedLinear:
        rounding = inputs.get(tensor_name((*path.split("/"), "kernel")), {})
        return with_kernel(layer, packed[path], **rounding)

    model = nnx.merge(graph, state)
    if embedding is not None:
        model.embed_tokens = embedding
    return replace_layers(model, (nnx.Linear,), swap, lambda p, _: p in packed) if packed else model


def _input_rounding(name: str, declared: Declared, others: dict[str, Any]) -> dict[str, Any]:
    """`QuantizedLinear`'s options for one weight. Its input scale is taken out of `others`."""
    stem, scale = name.removesuffix("weight"), None
    for suffix, divides in INPUT_SCALES.items():
        if (stored := others.pop(stem + suffix, None)) is not None:
            scale = np.asarray(stored, np.float32) ** (-1 if divides else 1)
    if declared.activations is None:
        return {}
    if declared.static and not declared.activations.symmetric:
        raise ValueError(f"{name} has static activations with a zero point, which is not supported")
    if declared.static and scale is None:
        raise ValueError(f"{name} has static activations, but the checkpoint has no input scale")
    return {"activations": declared.activations, "input_scale": scale}


def _check_leftovers(checkpoint: Checkpoint, others: dict[str, Any]) -> None:
    groups = ((checkpoint.config or {}).get("config_groups") or {}).values()
    if any(group.get("output_activations") for group in groups):
        raise ValueError(f"{checkpoint.source} quantizes layers' outputs, which is not supported")
    cache_scales = [name for name in others if name.endswith((".k_scale", ".v_scale", ".kv_scale"))]
    if cache_scales:
        warnings.warn(
            f"{checkpoint.source} has scales for a KV cache, which are not used; "
            "kv='fp8' quantizes the cache with scales of its own",
            stacklevel=3,
        )
    for name, tensor in others.items():
        idle = name.endswith("_zero_point") and not np.any(tensor)
        if name not in cache_scales and not idle:
            raise ValueError(
                f"{checkpoint.source} has the tensor {name}, for which its config has no place"
            )


def is_quantized(source: Source) -> bool:
    """By the config files alone, so no weights are fetched."""
    return quantization_config(fetch(source, "config.json"), {}) is not None


def load_config(source: Source) -> Config:
    return Config.from_dict(read_json(fetch(source, "config.json") / "config.json"))


def load_tokenizer(source: Source) -> Any:
    """The model's `tokenizers` object, with `encode` and `decode`, and no padding or truncation."""
    path = fetch(source, "tokenizer.json") / "tokenizer.json"
    settings = read_json(path) | {"padding": None, "truncation": None}
    with blaming(path, Exception):  # the only type that the library raises
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # Version 1 encodes only once compiled; transformers still holds its users to 0.x.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def tensor_name(path: tuple[Any, ...]) -> str:
    return ("" if path[0] == "lm_head" else "model.") + stored_name(path)
