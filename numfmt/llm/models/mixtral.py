"""Mixtral."""

from numfmt.llm.config import Config, Experts
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.keys import LLAMA_KEYS
from numfmt.llm.models.settings import (
    Json,
    common,
    renamed,
    size,
)

_NAMES = {"mlp.gate": "block_sparse_moe.gate"} | {
    f"mlp.experts.{x}_proj": f"block_sparse_moe.experts.{{}}.w{number}"
    for number, x in enumerate(("gate", "down", "up"), 1)
}
_KEYS = *LLAMA_KEYS, "sliding_window", "num_experts", "num_local_experts", "num_experts_per_tok"


def _config(given: Json) -> Config:
    defaults = {"max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    config = common(given := renamed({**defaults, **given}, num_experts="num_local_experts"))
    counts = size(given, "num_experts", 8), size(given, "num_experts_per_tok", 2)
    return config.but(
        experts=Experts(*counts, config.intermediate_size),
        windows=(given.get("sliding_window"),) * config.num_hidden_layers,
    )


MIXTRAL = Architecture("mixtral", _config, _NAMES, gguf="llama", keys=_KEYS)
