"""What a checkpoint's config and metadata say about one weight."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numfmt.checkpoints import ct_config, native
from numfmt.checkpoints.conventions import COMPRESSED_TENSORS
from numfmt.checkpoints.faults import blaming
from numfmt.checkpoints.sources import read_json
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import Block

Json = Mapping[str, Any]
# Older exports keep their settings beside config.json.
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class Declared(NamedTuple):
    """None wherever the checkpoint is silent. `needs` lists the optional roles that must be there.

    A `static` activation scheme takes its scale, or its tensor scale, from the checkpoint.
    """

    variant: str | None = None
    bits: int | None = None
    block: Block | None = None
    needs: tuple[str, ...] = ()
    activations: Scheme | None = None
    static: bool = False


def quantization_config(folder: Path, metadata: Mapping[str, str]) -> Json | None:
    """From a file's own metadata, or else from the config files in its folder."""
    if "quantization_config" in metadata:
        with blaming("the quantization_config in the metadata", ValueError):
            return _checked(json.loads(metadata["quantization_config"]))
    if "tensor_names" in metadata:
        return {"quant_method": "torchao"}
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    for key in "quantization_config", "compression_config":
        if config.get(key) is not None:
            return _checked(config[key])
    for name, tool in SIDE_FILES.items():
        if (folder / name).is_file():
            return _checked({"quant_method": tool} | read_json(folder / name))
    return None


def _checked(config: Any) -> Json:
    if not isinstance(config, dict):
        raise ValueError("the quantization_config is not a JSON object")
    config = config | (config.get("quantization") or {})
    tool = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    if not isinstance(tool, str):
        raise ValueError("the quantization_config names no quant_method")
    if config.get("transform_config"):
        raise ValueError("the quantization_config has a transform_config, which is not supported")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("the quantization_config has sparse storage, which is not supported")
    return config | {"quant_method": tool.lower()}


def declared(config: Json | None, metadata: Mapping[str, str], module: str) -> Declared:
    if config is None:
        return Declared()
    try:
        return READERS[config["quant_method"]](config, metadata, module)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"its quantization_config is malformed ({error!r})") from error


def _compressed_tensors(config: Json, _: Json, module: str) -> Declared:
    group = ct_config.group_of(config, module)
    if group is None or not group.get("weights"):
        raise ValueError("it is stored quantized, but the config leaves it out")
    weights, inputs = group["weights"], group.get("input_activations") or {}
    needs = ["zero_point"] * (not weights.get("symmetric", True))
    needs += ["groups"] * (weights.get("actorder") in ("group", "dynamic", True))
    return Declared(
        ct_config.variant_of(config, group),
        weights.get("num_bits", 8),
        ct_config.block_of(weights),
        tuple(needs),
        ct_config.activation_scheme(inputs) if inputs else None,
        bool(inputs) and inputs.get("dynamic") is not True,
    )


def _modelopt(config: Json, _: Json, module: str) -> Declared:
    layer = (config.get("quantized_layers") or {}).get(module) or config
    algorithm = layer["quant_algo"]
    if algorithm == "FP8":
        return Declared(None, 8, "tensor", (), get_scheme("fp8-tensor"), True)
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"the quant_algo {algorithm!r} is not supported; NVFP4 and FP8 are")
    block = layer.get("group_size") or 16
    inputs = get_scheme("nvfp4", block=block) if algorithm == "NVFP4" else None
    return Declared(None, 4, block, (), inputs, inputs is not None)


def _fp8(config: Json, *_: Any) -> Declared:
    tile, static = config.get("weight_block_size"), config.get("activation_scheme") == "static"
    inputs = get_scheme("fp8-tensor") if static else get_scheme("fp8")
    if tile and not static:
        inputs = get_scheme(inputs, block=tile[1])
    return Declared(None, 8, (tile[0], tile[1]) if tile else "tensor", (), inputs, static)


def _group(size: int) -> Block:
    return "channel" if size == -1 else size


def _gptq(config: Json, *_: Any) -> Declared:
    stated = config.get("checkpoint_format") or config.get("format") or "gptq"
    if config.get("is_marlin_format"):
        stated = "marlin"
    variant = {"gptq": "v1", "gptq_v2": "v2"}.get(stated, stated)
    needs = ("groups",) * bool(config.get("desc_act"))
    return Declared(variant, config["bits"], _group(config["group_size"]), needs)


def _awq(config: Json, *_: Any) -> Declared:
    variant = (config.get("version") or config.get("format") or "gemm").lower()
    size = config.get("group_size") or config["q_group_size"]
    return Declared(variant, config.get("bits") or config["w_bit"], _group(size))


def _torchao(_: Json, metadata: Json, module: str) -> Declared:
    if (stated := metadata.get(f"{module}.weight")) is None:
        raise ValueError("the file's metadata does not describe it")
    described = json.loads(stated)
    kind, data = described["_type"], described["_data"]
    variant = data["elem_dtype"]["_data"] if kind == "MXTensor" else kind
    name = "nvfp4" if kind == "NVFP4Tensor" else "mxfp4" if "float4" in variant else "mxfp8"
    needs = ("tensor_scale",) * ("per_tensor_scale" in described.get("_tensor_data_names", ()))
    return Declared(
        variant + " swizzled" * bool(data.get("is_swizzled_scales")),
        block=data.get("block_size") if kind in ("MXTensor", "NVFP4Tensor") else None,
        needs=needs,
        activations=get_scheme(name) if data.get("act_quant_kwargs") else None,
    )


def _bitsandbytes(config: Json, *_: Any) -> Declared:
    kind = "int8" if config.get("load_in_8bit") else config.get("bnb_4bit_quant_type", "nf4")
    if kind != "nf4":
        raise ValueError(f"bitsandbytes {kind} is not supported, only nf4")
    return Declared(needs=("scale_table",) * bool(config.get("bnb_4bit_use_double_quant")))


def _ours(config: Json, *_: Any) -> Declared:
    inputs = config.get("activations")
    return Declared(
        activations=inputs and native.scheme_from_json(inputs), static=bool(config.get("static"))
    )


READERS: dict[str, Callable[..., Declared]] = {
    COMPRESSED_TENSORS: _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp4": lambda *_: Declared(),
    "gptq": _gptq,
    "awq": _awq,
    "torchao": _torchao,
    "bitsandbytes": _bitsandbytes,
    native.TOOL: _ours,
}
