"""Phi-3 and Phi-4, whose projections are fused."""

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.keys import LLAMA_KEYS
from numfmt.llm.models.settings import (
    Json,
    common,
)

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def _config(given: Json) -> Config:
    given = {**_DEFAULTS, **given}
    for key in "rope_scaling", "rope_parameters":
        scaling = given.get(key) or {}
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # LongRoPE's old names
            given[key] = {**scaling, "rope_type": "longrope"}
    config = common(given, partial_rope=True)
    every = (given.get("sliding_window"),) * config.num_hidden_layers
    return config.but(fused_qkv="in_turn", fused_mlp=True, windows=every)


PHI3 = Architecture("phi3", _config, gguf="phi3", keys=(*LLAMA_KEYS, "sliding_window"))
