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
from numfmt.checkpoints.containers.folder import INDEX, read_json
from numfmt.checkpoints.conventions import compressed_tensors, own, roles, transforms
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
    """`quantized_bytes` counts scales and zero points; `total_bytes`, every tensor."""

    schemes: dict[str, Scheme] = dataclasses.field(default_factory=dict)
    rotations: dict[str, int] = dataclasses.field(default_factory=dict)
    values: int = 0
    quantized_values: int = 0
    quantized_bytes: int = 0
    total_bytes: int = 0
    dense_modules: list[str] = dataclasses.field(default_factory=list)


def write_model(
    folder: Path,
    original: Path | None,
    tensors: Iterable[tuple[str, Tensor]],
    tool: str,
    inputs: Inputs | None = None,
) -> Written:
    """Fill `folder` with shards in `tool`'s convention, and with the original's other files."""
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
    config: dict[str, Any] = {}
    for path in sorted(original.iterdir()) if original else ():
        if path.name == "config.json":
            config = read_json(path)
        elif path.is_file() and path.name[0] != "." and not path.name.endswith(_WEIGHT_FILES):
            shutil.copyfile(path, folder / path.name)
    config["quantization_config"] = _quantization_config(written, tool, inputs)
    _write_json(folder / "config.json", config)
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
            yield {name: tensor}
            continue
        written.schemes[module] = without_rule(tensor.scheme)
        written.quantized_values += tensor.size
        written.quantized_bytes += tensor.nbytes
        parts: Any = {name: tensor}
        if tool != own.NAME:
            parts = compressed_tensors.stored_parts(module, tensor, inputs and inputs.scheme)
        if tensor.rotation > 1:
            if tool != own.NAME and tensor.rotation not in written.rotations.values():
                parts |= transforms.stored_matrix(module, tensor.rotation)
            written.rotations[module] = tensor.rotation
        if inputs is not None and inputs.scales:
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


def _quantization_config(written: Written, tool: str, inputs: Inputs | None) -> dict[str, Any]:
    scheme, static = inputs and inputs.scheme, bool(inputs and inputs.scales)
    if tool == own.NAME:
        return own.config_for(scheme, static)
    groups: dict[Scheme, list[str]] = {}
    for module, each in written.schemes.items():
        groups.setdefault(each, []).append(module)
    # A tied head is a linear layer that the files do not hold.
    ignore = sorted({*written.dense_modules, "lm_head"} - written.schemes.keys())
    ignore.append(f"re:(?:{roles.PATTERNS[roles.HEAD]})$")
    config = compressed_tensors.config_for(list(groups.items()), scheme, static, ignore)
    return config | transforms.config_for(written.rotations)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
