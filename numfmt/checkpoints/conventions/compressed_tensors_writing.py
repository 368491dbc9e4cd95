"""The tensors and the config of a folder in the compressed-tensors convention."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from numfmt.checkpoints.containers.safetensors_file import DTYPES
from numfmt.checkpoints.conventions import bit_streams, roles
from numfmt.checkpoints.conventions.compressed_tensors import NAME, TOOL, activation_scheme
from numfmt.checkpoints.layouts.buffers import to_buffers
from numfmt.formats import IntFormat
from numfmt.formats.registry import BF16, E4M3, E8M0, FP16, FP32
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.qarray import with_rotation
from numfmt.quant.scheme import without_rule

PACKED_INTEGERS, PLAIN_INTEGERS = "pack-quantized", "int-quantized"
# transformers raises on a status that it does not know. vLLM and numfmt never read the status.
NOT_FOR_TRANSFORMERS = "compressed, but transformers would misread it"
_FIXED_VARIANTS = {
    get_scheme("nvfp4"): "nvfp4-pack-quantized",
    get_scheme("mxfp4"): "mxfp4-pack-quantized",
    get_scheme("mxfp6"): "mxfp6-pack-quantized",
    get_scheme("mxfp8"): "mxfp8-quantized",
}


def variant_for(scheme: Scheme, activations: Scheme | None) -> str | None:
    """Names the format that stores this scheme, or gives None if compressed-tensors has none."""
    if variant := _FIXED_VARIANTS.get(without_rule(scheme)):
        return variant
    has_wide_scales = scheme.scale_format in (FP32, BF16, FP16)
    if not has_wide_scales or scheme.two_level or scheme.offsets or scheme.nested:
        return None
    if scheme.element == E4M3:
        return "float-quantized"
    if not isinstance(scheme.element, IntFormat) or scheme.element.bits > 8:
        return None
    by_row = scheme.block == "channel" or isinstance(scheme.block, int)
    if not scheme.symmetric and not by_row:  # it packs zero points only for those blocks
        return None
    return PLAIN_INTEGERS if _is_w8a8(scheme, activations) else PACKED_INTEGERS


def _is_w8a8(scheme: Scheme, activations: Scheme | None) -> bool:
    """vLLM runs its INT8 kernel on any `int-quantized` layer, whatever the activations' type."""
    if activations is None or not scheme.symmetric:
        return False
    pair = scheme, activations
    return all(s.element == IntFormat(8) and s.block in ("channel", "tensor") for s in pair)


def has_activations(scheme: Scheme) -> bool:
    """Says whether a config can state this scheme for the layers' inputs."""
    if scheme.element.bits not in (4, 8) or isinstance(scheme.block, tuple):
        return False
    return activation_scheme(_arguments(scheme, "token")) == scheme


def stored_parts(module: str, q: QArray, activations: Scheme | None) -> dict[str, Any]:
    """Gives the tensors that hold one weight, by their names."""
    variant, bits = variant_for(q.scheme, activations), q.scheme.element.bits
    convention = next(c for c in TOOL.conventions if (c.variant, c.bits) == (variant, bits))
    if variant == PACKED_INTEGERS or convention.streamed:
        buffers = bit_streams.to_parts(q)
    else:
        codes = with_rotation(q, 1)  # the config's transforms hold the rotation
        buffers = to_buffers(dataclasses.replace(convention.layout, scheme=q.scheme), codes)
        buffers["codes"] = buffers["codes"].view(DTYPES[convention.dtype])
    if q.scheme.scale_format == E8M0:
        buffers["scale"] = buffers["scale"].view(np.uint8)
    if q.scheme.block == "tensor":
        buffers["scale"] = buffers["scale"].reshape(1)
    if "shape" in convention.parts:
        buffers["shape"] = np.array(q.shape, np.int64)
    return {f"{module}.{convention.parts[role]}": buffer for role, buffer in buffers.items()}


def config_for(
    schemes: Mapping[str, Scheme],
    dense_modules: Collection[str],
    activations: Scheme | None,
    static: bool,
    for_transformers: bool,
) -> dict[str, Any]:
    """Gives the `quantization_config`. `schemes` is by module."""
    groups: dict[Scheme, list[str]] = {}
    # transformers reads every expert by the first group, so the experts' group comes first.
    for module in sorted(schemes, key=lambda module: not roles.is_expert(module)):
        groups.setdefault(schemes[module], []).append(module)
    variants = {scheme: variant_for(scheme, activations) for scheme in groups}
    formats = {*variants.values()}
    inputs = activations and _arguments(activations, "token") | {"dynamic": not static}
    if inputs and activations and activations.two_level:
        inputs["dynamic"] = "local"
    return {
        "quant_method": NAME,
        "quantization_status": "compressed" if for_transformers else NOT_FOR_TRANSFORMERS,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {
                "targets": ["Linear"] if len(groups) == 1 else modules,
                "format": variants[scheme],
                "weights": _arguments(scheme, "channel"),
                "input_activations": inputs,
                "output_activations": None,
            }
            for index, (scheme, modules) in enumerate(groups.items())
        },
        "ignore": _ignored(dense_modules, schemes),
        "kv_cache_scheme": None,
    }


def _ignored(dense_modules: Collection[str], quantized: Collection[str]) -> list[str]:
    """Names the dense layers, so that a loader finds them under its own names for them too.

    Loaders rename modules, mostly at the start of their paths. A dense layer that this list then
    missed would be taken for a quantized one, and transformers would fill it with random weights.
    """
    # A tied head is a linear layer that the files do not hold.
    names = sorted({*dense_modules, "lm_head"} - {*quantized})
    patterns = [roles.PATTERNS[roles.HEAD], roles.PATTERNS[roles.ROUTER]]
    if not any(map(roles.is_in_tower, quantized)):
        patterns.append(roles.TOWER_PATTERN)
    taken = {ending for module in quantized for ending in _endings(module)}
    for module in names:
        is_covered = any(re.fullmatch(pattern, module) for pattern in patterns)
        if not is_covered and roles.role_of(module) is None:
            ending = next((each for each in _endings(module) if each not in taken), None)
            patterns += [rf"(.*\.)?{re.escape(ending)}"] if ending else []
    return names + [f"re:(?:{pattern})$" for pattern in patterns]


def _endings(module: str) -> list[str]:
    """Gives the ends of a module's path, from its last name to the whole."""
    names = module.split(".")
    return [".".join(names[start:]) for start in reversed(range(len(names)))]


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
