"""What a checkpoint holds beside the tensors that its architecture needs.

Each function takes the tensors that it uses out of `others`.
"""

from typing import Any

import numpy as np
from flax import nnx

from numfmt.checkpoints.conventions import INPUT_SCALES
from numfmt.checkpoints.conventions.tool import Declared
from numfmt.checkpoints.faults import interpreting
from numfmt.checkpoints.reading import Checkpoint
from numfmt.formats import Format
from numfmt.formats.registry import E4M3
from numfmt.llm.layers.block import CacheRounding


def input_rounding(name: str, declared: Declared, others: dict[str, Any]) -> dict[str, Any]:
    """`QuantizedLinear`'s options for one weight."""
    stem, scale = name.removesuffix("weight"), None
    for suffix, divides in INPUT_SCALES.items():
        if (stored := others.pop(stem + suffix, None)) is not None:
            scale = np.asarray(stored, np.float32) ** (-1 if divides else 1)
    if declared.obstacle:
        raise ValueError(f"cannot run {name}: {declared.obstacle}")
    if declared.activations is None:
        return {}
    if declared.static and scale is None:
        raise ValueError(f"{name} has static activations, but the checkpoint has no input scale")
    return {"activations": declared.activations, "input_scale": scale if declared.static else None}


def cache_format(checkpoint: Checkpoint) -> Format | None:
    if checkpoint.tool is None or checkpoint.config is None:
        return None
    with interpreting(checkpoint.source):
        return checkpoint.tool.cache_format(checkpoint.config)


def cache_scales(prefix: str, others: dict[str, Any]) -> list[Any]:
    """The keys' and the values', or None for each."""
    stem = f"{prefix}self_attn."
    both = others.pop(f"{stem}kv_scale", None)
    return [
        others.pop(f"{stem}{x}_scale", others.pop(f"{stem}{x}_proj.{x}_scale", both)) for x in "kv"
    ]


def add_cache_rounding(block: Any, element: Format | None, stored: list[Any]) -> None:
    """As servers do, take scales with no stated format for FP8's, and a missing scale for 1."""
    if element is None and all(each is None for each in stored):
        return
    attention = block.self_attn
    scales = [np.asarray(1 if each is None else each, np.float32).ravel() for each in stored]
    if any(each.size not in (1, attention.groups) or (each <= 0).any() for each in scales):
        raise ValueError("k_scale and v_scale need a positive number, or one a head")
    by_head = np.concatenate([np.broadcast_to(each, attention.groups) for each in scales])
    attention.cache_rounding = nnx.data(CacheRounding(element or E4M3, by_head))


def check_leftovers(source: Any, others: dict[str, Any]) -> None:
    for name, tensor in others.items():
        if not name.endswith("_zero_point") or np.any(tensor):
            raise ValueError(f"{source} has the tensor {name}, for which its config has no place")
