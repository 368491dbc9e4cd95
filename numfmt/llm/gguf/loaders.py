"""What llama.cpp's loader accepts for each architecture, as of its build 9222."""

import dataclasses
from collections.abc import Collection

from numfmt.llm.config import Config

_QKV = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
_MLP = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
_NORMS = "input_layernorm", "post_attention_layernorm", "norm"
_GPT = "self_attn.qkv_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj", *_NORMS


@dataclasses.dataclass(frozen=True)
class Loader:
    """The limits of one architecture in llama.cpp.

    Attributes:
      biases: the modules that may have a bias.
      needs_biases: whether each of those must have one.
      rope_factors: the kinds of RoPE scaling for which it reads tensors of factors.
      windows: whether it applies a sliding window.
      any_head_dim: whether the heads together may be wider or narrower than the model.
      ties_head: whether it can take the embedding as the output head.
      reads_head: whether it can take an output head of its own.
      adjacent_pairs: whether its RoPE turns neighbouring values, and not the two halves of a head.
    """

    biases: tuple[str, ...] = _QKV
    needs_biases: bool = False
    rope_factors: tuple[str, ...] = ()
    windows: bool = False
    any_head_dim: bool = True
    ties_head: bool = True
    reads_head: bool = True
    adjacent_pairs: bool = False


LOADERS = {
    "llama": Loader(
        biases=(*_QKV, "self_attn.o_proj", *_MLP),
        rope_factors=("llama3", "longrope"),
        adjacent_pairs=True,
    ),
    "smollm3": Loader(adjacent_pairs=True),
    "qwen2": Loader(any_head_dim=False),
    "qwen3": Loader(),
    "qwen3moe": Loader(),
    "gemma2": Loader(windows=True, reads_head=False),
    "gemma3": Loader(windows=True),
    "phi3": Loader(biases=(), rope_factors=("longrope",), any_head_dim=False),
    "gpt2": Loader(biases=_GPT, needs_biases=True, any_head_dim=False),
    "gptneox": Loader(biases=_GPT, needs_biases=True, any_head_dim=False, ties_head=False),
}


def loader_of(name: str | None) -> Loader:
    """A registered architecture may have a name that is not listed. It gets the widest limits."""
    widest = Loader((*_QKV, *_MLP, *_GPT), rope_factors=("llama3", "longrope"))
    return LOADERS.get(name or "", widest)


def check_loadable(name: str, config: Config, biased: Collection[str]) -> None:
    """Refuse a model that llama.cpp would not load. `biased` names its modules that have a bias."""
    loader, lacks = loader_of(name), []
    for module in biased:
        if module not in loader.biases:
            setting = "mlp_bias" if module.startswith("mlp.") else "attention_bias"
            lacks.append(f"a bias in {module}" + f" ({setting})" * ("." in module))
    if loader.needs_biases and not config.qkv_bias:
        lacks.append("attention with no bias (attention_bias)")
    if config.rope.kind in ("llama3", "longrope") and config.rope.kind not in loader.rope_factors:
        lacks.append(f"the rope_type {config.rope.kind}")
    heads_width = config.head_dim * config.num_attention_heads
    if not loader.any_head_dim and heads_width != config.hidden_size:
        lacks.append(f"a head_dim of {config.head_dim}")
    if not (loader.ties_head if config.tie_word_embeddings else loader.reads_head):
        lacks.append(f"tie_word_embeddings={config.tie_word_embeddings}")
    if lacks:
        raise ValueError(f"llama.cpp's {name} architecture has no place for {lacks[0]}")
