"""AWQ, as AutoAWQ, GPTQModel and transformers write it."""

import dataclasses

from numfmt.checkpoints.conventions import gptq
from numfmt.checkpoints.conventions.tool import (
    WORDS_ACROSS_OUTPUTS,
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    check_converted,
    layout_of,
)

_INTERLEAVED = dataclasses.replace(WORDS_ACROSS_OUTPUTS, kind="interleaved")
_LAYOUT = layout_of("int4", _INTERLEAVED, scales="transposed", zero_points=_INTERLEAVED)


def _declared(config: Json, module: Module) -> Declared:
    config = gptq.for_module(config, module.name)
    check_converted(config, module.name, ["modules_to_not_convert"])
    variant = (config.get("version") or config.get("format") or "gemm").lower()
    needs = ("zero_point",) * bool(config.get("zero_point", True))
    variant = "llm-awq" if config.get("backend") == "llm-awq" else variant
    return Declared(variant, *gptq.bits_and_block(config), needs)


TOOL = Tool(
    "awq",
    [Convention("awq", "gemm", _LAYOUT, "I32", gptq.PARTS, ("zero_point",))],
    _declared,
    gptq.SETTINGS + "zero_point modules_to_not_convert do_fuse fuse_max_seq_len modules_to_fuse",
    "bits, version and backend",
    gptq.check,
    side_file="quant_config.json",
)
