"""Models and tokenizers from a folder or the Hugging Face hub."""

import json
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from tokenizers import Tokenizer

from numfmt.checkpoints.compressed import expanded
from numfmt.checkpoints.sources import Source, blaming, fetch, read_json, shards, stored_tensors
from numfmt.llm.config import Config
from numfmt.llm.model import Llama
from numfmt.lossless import Compressed
from numfmt.nn.lossless import sharing_compilations
from numfmt.nn.swap import swap_linears


def load_model(source: Source, *, dtype: DTypeLike = jnp.float32, dense: bool = False) -> Llama:
    """Load a hub name, or a folder with `config.json` and single or sharded safetensors.

    Weights keep their stored type; `dtype` is the type that the model computes in. Linear layers
    that are stored in a layout that `matmul` takes stay in it, unless `dense`.
    """
    config = load_config(source)
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, dtype=dtype, rngs=nnx.Rngs(0))))
    wanted = {_tensor_name(path): (path, variable) for path, variable in nnx.to_flat_state(state)}
    packed: dict[str, Compressed] = {}
    for entry, tensor in (each for path in shards(source) for each in stored_tensors(path)):
        name = entry.name
        if name.endswith("rotary_emb.inv_freq") or (
            name == "lm_head.weight" and name not in wanted
        ):
            continue  # copies of what the config or the embedding already gives
        if entry.dtype not in ("BF16", "F16", "F32"):
            raise ValueError(f"{name} is {entry.dtype}; only BF16, F16 and F32 are supported")
        if name not in wanted:
            raise ValueError(f"{source} has the tensor {name}, for which its config has no place")
        path, variable = wanted.pop(name)
        is_kernel = path[-1] == "kernel"
        expected = variable.shape[::-1] if is_kernel else variable.shape
        if tensor.shape != expected:
            raise ValueError(f"{name} has shape {tensor.shape}, but the config implies {expected}")
        if isinstance(tensor, Compressed) and is_kernel and not dense:
            packed["/".join(map(str, path[:-1]))] = tensor.T
            continue
        array = jnp.asarray(expanded(tensor) if isinstance(tensor, Compressed) else tensor)
        variable.set_value(array.T if is_kernel else array)
    if wanted:
        raise ValueError(f"{source} lacks {len(wanted)} tensors, such as {next(iter(wanted))}")
    model, packed = nnx.merge(graph, state), sharing_compilations(packed)
    if not packed:
        return model
    return swap_linears(model, lambda path, _: packed[path], lambda path, _: path in packed, None)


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


def _tensor_name(path: tuple[Any, ...]) -> str:
    *modules, leaf = map(str, path)
    prefix = [] if modules == ["lm_head"] else ["model"]
    return ".".join([*prefix, *modules, "bias" if leaf == "bias" else "weight"])
