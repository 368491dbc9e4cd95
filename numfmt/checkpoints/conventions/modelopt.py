"""NVIDIA's ModelOpt."""

import fnmatch

from numfmt.checkpoints.conventions import compressed_tensors
from numfmt.checkpoints.conventions.tool import (
    PLAIN,
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    layout_of,
    left_out,
    refuse,
    refuse_unknown,
    setting,
)
from numfmt.formats import Format
from numfmt.formats.registry import E4M3
from numfmt.quant import get_scheme


def _declared(config: Json, module: Module) -> Declared:
    for key in "exclude_modules", "ignore":
        if any(fnmatch.fnmatchcase(module.name, each) for each in config.get(key) or ()):
            raise left_out(key)
    layer = (config.get("quantized_layers") or {}).get(module.name) or config
    if layer.get("quant_algo") == "MIXED_PRECISION":
        raise left_out("quantized_layers")
    refuse(layer, "pre_quant_scale", "has_zero_point", "lora_rank")
    if layer is not config:
        refuse_unknown(layer, "quant_algo group_size")
    algorithm = layer["quant_algo"]
    if algorithm == "FP8":
        return Declared(None, 8, "tensor", (), get_scheme("fp8-tensor"), True)
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"the quant_algo {algorithm!r} is not supported; NVFP4 and FP8 are")
    groups = (config.get("config_groups") or {}).values() if layer is config else ()
    sizes = (each.get("group_size") for each in (layer, *(group["weights"] for group in groups)))
    block = next(filter(None, sizes), 16)
    inputs = get_scheme("nvfp4", block=block) if algorithm == "NVFP4" else None
    return Declared(None, 4, block, (), inputs, inputs is not None)


def _cache_format(config: Json) -> Format | None:
    refuse(config, "kv_cache_quantized_layers")
    named = setting(config, "kv_cache_quant_algo", None, "none", "fp8")
    if isinstance(config.get("kv_cache_scheme"), dict):
        return compressed_tensors.static_cache_format(config["kv_cache_scheme"])
    return E4M3 if "fp8" in (named, setting(config, "kv_cache_scheme", None, "fp8")) else None


TOOL = Tool(
    "modelopt",
    [
        Convention(
            "modelopt",
            None,
            layout_of("nvfp4"),
            "U8",
            PLAIN | {"tensor_scale": "weight_scale_2"},
            self_evident=True,
        ),
        Convention("modelopt", None, layout_of("fp8-tensor"), "F8_E4M3", PLAIN),
    ],
    _declared,
    """quant_algo group_size quantized_layers config_groups exclude_modules ignore producer
    pre_quant_scale has_zero_point lora_rank kv_cache_quant_algo kv_cache_scheme
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported""",
    "quant_algo",
    cache_format=_cache_format,
    side_file="hf_quant_config.json",
)
