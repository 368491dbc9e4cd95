"""Our own convention.

The metadata key `numfmt` holds JSON: the format's `version`, and under `tensors` an entry for each
value that is not a plain array. An entry has a `kind`, the `parts` that say which stored tensor
holds each of its leaves, and what else that kind needs. Under `dtypes`, a stored tensor of a type
that safetensors lacks has that type's name, and its bytes along one more axis. A file that was
saved from anything but a flat mapping also has a `tree`, which `checkpoints/trees.py` describes.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.conventions import roles
from numfmt.checkpoints.conventions.tool import Declared, Json, Module, Tool
from numfmt.formats import FixedFormat, FloatFormat, IntFormat, PositFormat, TableFormat
from numfmt.lossless import Compressed, decompress
from numfmt.ops.prepared import check_leaves
from numfmt.quant import QArray, Scheme, dequantize, qarray
from numfmt.quant.blocks import scale_shape
from numfmt.quant.storage import spanning
from numfmt.transforms.lora import Adapted, Adapter

NAME = "numfmt"
# 2 added a `span`, offsets, nested scales and the signed rule; 3, a `rotation`; 4, channel scales.
VERSIONS = 1, 2, 3, 4
Tensor = Any  # an array, or one of the `_KINDS`


class _RandomKey(NamedTuple):
    """A typed key of `jax.random`, taken apart."""

    data: jax.Array
    implementation: str


# Files hold the names on the left, so they must stay.
_FORMATS = {
    "float": FloatFormat,
    "int": IntFormat,
    "fixed": FixedFormat,
    "posit": PositFormat,
    "table": TableFormat,
}
_KINDS: dict[str, type] = {
    "quantized": QArray,
    "lossless": Compressed,
    "adapter": Adapter,
    "adapted": Adapted,
    "key": _RandomKey,
}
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
    "adapter": {"a": "a", "b": "b"},
    "adapted": {"base": "base", "adapter": "adapter"},
    "key": {"data": "data"},
}
_STATIC = {
    "quantized": {"order": "_order", "spare": "_spare", "scalar": "_scalar"},
    "lossless": {"layout": "layout", "shape": "_shape", "transposed": "_transposed"},
    "adapter": {"scale": "scale"},
    "adapted": {},
    "key": {"implementation": "implementation"},
}
_STORABLE = {np.dtype(dtype) for dtype in DTYPES.values()}


def flattened(
    tensors: Mapping[str, Tensor], tree: Json | None = None
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Gives the arrays to store, and the metadata that puts them together again."""
    stored = _Stored(tensors)
    entries = {}
    for name, value in tensors.items():
        if name == "__metadata__":
            raise ValueError("safetensors keeps the name __metadata__ for itself")
        if _is_random_key(value):
            value = _RandomKey(jax.random.key_data(value), str(jax.random.key_impl(value)))
        if _kind_of(value) is None:
            stored.add_array(name, value)
        else:
            entries[name] = stored.add_parts(name, value)
    content = {"version": VERSIONS[-1], "tensors": entries, "dtypes": stored.dtypes}
    if tree is not None:
        content["tree"] = tree
    return stored.arrays, {NAME: json.dumps(content, default=lambda number: number.item())}


class _Stored:
    """Collects a file's arrays. The parts of a value get names that are not among the `taken`."""

    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken
        self.arrays: dict[str, np.ndarray] = {}
        self.dtypes: dict[str, str] = {}

    def add_array(self, name: str, value: Tensor) -> None:
        array = np.asarray(value) if hasattr(value, "dtype") or np.isscalar(value) else None
        if array is None or not jax.numpy.isdtype(array.dtype.type, ("numeric", "bool")):
            raise TypeError(
                f"{name} is a {type(value).__name__}; save takes arrays of numbers, QArrays that "
                "are not prepared, lossless arrays and LoRA adapters"
            )
        array = np.asarray(array, array.dtype.type, order="C")
        if array.dtype not in _STORABLE:
            self.dtypes[name] = array.dtype.name
            array = array[..., None].view(np.uint8)
        self.arrays[name] = array

    def add_parts(self, name: str, value: Tensor) -> dict[str, Any]:
        """Gives the value's entry. A part with parts of its own, such as nested scales, has one."""
        kind = _kind_of(value)
        assert kind is not None
        if isinstance(value, QArray | Compressed):
            check_leaves(value)
        parts: dict[str, str] = {}
        entry: dict[str, Any] = {"kind": kind, "parts": parts}
        for part, field in _LEAVES[kind].items():
            leaf = getattr(value, field)
            if _kind_of(leaf) is not None:
                inner = self.add_parts(f"{name}:{part}", leaf)
                parts |= {f"{part}.{key}": place for key, place in inner.pop("parts").items()}
                entry.setdefault("nested", {})[part] = inner
            elif leaf is not None:
                parts[part] = self._unused(f"{name}:{part}")
                self.add_array(parts[part], leaf)
        entry |= {key: getattr(value, field) for key, field in _STATIC[kind].items()}
        if isinstance(value, QArray):
            entry["scheme"] = scheme_to_json(value.scheme)
            if value._span:
                entry["span"] = value._span
            if value.rotation > 1:
                entry["rotation"] = value.rotation
        return entry

    def _unused(self, name: str) -> str:
        while name in self._taken or name in self.arrays:
            name += "_"
        return name


def _kind_of(value: object) -> str | None:
    return next((kind for kind, cls in _KINDS.items() if isinstance(value, cls)), None)


def _is_random_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def description(metadata: Mapping[str, str]) -> Json:
    content = json.loads(metadata[NAME])
    if (version := content.get("version")) not in VERSIONS:
        raise ValueError(
            f"it has format version {version}, and this numfmt reads 1 to {VERSIONS[-1]}"
        )
    return content


def retyped(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.view(getattr(ml_dtypes, dtype, dtype))[..., 0]


def assembled(entry: Json, parts: Mapping[str, np.ndarray]) -> Tensor:
    """Puts a value together from its entry and its stored parts."""
    kind = entry["kind"]
    fields: dict[str, Any] = {field: parts.get(part) for part, field in _LEAVES[kind].items()}
    for key, field in _STATIC[kind].items():
        fields[field] = tuple(entry[key]) if isinstance(entry[key], list) else entry[key]
    if kind == "quantized":
        fields["scheme"] = scheme_from_json(entry["scheme"])
    for part, inner in entry.get("nested", {}).items():
        own = {key.partition(".")[2]: a for key, a in parts.items() if key.startswith(f"{part}.")}
        fields[_LEAVES[kind][part]] = assembled(inner, own)
    if kind == "key":
        return jax.random.wrap_key_data(fields["data"], impl=fields["implementation"])
    tensor = jax.device_put(_KINDS[kind](**fields))
    if not isinstance(tensor, QArray | Compressed):
        return tensor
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
        # Earlier releases refuse a field that they do not know, so it is there only if it is set.
        if content[key] and not content[key].get("flush_to_zero"):
            content[key].pop("flush_to_zero", None)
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
