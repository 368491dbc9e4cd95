"""Llama, Mistral and SmolLM."""

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.settings import (
    Json,
    biases,
    common,
    per_layer,
    windows,
)


def _llama(given: Json) -> Config:
    return common({"max_position_embeddings": 2048, **given}).but(**biases(given))


def _mistral(given: Json) -> Config:
    config = common(given := {"max_position_embeddings": 131072, "sliding_window": 4096, **given})
    return config.but(windows=(given["sliding_window"],) * config.num_hidden_layers)


def _smollm3(given: Json) -> Config:
    given = {
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        **given,
    }
    config, interval = _llama(given), given.get("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for the layers that do use RoPE.
    flags = per_layer(given, "no_rope_layers") or [
        (i + 1) % interval for i in range(config.num_hidden_layers)
    ]
    if given.get("use_sliding_window"):
        config = config.but(windows=windows(given, [not flag for flag in flags]))
    return config.but(uses_rope=tuple(map(bool, flags)))


LLAMA = Architecture("llama", _llama, gguf="llama")
MISTRAL = Architecture("mistral", _mistral, gguf="llama")
SMOLLM3 = Architecture("smollm3", _smollm3, gguf="smollm3")
