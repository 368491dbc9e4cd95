"""A model's folder, written tensor by tensor."""

import dataclasses
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.archive.folders import MANIFEST
from numfmt.checkpoints.containers import safetensors_file
from numfmt.checkpoints.containers.folder import INDEX
from numfmt.checkpoints.conventions import compressed_tensors_writing, loaders, own, transforms
from numfmt.checkpoints.conventions.own import Tensor
from numfmt.quant import QArray, Scheme
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.scheme import without_rule

SHARD_BYTES = 2**28  # a shard is held in memory until it is written
# What a model on the hub needs beside its weights.
COMPANIONS = "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*"
_WEIGHT_FILES = (
    *sources.FILES,
    *sources.PICKLES,
    *(".h5", ".msgpack", ".onnx", ".ot", ".index.json", MANIFEST),
)


class Inputs(NamedTuple):
    """How quantized layers round their inputs. Static `scales` are by the weights' names."""

    scheme: Scheme
    scales: Mapping[str, float]


@dataclasses.dataclass
class Written:
    """`quantized_bytes` counts scales and zero points; `total_bytes`, every tensor.

    `answers` says what each loader would do with a folder, by the loader's name.
    """

    schemes: dict[str, Scheme] = dataclasses.field(default_factory=dict)
    rotations: dict[str, int] = dataclasses.field(default_factory=dict)
    values: int = 0
    quantized_values: int = 0
    quantized_bytes: int = 0
    total_bytes: int = 0
    dense_modules: list[str] = dataclasses.field(default_factory=list)
    biased_modules: set[str] = dataclasses.field(default_factory=set)
    answers: dict[str, loaders.Answer] = dataclasses.field(default_factory=dict)


def write_model(
    folder: Path,
    original: Path | None,
    config: Mapping[str, Any],
    tensors: Iterable[tuple[str, Tensor]],
    tool: str,
    inputs: Inputs | None = None,
) -> Written:
    """Fill `folder` with shards in `tool`'s convention, and with the original's other files.

    `config` is the original's parsed `config.json`, which is written with the quantization's.
    """
    written = Written()
    places: dict[str, int] = {}
    for index, shard in enumerate(_shards(_stored(tensors, tool, inputs, written))):
        arrays, metadata = own.flattened(shard) if tool == own.NAME else (shard, {})
        safetensors_file.write(folder / str(index), arrays, metadata)
        places |= dict.fromkeys(arrays, index)
        written.total_bytes += leaf_bytes(arrays)
        arrays.clear()  # or this shard would stay in memory while the next one fills
        shard.clear()
    _name_shards(folder, places, written.total_bytes)
    for path in sorted(original.iterdir()) if original else ():
        is_rewritten = path.name == "config.json" or path.name.endswith(_WEIGHT_FILES)
        if path.is_file() and path.name[0] != "." and not is_rewritten:
            shutil.copyfile(path, folder / path.name)
    contents = loaders.Contents(
        tool,
        written.schemes,
        written.dense_modules,
        written.rotations,
        written.biased_modules,
        activations=inputs and inputs.scheme,
        static=bool(inputs and inputs.scales),
        model_type=config.get("model_type"),
    )
    written.answers = loaders.answers(contents)
    quantization = {"quantization_config": _quantization_config(contents, written)}
    _write_json(folder / "config.json", {**config, **quantization})
    return written


def _stored(
    tensors: Iterable[tuple[str, Tensor]], tool: str, inputs: Inputs | None, written: Written
) -> Iterator[dict[str, Tensor]]:
    """For each tensor, what goes into one shard together."""
    for name, tensor in tensors:
        module = name.removesuffix(".weight")
        written.values += tensor.size
        if not isinstance(tensor, QArray):
            written.dense_modules += [module] * (module != name and tensor.ndim == 2)
            if name.endswith(".bias"):
                written.biased_modules.add(name.removesuffix(".bias"))
            yield {name: tensor}
            continue
        written.schemes[module] = without_rule(tensor.scheme)
        written.quantized_values += tensor.size
        written.quantized_bytes += tensor.nbytes
        parts: Any = {name: tensor}
        if tool != own.NAME:
            parts = compressed_tensors_writing.stored_parts(
                module, tensor, inputs and inputs.scheme
            )
        if tensor.rotation > 1:
            if tool != own.NAME and tensor.rotation not in written.rotations.values():
                parts |= transforms.stored_matrix(module, tensor.rotation)
            written.rotations[module] = tensor.rotation
        if inputs is not None and name in inputs.scales:
            scale = np.array([inputs.scales[name]], np.float32)
            if inputs.scheme.two_level and tool != own.NAME:
                parts[f"{module}.input_global_scale"] = 1 / scale
            else:
                parts[f"{module}.input_scale"] = scale
        yield parts


def _shards(groups: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for group in groups:
        if shard and size + leaf_bytes(group) > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard |= group
        size += leaf_bytes(group)
    yield shard


def _name_shards(folder: Path, places: Mapping[str, int], size: int) -> None:
    count = len(set(places.values()))
    if count == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    for index, name in enumerate(names):
        (folder / str(index)).rename(folder / name)
    weight_map = {tensor: names[index] for tensor, index in sorted(places.items())}
    _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _quantization_config(contents: loaders.Contents, written: Written) -> dict[str, Any]:
    if contents.tool == own.NAME:
        return own.config_for(contents.activations, contents.static)
    config = compressed_tensors_writing.config_for(
        contents.schemes,
        contents.dense,
        contents.activations,
        contents.static,
        for_transformers=written.answers[loaders.TRANSFORMERS].outcome != "misreads",
    )
    return config | transforms.config_for(written.rotations)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
