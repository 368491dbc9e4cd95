"""Qwen2, Qwen3 and Qwen3-MoE."""

from numfmt.llm.config import Config, Experts
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.settings import (
    Json,
    biases,
    common,
    renamed,
    size,
    windows,
)


def _qwen(given: Json, first_sliding: int) -> Config:
    config = common({"max_position_embeddings": 32768, **given})
    sliding = [layer >= first_sliding for layer in range(config.num_hidden_layers)]
    return (
        config.but(windows=windows(given, sliding)) if given.get("use_sliding_window") else config
    )


def _qwen2(given: Json) -> Config:
    return _qwen(given, given.get("max_window_layers", 28)).but(qkv_bias=True)


def _qwen3(given: Json) -> Config:
    config = _qwen({"head_dim": 128, **given}, given.get("max_window_layers", 28))
    return config.but(qk_norm=True, **biases(given))


def _qwen3_moe(given: Json) -> Config:
    config, step = _qwen(given, 0), given.get("decoder_sparse_step", 1)
    given, layers = renamed(given, num_experts="num_local_experts"), range(config.num_hidden_layers)
    dense = tuple(i for i in layers if (i + 1) % step or i in (given.get("mlp_only_layers") or ()))
    sizes = (
        size(given, "num_experts", 128),
        size(given, "num_experts_per_tok", 8),
        size(given, "moe_intermediate_size", 768),
    )
    experts = Experts(*sizes, bool(given.get("norm_topk_prob")), dense)
    return config.but(qk_norm=True, experts=experts, **biases(given))


QWEN2 = Architecture("qwen2", _qwen2, gguf="qwen2")
QWEN3 = Architecture("qwen3", _qwen3, gguf="qwen3")
QWEN3_MOE = Architecture(
    "qwen3_moe",
    _qwen3_moe,
    {f"mlp.experts.{x}_proj": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
    gguf="qwen3moe",
)
