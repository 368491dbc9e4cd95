"""Other tools' conventions, as a table. A new tool is one file and one line."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numfmt.checkpoints.containers.folder import ReadJson
from numfmt.checkpoints.conventions import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    own,
    torchao,
)
from numfmt.checkpoints.conventions.tool import Declared, Json, Module, Tool, refuse_unknown
from numfmt.checkpoints.faults import blaming, interpreting

TOOLS: dict[str, Tool] = {
    each.TOOL.name: each.TOOL
    for each in [
        modelopt,
        compressed_tensors,
        fp8,
        mxfp4,
        gptq,
        awq,
        torchao,
        bitsandbytes,
        own,
    ]
}
CONVENTIONS = [convention for tool in TOOLS.values() for convention in tool.conventions]
SIDE_FILES = {tool.side_file: tool.name for tool in TOOLS.values() if tool.side_file}
# The suffixes of a static activation scale, and whether each divides.
INPUT_SCALES = {
    "input_scale": False,
    "activation_scale": False,
    "_weight_act_per_tensor_scale": False,
    "input_global_scale": True,
}


def quantization_config(
    folder: Path, metadata: Mapping[str, str], read_json: ReadJson
) -> Json | None:
    """From a file's own metadata, or else from the config files in its folder."""
    if "quantization_config" in metadata:
        with blaming("the quantization_config in the metadata", ValueError):
            return _named(json.loads(metadata["quantization_config"]))
    if "tensor_names" in metadata:
        return {"quant_method": torchao.TOOL.name}
    model = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    text = model.get("text_config") if isinstance(model.get("text_config"), dict) else None
    places = ((c, key) for c in (model, text or {}) for key in ("quantization", "compression"))
    stated = next((c[f"{k}_config"] for c, k in places if c.get(f"{k}_config") is not None), None)
    config = None if stated is None else _named(stated)
    for name, tool in SIDE_FILES.items():
        if (folder / name).is_file():
            side = _named({"quant_method": tool} | read_json(folder / name))
            if config is None or config["quant_method"] == side["quant_method"]:
                return {**side, **(config or {})}  # config.json may hold only some of the settings
    return config


def checked_tool(config: Json) -> Tool:
    if (tool := TOOLS.get(config["quant_method"])) is None:
        known = ", ".join(TOOLS)
        raise ValueError(
            f"the quant_method {config['quant_method']!r} is unknown; these are: {known}"
        )
    with interpreting("its quantization_config"):
        tool.check(config)
        refuse_unknown(
            config, f"quant_method {compressed_tensors.STORAGE_SETTINGS} {tool.settings}"
        )
    return tool


def declared(config: Json | None, module: Module) -> Declared:
    if config is None:
        return Declared()
    try:
        return TOOLS[config["quant_method"]].declared(config, module)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its quantization_config is malformed ({error!r})") from error


def _named(config: Any) -> Json:
    """With the tool's name under `quant_method`, and nested settings moved up."""
    if not isinstance(config, dict):
        raise ValueError("the quantization_config is not a JSON object")
    for key in "quantization", "quantization_config":
        if isinstance(config.get(key), dict):
            config = {k: v for k, v in config.items() if k != key} | config[key]
    tool = config.get("quant_method") or config.get("method")
    tool = tool or (modelopt.TOOL.name if "quant_algo" in config else None)
    if not isinstance(tool, str):
        raise ValueError("the quantization_config names no quant_method")
    compressed_tensors.check_storage(config)  # other tools have borrowed these settings
    return config | {"quant_method": tool.lower()}
