"""torchao's NVFP4 and MX tensors, each of which the file's metadata describes."""

import json
from typing import Any

from numfmt.checkpoints.conventions.tool import (
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    layout_of,
)
from numfmt.quant import get_scheme

_PARTS = {"codes": "_weight_qdata", "scale": "_weight_scale"}
_MX = {
    "float4_e2m1fn_x2": ("mxfp4", "e2m1", "U8"),
    "float8_e4m3fn": ("mxfp8", "e4m3", "F8_E4M3"),
    "float8_e5m2": ("mxfp8", "e5m2", "F8_E5M2"),
}
_SCALE_RULES = {"FLOOR": "absmax", "RCEIL": "ceil"}


def _plain(value: Any) -> Any:
    """Without the wrappers that name each object's class."""
    if not isinstance(value, dict):
        return value
    return _plain(value["_data"]) if "_data" in value else {k: _plain(v) for k, v in value.items()}


def _declared(_: Json, module: Module) -> Declared:
    if (stated := module.metadata.get(f"{module.name}.weight")) is None:
        raise ValueError("the file's metadata does not describe it")
    described = json.loads(stated)
    kind, data = described["_type"], _plain(described)
    variant = data["elem_dtype"] if kind == "MXTensor" else kind
    weight = Declared(
        variant + " swizzled" * bool(data.get("is_swizzled_scales")),
        block=data.get("block_size") if kind in ("MXTensor", "NVFP4Tensor") else None,
        needs=("tensor_scale",) * ("per_tensor_scale" in described.get("_tensor_data_names", ())),
    )
    if not (inputs := data.get("act_quant_kwargs")):
        return weight
    if kind != "MXTensor":
        dynamic = bool(inputs.get("use_dynamic_per_tensor_scale"))
        static = not dynamic and module.stored("_weight_act_per_tensor_scale") is not None
        scheme = get_scheme(
            "nvfp4", block=inputs.get("block_size", 16), two_level=dynamic or static
        )
        return weight._replace(activations=scheme, static=static)
    element, mode = inputs.get("elem_dtype", "float8_e4m3fn"), inputs.get("scaling_mode", "FLOOR")
    if element not in _MX or mode not in _SCALE_RULES:
        return weight._replace(obstacle=f"act_quant_kwargs has {element} with scaling_mode={mode}")
    fields = {"block": inputs.get("block_size", 32), "scale": _SCALE_RULES[mode]}
    return weight._replace(
        activations=get_scheme(_MX[element][0], element=_MX[element][1], **fields)
    )


def _conventions(suffix: str, scales: str) -> list[Convention]:
    nvfp4 = Convention(
        "torchao",
        f"NVFP4Tensor{suffix}",
        layout_of("nvfp4", scales=scales),
        "U8",
        _PARTS | {"tensor_scale": "_weight_per_tensor_scale"},
        ("tensor_scale",),
    )
    return [nvfp4] + [
        Convention(
            "torchao",
            name + suffix,
            layout_of(scheme, element=element, scales=scales),
            dtype,
            _PARTS,
        )
        for name, (scheme, element, dtype) in _MX.items()
    ]


TOOL = Tool(
    "torchao",
    _conventions("", "separate") + _conventions(" swizzled", "swizzled"),
    _declared,
    "quant_type quant_type_kwargs modules_to_not_convert include_input_output_embeddings "
    "untie_embedding_weights",
    "quant_type",
)
