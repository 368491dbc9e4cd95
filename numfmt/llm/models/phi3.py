"""Phi-3 and Phi-4, whose projections are fused."""

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.settings import (
    Json,
    common,
)


def _config(given: Json) -> Config:
    config = common(
        {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, **given}, partial_rope=True
    )
    every = (given.get("sliding_window"),) * config.num_hidden_layers
    return config.but(fused_qkv="in_turn", fused_mlp=True, windows=every)


PHI3 = Architecture("phi3", _config, gguf="phi3")
