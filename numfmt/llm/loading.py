"""Models and tokenizers from a folder or the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from numfmt.llm.config import Config
from numfmt.llm.model import Llama

Source = str | os.PathLike[str]
_INDEX = "model.safetensors.index.json"


def load_model(source: Source, *, dtype: DTypeLike = jnp.float32) -> Llama:
    """Load a hub name, or a folder with `config.json` and single or sharded safetensors.

    Weights keep their stored type; `dtype` is the type that the model computes in.
    """
    config = load_config(source)
    folder = _fetch(source, _INDEX, "model*.safetensors")
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, dtype=dtype, rngs=nnx.Rngs(0))))
    wanted = {_tensor_name(path): (path, variable) for path, variable in nnx.to_flat_state(state)}
    for name, tensor in _tensors(folder):
        if name.endswith("rotary_emb.inv_freq") or (
            name == "lm_head.weight" and name not in wanted
        ):
            continue  # copies of what the config or the embedding already gives
        if name not in wanted:
            raise ValueError(f"{source} has the tensor {name}, for which its config has no place")
        path, variable = wanted.pop(name)
        expected = variable.shape[::-1] if path[-1] == "kernel" else variable.shape
        if tensor.shape != expected:
            raise ValueError(f"{name} has shape {tensor.shape}, but the config implies {expected}")
        array = jnp.asarray(tensor)
        variable.set_value(array.T if path[-1] == "kernel" else array)
    if wanted:
        raise ValueError(f"{source} lacks {len(wanted)} tensors, such as {next(iter(wanted))}")
    return nnx.merge(graph, state)


def load_config(source: Source) -> Config:
    return Config.from_dict(_read_json(_fetch(source, "config.json") / "config.json"))


def load_tokenizer(source: Source) -> Any:
    """The model's `tokenizers` object, with `encode` and `decode`, and no padding or truncation."""
    path = _fetch(source, "tokenizer.json") / "tokenizer.json"
    settings = _read_json(path) | {"padding": None, "truncation": None}
    with _blaming(path, Exception):  # the only type that the library raises
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # Version 1 encodes only once compiled; transformers still holds its users to 0.x.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _fetch(source: Source, *patterns: str) -> Path:
    """The folder that holds the model, with these files downloaded if it is on the hub."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    name = os.fspath(source)
    try:
        if len(patterns) == 1:  # a snapshot draws a progress bar even for a cached file
            return Path(huggingface_hub.hf_hub_download(name, patterns[0])).parent
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*patterns]))
    except Exception as error:  # bad names, refusals and network faults share no base class
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"the model {source} is not a folder, and the hub did not supply it ({cause})"
        ) from error


def _tensor_name(path: tuple[Any, ...]) -> str:
    *modules, leaf = map(str, path)
    prefix = [] if modules == ["lm_head"] else ["model"]
    return ".".join([*prefix, *modules, "bias" if leaf == "bias" else "weight"])


def _tensors(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    names = ["model.safetensors"]
    if not (folder / names[0]).is_file() and (folder / _INDEX).is_file():
        names = sorted(set(_read_json(folder / _INDEX).get("weight_map", {}).values()))
    for path in [_existing(folder / name) for name in names]:
        with _blaming(path, SafetensorError), safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118
                stored = file.get_slice(name).get_dtype()
                if stored not in ("BF16", "F16", "F32"):
                    raise ValueError(f"{name} is {stored}; only BF16, F16 and F32 are supported")
                yield name, file.get_tensor(name)


def _read_json(path: Path) -> dict[str, Any]:
    with _blaming(path, ValueError):
        content = json.loads(_existing(path).read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it does not hold a JSON object")
    return content


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"the model in {path.parent} has no {path.name}")
    return path


@contextlib.contextmanager
def _blaming(path: Path, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ValueError(f"cannot read {path}: {error}") from error
