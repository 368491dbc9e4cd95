"""bitsandbytes' NF4, with plain or nested scales."""

from numfmt.checkpoints.conventions.tool import (
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    check_converted,
    layout_of,
    refuse,
    setting,
)
from numfmt.checkpoints.layouts.packing import Packing

_PARTS = {"codes": "weight", "scale": "weight.absmax", "table": "weight.quant_map"}
STATE = ".quant_state.bitsandbytes__nf4"  # after a weight's name
_PARTS |= {"state": f"weight{STATE}"}
# Sharded training gives the packed bytes the type of the other parameters.
_STORAGE_TYPES = "uint8", "int8", "bfloat16", "float16", "float32", "float64"
_NESTED = {"scale_table": "weight.nested_quant_map", "scale_scale": "weight.nested_absmax"}


def _check(config: Json) -> None:
    refuse(config, "load_in_8bit", "_load_in_8bit")
    setting(config, "bnb_4bit_quant_type", "nf4")
    setting(config, "bnb_4bit_quant_storage", *_STORAGE_TYPES)


def _declared(config: Json, module: Module) -> Declared:
    check_converted(config, module.name, ["llm_int8_skip_modules"])
    return Declared(needs=("scale_table",) * bool(config.get("bnb_4bit_use_double_quant")))


TOOL = Tool(
    "bitsandbytes",
    [
        Convention(
            "bitsandbytes",
            None,
            layout_of("nf4", Packing(high_first=True), nested=nested),
            "U8",
            _PARTS | (_NESTED if nested else {}),
            self_evident=True,
            flat=True,
        )
        for nested in (True, False)
    ],
    _declared,
    """load_in_4bit _load_in_4bit load_in_8bit _load_in_8bit bnb_4bit_quant_type
    bnb_4bit_use_double_quant bnb_4bit_quant_storage bnb_4bit_compute_dtype llm_int8_skip_modules
    llm_int8_threshold llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight""",
    "bnb_4bit_quant_type",
    _check,
)
