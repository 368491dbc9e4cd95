"""A decoder's tensors as llama.cpp names and orders them, and back."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from numfmt.checkpoints.finite import check_finite
from numfmt.checkpoints.reading import Checkpoint
from numfmt.llm.config import Config
from numfmt.llm.files import extras
from numfmt.llm.files.naming import block_number
from numfmt.llm.files.reading import Part
from numfmt.llm.gguf.loaders import loader_of
from numfmt.llm.gguf.metadata import FACTORS, LONG, SHORT
from numfmt.llm.models import ARCHITECTURES

_OUTSIDE_BLOCKS = "embed_tokens", "embed_positions", "norm", "lm_head"
_IN_A_BLOCK = (
    *("input_layernorm", "post_attention_layernorm", "attention_output_norm", "mlp_output_norm"),
    *(f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv", "o")),
    *("self_attn.q_norm", "self_attn.k_norm", "mlp.gate_up_proj", "mlp.gate"),
    *(f"{mlp}.{x}_proj" for mlp in ("mlp", "mlp.experts") for x in ("gate", "up", "down")),
)
# A decoder's modules have transformers' names, and these families have all of them between them.
_FAMILIES = "LLAMA", "QWEN3MOE", "GPT2"
# transformers' names for these two mean other norms in other families, so ours differ.
_OUTPUT_NORMS = {"attention_output_norm": "ATTN_POST_NORM", "mlp_output_norm": "FFN_POST_NORM"}


def own_names(of_a_block: bool) -> list[str]:
    """Lists a decoder's tensors that GGUF has a place for, in a block or outside the blocks."""
    modules = _IN_A_BLOCK if of_a_block else _OUTSIDE_BLOCKS
    return [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]


def stored_name(block: int | None, name: str) -> str:
    """Gives llama.cpp's name for a tensor of this block, or with None, of no block."""
    module, _, kind = name.rpartition(".")
    return f"{_name_pattern(module).format(bid=block)}.{kind}"


@functools.cache
def _name_pattern(module: str) -> str:
    """Asks the `gguf` package for a module's name, which has `{bid}` for its block's number."""
    import gguf

    if module in _OUTPUT_NORMS:
        return gguf.TENSOR_NAMES[gguf.MODEL_TENSOR[_OUTPUT_NORMS[module]]]
    if module in _OUTSIDE_BLOCKS:
        path = module if module == "lm_head" else f"model.{module}"
    else:
        path = f"model.layers.0.{module}"
    for family in _FAMILIES:
        role = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family], n_blocks=1).get_type(path)
        if role is not None:
            return gguf.TENSOR_NAMES[role]
    raise ValueError(f"GGUF has no place for the module {module}")


def converted(config: Config, name: str, tensor: Any, to_file: bool) -> Any:
    module, rows = name.rpartition(".")[0], np.arange(tensor.shape[0])
    if config.norm == "rms+1" and module.endswith("norm"):
        return np.asarray(tensor, np.float32) + (1 if to_file else -1)
    if module == "self_attn.qkv_proj" and config.fused_qkv == "by_head":
        order = rows.reshape(-1, 3, config.head_dim).swapaxes(0, 1).ravel()
    elif (
        module in ("self_attn.q_proj", "self_attn.k_proj")
        and loader_of(ARCHITECTURES[config.model_type].gguf).adjacent_pairs
    ):
        order = rows.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
    else:
        return tensor
    return tensor[order if to_file else np.argsort(order)]


class Reader:
    """Reads a GGUF file's tensors, as `files.reading.Reader` reads a folder's."""

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        self.checkpoint, self.config, self.found = checkpoint, config, dict[Any, dict[str, Any]]()

    def read(self, blocks: Any) -> None:
        def wanted(name: str) -> bool:
            return self._block_of(name) in blocks and name not in (FACTORS, SHORT, LONG)

        for name, tensor in self.checkpoint.tensors(wanted):
            check_finite(name, tensor)
            self.found.setdefault(self._block_of(name), {})[name] = tensor

    def part(self, block: int | None, shapes: Mapping[str, tuple], layers: list[str]) -> Part:
        found, tensors = self.found.pop(block, {}), {}
        for name in dict.fromkeys([*shapes, *(f"{layer}.bias" for layer in layers)]):
            tensor = found.pop(stored := stored_name(block, name), None)
            if name in shapes and getattr(tensor, "shape", None) != shapes[name]:
                raise ValueError(f"{self.checkpoint.source} lacks {stored} of shape {shapes[name]}")
            if tensor is not None:
                tensors[name] = converted(self.config, name, tensor, to_file=False)
        extras.check_leftovers(self.checkpoint.source, found)
        return Part(tensors, {}, [])

    def _block_of(self, name: str) -> int | None:
        return block_number(name, "blk", self.config)
