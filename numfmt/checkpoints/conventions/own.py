"""Our own convention.

The metadata key `numfmt` holds JSON: the format's `version`, and under `tensors` an entry for each
value that is not a plain array. An entry has a `kind`, the `parts` that say which stored tensor
holds each of its leaves, and what else that kind needs. Under `dtypes`, a stored tensor of a type
that safetensors lacks has that type's name, and its bytes along one more axis.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from numfmt.checkpoints.containers.atomic import atomically
from numfmt.checkpoints.containers.safetensors_file import DTYPES, write
from numfmt.checkpoints.conventions import roles
from numfmt.checkpoints.conventions.tool import Declared, Json, Module, Tool
from numfmt.formats import FloatFormat, IntFormat, TableFormat
from numfmt.lossless import Compressed, decompress
from numfmt.ops.prepared import check_leaves
from numfmt.quant import QArray, Scheme, dequantize, qarray
from numfmt.quant.blocks import scale_shape
from numfmt.quant.storage import spanning

NAME = "numfmt"
# 2 added a `span`, offsets, nested scales and the signed rule; 3, a `rotation`; 4, channel scales.
VERSIONS = 1, 2, 3, 4
Tensor = Any  # an array, a `QArray` or a `Compressed`

# Files hold the names on the left, so they must stay.
_FORMATS = {"float": FloatFormat, "int": IntFormat, "table": TableFormat}
_KINDS = {"quantized": QArray, "lossless": Compressed}
_LEAVES = {
    "quantized": {
        "codes": "data",
        "scale": "_scale",
        "zero_point": "_zero_point",
        "tensor_scale": "tensor_scale",
        "permutation": "permutation",
        "offset": "_offset",
        "channel_scale": "channel_scale",
    },
    "lossless": {
        name: f"_{name}"
        for name in ("base", "plain", "codes", "lengths", "stream", "positions", "values")
    },
}
_STATIC = {
    "quantized": {"order": "_order", "spare": "_spare", "scalar": "_scalar"},
    "lossless": {"layout": "layout", "shape": "_shape", "transposed": "_transposed"},
}
_STORABLE = {np.dtype(dtype) for dtype in DTYPES.values()}


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, Tensor], *, force: bool = False
) -> None:
    """Store arrays, `QArray`s and lossless arrays in a safetensors file, for `load`.

    The file appears whole or not at all, and replaces another only with `force`.

    Raises:
      FileExistsError: if the file exists and `force` is not set.
      TypeError: for a value that is no tensor, such as a prepared weight.
    """
    arrays, metadata = flattened(tensors)
    with atomically(Path(path), folder=False, force=force) as draft:
        write(draft, arrays, metadata)


def flattened(tensors: Mapping[str, Tensor]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors to store, and the metadata that puts them together again."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save takes a mapping of names to tensors, not {type(tensors).__name__}")
    arrays: dict[str, np.ndarray] = {}
    described, dtypes = {}, {}

    def put(name: str, value: Any) -> str:
        array = np.asarray(value) if hasattr(value, "dtype") or np.isscalar(value) else None
        if array is None or not jax.numpy.isdtype(array.dtype.type, ("numeric", "bool")):
            raise TypeError(
                f"{name} is a {type(value).__name__}; save takes arrays of numbers, QArrays that "
                "are not prepared and lossless arrays, in a flat mapping"
            )
        array = np.asarray(array, array.dtype.type, order="C")
        if array.dtype not in _STORABLE:
            dtypes[name], array = array.dtype.name, array[..., None].view(np.uint8)
        arrays[name] = array
        return name

    def unused(name: str) -> str:
        return unused(name + "_") if name in tensors or name in arrays else name

    def entry_for(name: str, value: Any) -> dict[str, Any]:
        """Nested scales have entries of their own, and their parts are among the tensor's."""
        check_leaves(value)
        kind = next(kind for kind, cls in _KINDS.items() if isinstance(value, cls))
        entry: dict[str, Any] = {"kind": kind, "parts": {}}
        for part, field in _LEAVES[kind].items():
            if isinstance(leaf := getattr(value, field), QArray):
                inner = entry.setdefault("nested", {})[part] = entry_for(f"{name}:{part}", leaf)
                entry["parts"] |= {f"{part}.{key}": at for key, at in inner.pop("parts").items()}
            elif leaf is not None:
                entry["parts"][part] = put(unused(f"{name}:{part}"), leaf)
        entry |= {key: getattr(value, field) for key, field in _STATIC[kind].items()}
        if kind == "quantized":
            entry["scheme"] = scheme_to_json(value.scheme)
            entry |= {"span": value._span} if value._span else {}
            entry |= {"rotation": value.rotation} if value.rotation > 1 else {}
        return entry

    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"a tensor's name is a string other than __metadata__, not {name!r}")
        if isinstance(value, QArray | Compressed):
            described[name] = entry_for(name, value)
        else:
            put(name, value)
    content = {"version": VERSIONS[-1], "tensors": described, "dtypes": dtypes}
    return arrays, {NAME: json.dumps(content, default=int)}


