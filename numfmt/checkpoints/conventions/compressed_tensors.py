"""How to read compressed-tensors, which llm-compressor writes and `nfmt quantize` does too."""

import dataclasses
from typing import Any

from numfmt.checkpoints.conventions import roles, transforms
from numfmt.checkpoints.conventions.tool import (
    PLAIN,
    Convention,
    Declared,
    Json,
    Module,
    Tool,
    layout_of,
    left_out,
    matches,
    refuse,
    refuse_unknown,
    setting,
)
from numfmt.checkpoints.layouts.packing import Packing
from numfmt.formats import Format, IntFormat, get_format
from numfmt.formats.registry import E4M3
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.scheme import Block

NAME = "compressed-tensors"
_PACKED = {"codes": "weight_packed", "scale": "weight_scale"}
_EXTRAS = {"zero_point": "weight_zero_point", "groups": "weight_g_idx"}
_ARGUMENTS = """num_bits type symmetric group_size strategy block_structure dynamic actorder
    scale_dtype zp_dtype observer observer_kwargs"""
# `check_storage` reads these in any tool's config.
STORAGE_SETTINGS = "sparsity_config moe_sparsity_config transform_config"


def _as_signed(q: QArray) -> QArray:
    """Gives the same values in signed bytes: packed words hold INT8 plus 128."""
    if q.scheme.element.bits != 8:
        return q
    zero = None if q._zero_point is None else q._zero_point ^ 128
    scheme = get_scheme(q.scheme, element="int8")
    return dataclasses.replace(q, data=q.data ^ 128, _zero_point=zero, scheme=scheme)


_CONVENTIONS = [
    Convention(
        NAME,
        "nvfp4-pack-quantized",
        layout_of("nvfp4", divides=True),
        "U8",
        _PACKED | {"tensor_scale": "weight_global_scale"},
        self_evident=True,
    ),
    Convention(NAME, "mxfp4-pack-quantized", layout_of("mxfp4"), "U8", _PACKED, self_evident=True),
    *(
        Convention(
            NAME,
            "pack-quantized",
            layout_of(
                name,
                Packing("words"),
                element=f"u{name}",
                symmetric=False,
                zero_points=Packing("words", along="outputs"),
            ),
            "I32",
            _PACKED | _EXTRAS | {"shape": "weight_shape"},
            (*_EXTRAS, "shape"),
            converted=_as_signed,
        )
        for name in ("int4", "int8")
    ),
    *(
        Convention(
            NAME,
            "pack-quantized",
            layout_of("int8", symmetric=False),
            "I32",
            _PACKED | {"zero_point": "weight_zero_point", "shape": "weight_shape"},
            ("zero_point",),
            streamed=IntFormat(bits),
        )
        for bits in (2, 3, 5, 6, 7)
    ),
    Convention(
        NAME, "mxfp6-pack-quantized", layout_of("mxfp8"), "U8", _PACKED, streamed=get_format("e2m3")
    ),
    Convention(
        NAME,
        "int-quantized",
        layout_of("int8", symmetric=False),
        "I8",
        PLAIN | _EXTRAS,
        (*_EXTRAS,),
    ),
    Convention(NAME, "float-quantized", layout_of("fp8"), "F8_E4M3", PLAIN),
    Convention(NAME, "mxfp8-quantized", layout_of("mxfp8"), "F8_E4M3", PLAIN),
]


