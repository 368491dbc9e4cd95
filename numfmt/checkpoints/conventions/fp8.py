"""`quant_method: "fp8"`, as transformers, DeepSeek and AutoFP8 write it."""

import math
from typing import Any

from numfmt.checkpoints.conventions.tool import (
    PLAIN,
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    check_converted,
    layout_of,
    setting,
)
from numfmt.formats import Format
from numfmt.formats.registry import E4M3
from numfmt.quant import get_scheme


def _check(config: Json) -> None:
    setting(config, "fmt", "e4m3")
    for key in "expert_dtype", "store_dtype":
        setting(config, key, "fp8")


def _declared(config: Json, module: Module) -> Declared:
    check_converted(config, module.name, ["modules_to_not_convert", "ignored_layers"])
    tiles = module.stored("weight_scale_inv")
    usual = (128, 128) if tiles and math.prod(tiles.shape) > 1 else None
    tile: Any = config.get("weight_block_size", usual)
    static = setting(config, "activation_scheme", "dynamic", "static") == "static"
    inputs = get_scheme("fp8-tensor" if static else "fp8")
    if tile and not static:
        inputs = get_scheme(inputs, block=tile[1])
    if setting(config, "scale_fmt", "float", "ue8m0") == "ue8m0" and not static:
        inputs = get_scheme(inputs, scale_format="e8m0", scale="ceil")
    block: Any = (tile[0], tile[1]) if tile else "tensor"
    return Declared(None, 8, block, (), None if config.get("dequantize") else inputs, static)


def _cache_format(config: Json) -> Format | None:
    return setting(config, "kv_cache_scheme", None, "static") and E4M3


TOOL = Tool(
    "fp8",
    [
        Convention("fp8", None, layout, "F8_E4M3", PLAIN | {"scale": scale}, self_evident=evident)
        for layout, scale, evident in [
            (layout_of("fp8-block"), "weight_scale_inv", True),
            (layout_of("fp8-tensor"), "weight_scale", False),
        ]
    ],
    _declared,
    """activation_scheme weight_block_size scale_fmt fmt expert_dtype store_dtype dequantize
    kv_cache_scheme modules_to_not_convert ignored_layers modules_to_convert""",
    check=_check,
    cache_format=_cache_format,
)