def description(metadata: Mapping[str, str]) -> Json:
    content = json.loads(metadata[NAME])
    if (version := content.get("version")) not in VERSIONS:
        raise ValueError(
            f"it has format version {version}, and this numfmt reads 1 to {VERSIONS[-1]}"
        )
    return content


def retyped(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.view(getattr(ml_dtypes, dtype, dtype))[..., 0]


def assembled(entry: Json, parts: Mapping[str, np.ndarray]) -> QArray | Compressed:
    kind = entry["kind"]
    fields: dict[str, Any] = {field: parts.get(part) for part, field in _LEAVES[kind].items()}
    for key, field in _STATIC[kind].items():
        fields[field] = tuple(entry[key]) if isinstance(entry[key], list) else entry[key]
    if kind == "quantized":
        fields["scheme"] = scheme_from_json(entry["scheme"])
    for part, inner in entry.get("nested", {}).items():
        own = {key.partition(".")[2]: a for key, a in parts.items() if key.startswith(f"{part}.")}
        fields[_LEAVES[kind][part]] = assembled(inner, own)
    tensor = jax.device_put(_KINDS[kind](**fields))
    if isinstance(tensor, QArray):
        _check_scales(tensor)
        tensor = qarray.with_rotation(tensor, entry.get("rotation", 1))
        tensor = spanning(tensor, entry.get("span", ()))
    if jax.eval_shape(dequantize if kind == "quantized" else decompress, tensor).shape != (
        tensor.shape
    ):
        raise ValueError("its parts contradict its shape")
    return tensor


def _check_scales(q: QArray) -> None:
    if (q.tensor_scale is not None) != q.scheme.two_level:
        raise ValueError("its tensor scale contradicts its scheme")
    if q._scale is None:
        return
    shape = (*q.data.shape[:-1], q.shape[q.axis] if q.ndim else 1)
    blocks = scale_shape(q.scheme.block, shape)
    stacked = (*shape[:-1], blocks[-1])  # each tensor of a stack has its own scales
    if any(n not in sizes for n, *sizes in zip(q._scale.shape, blocks, stacked, strict=True)):
        raise ValueError(f"its scales have shape {q._scale.shape}, but its scheme needs {blocks}")


def scheme_to_json(scheme: Scheme) -> dict[str, Any]:
    """In full, so that a file does not depend on what a scheme's name means later."""
    content = dataclasses.asdict(scheme)
    for key in "element", "scale_format":
        for kind, cls in _FORMATS.items():
            if isinstance(getattr(scheme, key), cls):
                content[key]["kind"] = kind
    content["nested"] = scheme.nested and scheme_to_json(scheme.nested)
    return {
        key: value for key, value in content.items() if value or key not in ("offsets", "nested")
    }


def scheme_from_json(content: Json) -> Scheme:
    fields = dict(content)
    for key in "element", "scale_format":
        if fields[key] is not None:
            given = dict(fields[key])
            fields[key] = _FORMATS[given.pop("kind")](**given)
    fields["nested"] = fields.get("nested") and scheme_from_json(fields["nested"])
    return Scheme(**fields)


def config_for(activations: Scheme | None, static: bool) -> dict[str, Any]:
    """Gives a `quantization_config` with no `quant_method`, which makes transformers raise.

    Under a `quant_method` that it does not know, transformers loads random weights. Folders that
    have `quant_method` in place of `method` are read too.
    """
    described = activations and scheme_to_json(activations)
    return {"method": NAME, "activations": described, "static": static}


def _declared(config: Json, module: Module) -> Declared:
    inputs = config.get("activations")
    if not inputs or roles.role_of(module.name) in (roles.EMBEDDING, roles.HEAD):
        return Declared()  # only the blocks' layers are calibrated for rounded inputs
    return Declared(activations=scheme_from_json(inputs), static=bool(config.get("static")))


TOOL = Tool(NAME, [], _declared, "method activations static")
