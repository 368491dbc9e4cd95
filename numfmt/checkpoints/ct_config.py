"""Schemes from and to the `quantization_config` of compressed-tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from numfmt.checkpoints.conventions import COMPRESSED_TENSORS
from numfmt.formats import IntFormat
from numfmt.formats.registry import E2M1, E4M3, E8M0
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import Block

Json = Mapping[str, Any]


def group_of(config: Json, module: str) -> Json | None:
    """The config group that covers a linear layer: by name, else by pattern, else by class."""
    if any(_matches(target, module) for target in config.get("ignore") or []):
        return None
    ranked = [
        (0 if target == module else 1 if _matches(target, module) else 2, index, group)
        for index, group in enumerate((config.get("config_groups") or {}).values())
        for target in group["targets"]
        if _matches(target, module) or (target.isidentifier() and target[0].isupper())
    ]
    embeds = "embed" in module
    ranked.sort(key=lambda r: (r[0], embeds != ("Embedding" in r[2]["targets"]), r[1]))
    return ranked[0][2] if ranked else None


def _matches(target: str, module: str) -> bool:
    return bool(re.match(target[3:], module)) if target.startswith("re:") else target == module


def block_of(arguments: Json) -> Block:
    size = arguments.get("group_size")
    implied = "tensor" if size is None else "group" if size > 0 else "channel"
    strategy: Any = arguments.get("strategy") or implied
    if strategy == "block":
        given = arguments["block_structure"]
        rows, columns = map(int, given.split("x") if isinstance(given, str) else given)
        return rows, columns
    blocks: dict[str, Any] = {"group": size, "tensor_group": size, "tensor": "tensor"}
    blocks |= {"token": "channel", "channel": "channel"}
    if strategy not in blocks:
        raise ValueError(f"the strategy {strategy!r} is not supported")
    return blocks[strategy]


def variant_of(config: Json, group: Json) -> str:
    """Formats that differ only in name, and a mix of formats, resolve by the weights' type."""
    stated, weights = group.get("format") or config.get("format"), group["weights"]
    if stated not in (None, "naive-quantized", "mixed-precision"):
        return stated
    if weights.get("type", "int") == "int":
        return "int-quantized"
    return "float-quantized" if weights.get("num_bits", 8) == 8 else str(stated)


def activation_scheme(arguments: Json) -> Scheme:
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    block, symmetric = block_of(arguments), arguments.get("symmetric", True)
    if kind == "int":
        return get_scheme(
            "int8", element=IntFormat(bits), block=block, symmetric=symmetric, name=f"int{bits}"
        )
    if (kind, bits) not in (("float", 4), ("float", 8)):
        raise ValueError(f"{bits}-bit {kind} activations are not supported")
    if arguments.get("scale_dtype") == "torch.uint8":
        return get_scheme(f"mxfp{bits}", block=block)
    name = "nvfp4" if bits == 4 else "fp8-tensor" if block == "tensor" else "fp8"
    return get_scheme(name, block=block)


def variant_for(scheme: Scheme) -> str | None:
    """The format that stores this scheme, if compressed-tensors has one that its clients read."""
    element, block, fmt = scheme.element, scheme.block, scheme.scale_format
    if element == E2M1 and (block, fmt, scheme.two_level) == (16, E4M3, True):
        return "nvfp4-pack-quantized"
    if element == E2M1 and (block, fmt, scheme.two_level) == (32, E8M0, False):
        return "mxfp4-pack-quantized"
    if fmt is None or fmt.bits < 16 or scheme.two_level:
        return None
    variants = {E4M3: "float-quantized", IntFormat(8): "int-quantized"}
    return (variants | {IntFormat(4, signed=False): "pack-quantized"}).get(element)


def has_activations(scheme: Scheme) -> bool:
    if scheme.element.bits not in (4, 8) or isinstance(scheme.block, tuple):
        return False
    return activation_scheme(_arguments(scheme, "token")) == scheme


def config_for(
    groups: Sequence[tuple[Scheme, Sequence[str]]],
    activations: Scheme | None,
    static: bool,
    ignore: Sequence[str],
) -> dict[str, Any]:
    """`groups` pairs each scheme with its modules."""
    variants = [variant_for(scheme) for scheme, _ in groups]
    inputs = activations and _arguments(activations, "token") | {"dynamic": not static}
    if inputs and activations and activations.two_level:
        inputs["dynamic"] = "local"
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": variants[0] if len(set(variants)) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {
                "targets": ["Linear"] if len(groups) == 1 else list(modules),
                "format": variants[index],
                "weights": _arguments(scheme, "channel"),
                "input_activations": inputs,
                "output_activations": None,
            }
            for index, (scheme, modules) in enumerate(groups)
        },
        "ignore": list(ignore),
        "kv_cache_scheme": None,
    }


def _arguments(scheme: Scheme, whole_row: str) -> dict[str, Any]:
    block = scheme.block
    arguments: dict[str, Any] = {
        "type": "int" if isinstance(scheme.element, IntFormat) else "float",
        "num_bits": scheme.element.bits,
        "symmetric": scheme.symmetric,
        "dynamic": False,
        "strategy": whole_row if block == "channel" else block,
        "group_size": None,
    }
    if isinstance(block, tuple):
        arguments |= {"strategy": "block", "block_structure": list(block)}
    elif isinstance(block, int):
        strategy = "tensor_group" if scheme.two_level else "group"
        arguments |= {"strategy": strategy, "group_size": block}
    if scheme.scale_format in (E4M3, E8M0):
        narrow = "torch.uint8" if scheme.scale_format == E8M0 else "torch.float8_e4m3fn"
        arguments["scale_dtype"] = narrow
    return arguments
