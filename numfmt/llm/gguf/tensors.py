"""A decoder's tensors as llama.cpp names and orders them, and back."""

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

_NAMES = {
    "embed_tokens": "token_embd",
    "embed_positions": "position_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    "attention_output_norm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    "mlp_output_norm": "post_ffw_norm",
}


def own_names(of_a_block: bool) -> list[str]:
    modules = [*_NAMES][4:] if of_a_block else [*_NAMES][:4]
    return [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]


def stored_name(block: int | None, name: str) -> str:
    module, _, kind = name.rpartition(".")
    return ("" if block is None else f"blk.{block}.") + f"{_NAMES[module]}.{kind}"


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
    """As `reading.Reader`."""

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
