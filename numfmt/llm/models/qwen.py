"""Qwen2, Qwen3 and Qwen3-MoE."""

from numfmt.llm.config import Config, Experts
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.keys import LLAMA_KEYS
from numfmt.llm.models.settings import (
    Json,
    biases,
    common,
    renamed,
    size,
    windows,
)

_KEYS = *LLAMA_KEYS, "use_sliding_window", "sliding_window", "max_window_layers"
_MOE_KEYS = (
    *_KEYS,
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"),
)


def _qwen(given: Json, first_sliding: int) -> Config:
    given = {"max_position_embeddings": 32768, "sliding_window": 4096, **given}
    config = common(given)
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
    # Here the window is for every layer or for none.
    config, step = _qwen({**given, "layer_types": None}, 0), given.get("decoder_sparse_step", 1)
    given, layers = renamed(given, num_experts="num_local_experts"), range(config.num_hidden_layers)
    dense = tuple(i for i in layers if (i + 1) % step or i in (given.get("mlp_only_layers") or ()))
    sizes = (
        size(given, "num_experts", 128),
        size(given, "num_experts_per_tok", 8),
        size(given, "moe_intermediate_size", 768),
    )
    experts = Experts(*sizes, bool(given.get("norm_topk_prob")), dense)
    return config.but(qk_norm=True, experts=experts, **biases(given))


QWEN2 = Architecture("qwen2", _qwen2, gguf="qwen2", keys=_KEYS)
QWEN3 = Architecture("qwen3", _qwen3, gguf="qwen3", keys=_KEYS)
QWEN3_MOE = Architecture(
    "qwen3_moe",
    _qwen3_moe,
    {f"mlp.experts.{x}_proj": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
    gguf="qwen3moe",
    keys=_MOE_KEYS,
)