def check_storage(config: Json) -> None:
    refuse(config, "moe_sparsity_config")
    list(transforms.online(config))
    if (stated := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(
            f"the setting sparsity_config has {stated} storage, which is not supported"
        )


def _check(config: Json) -> None:
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise ValueError(f"config_groups names the preset {name}; only full schemes are read")
        refuse_unknown(group, "targets weights input_activations output_activations format")
        if group.get("weights") and (group.get("format") or config.get("format")) == "dense":
            raise ValueError(
                "the setting format='dense' is not supported; save the model compressed, so that "
                "its quantization_status says so"
            )


def _declared(config: Json, module: Module) -> Declared:
    group = _group_of(config, module.name)
    weights = _checked(group["weights"])
    refuse(weights, "dynamic")
    if weights["type"] == "float":
        setting(weights, "symmetric", True)
    needs = ["zero_point"] * (not weights["symmetric"])
    needs += ["groups"] * (str(weights.get("actorder")).lower() in ("group", "dynamic", "true"))
    variant = _variant_of(group.get("format") or config.get("format"), weights, module)
    said = Declared(variant, weights["num_bits"], block_of(weights), tuple(needs))
    if not (inputs := group.get("input_activations")):
        return said
    try:
        inputs = _checked(inputs)
        static = setting(inputs, "dynamic", False, True, "local") is not True
        if static:
            setting(inputs, "symmetric", True)
            setting(inputs, "strategy", "tensor", "tensor_group")
        return said._replace(activations=activation_scheme(inputs), static=static)
    except ValueError as error:
        return said._replace(obstacle=f"in input_activations, {error}")


def _group_of(config: Json, module: str) -> Json:
    """An exact name wins, then patterns in alphabetical order, and then the module's class."""
    kind = "Embedding" if roles.role_of(module) == roles.EMBEDDING else "Linear"

    def fits(target: str, key: str) -> bool:
        if target.startswith("re:"):
            return matches(target.removeprefix("re:"), module, key)
        return target in (module, kind)

    if any(fits(target, "ignore") for target in config.get("ignore") or ()):
        raise left_out("ignore")
    groups = (config.get("config_groups") or {}).values()
    by_target = {target: group for group in groups for target in group["targets"]}
    fitting = [target for target in by_target if fits(target, "targets")]
    fitting.sort(key=lambda target: (target == kind, target != module, target))
    # Files do not give a module's class, so any other that the config names may be its own.
    fitting += [target for target in by_target if target.isidentifier() and target[0].isupper()]
    if not fitting or not by_target[fitting[0]].get("weights"):
        raise left_out("config_groups")
    return by_target[fitting[0]]


def _checked(arguments: Json) -> Json:
    """With the writer's defaults."""
    refuse_unknown(arguments, _ARGUMENTS)
    kind = setting(arguments, "type", "int", "float")
    return {"num_bits": 8, "symmetric": True, **arguments, "type": kind}


def _cache_format(config: Json) -> Format | None:
    for group in (config.get("config_groups") or {}).values():
        refuse(group, "output_activations", *["input_activations"] * (not group.get("weights")))
    scheme = config.get("kv_cache_scheme")
    return static_cache_format(scheme) if scheme else None


def static_cache_format(arguments: Json) -> Format:
    try:
        arguments = _checked(arguments)
        refuse(arguments, "dynamic", "group_size")
        setting(arguments, "symmetric", True)
        setting(arguments, "strategy", "tensor", "attn_head")
        setting(arguments, "num_bits", 8)
    except ValueError as error:
        raise ValueError(f"in kv_cache_scheme, {error}") from error
    return E4M3 if arguments["type"] == "float" else IntFormat(8)


def block_of(arguments: Json) -> Block:
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "group" if size > 0 else "channel"
    strategy: Any = (arguments.get("strategy") or implied).lower()
    if strategy == "block":
        given = arguments["block_structure"]
        rows, columns = map(int, given.split("x") if isinstance(given, str) else given)
        return rows, columns
    blocks: dict[str, Any] = {"group": size, "tensor_group": size, "tensor": "tensor"}
    blocks |= {"token": "channel", "channel": "channel"}
    if strategy not in blocks:
        raise ValueError(f"the strategy {strategy!r} is not supported")
    return blocks[strategy]


def _variant_of(stated: str | None, weights: Json, module: Module) -> str:
    """Formats that differ only in name, and a mix of formats, resolve by what is stored."""
    if stated not in (None, "naive-quantized", "mixed-precision"):
        if (weights["type"] == "int") != (stated in ("int-quantized", "pack-quantized")):
            raise ValueError(f"the format {stated!r} with the type {weights['type']!r} is not read")
        return str(stated)
    if weights["type"] == "int":
        return "pack-quantized" if module.stored("weight_packed") else "int-quantized"
    if weights["num_bits"] == 4:
        return f"{'nv' if module.stored('weight_global_scale') else 'mx'}fp4-pack-quantized"
    if weights["num_bits"] == 6:
        return "mxfp6-pack-quantized"
    return "mxfp8-quantized" if weights.get("scale_dtype") == "torch.uint8" else "float-quantized"


def activation_scheme(arguments: Json) -> Scheme:
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    block, symmetric = block_of(arguments), arguments.get("symmetric", True)
    if kind == "int":
        return get_scheme(
            "int8", element=IntFormat(bits), block=block, symmetric=symmetric, name=f"int{bits}"
        )
    if (kind, bits) not in (("float", 4), ("float", 8)):
        raise ValueError(f"floats with num_bits={bits} are not supported")
    if arguments.get("scale_dtype") == "torch.uint8":
        return get_scheme(f"mxfp{bits}", block=block)
    name = "nvfp4" if bits == 4 else "fp8-tensor" if block == "tensor" else "fp8"
    return get_scheme(name, block=block)


TOOL = Tool(
    NAME,
    _CONVENTIONS,
    _declared,
    """config_groups format ignore kv_cache_scheme quantization_status global_compression_ratio
    version run_compressed dequantize use_optimized_inference""",
    "format and num_bits",
    _check,
    _cache_format,
)
