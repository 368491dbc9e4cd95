"""Llama, Mistral and SmolLM."""

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.keys import LLAMA_KEYS
from numfmt.llm.models.settings import (
    Json,
    biases,
    common,
    per_layer,
    windows,
)


def _llama(given: Json) -> Config:
    config = common({"max_position_embeddings": 2048, **given}).but(**biases(given))
    # Models that were converted from another family keep its window, often with no effect.
    window = given.get("use_sliding_window", True) and given.get("sliding_window")
    if window and window < config.max_length:
        raise ValueError(
            f"the config option sliding_window={window} is not supported for llama; "
            "the model_type mistral has such a window"
        )
    return config


def _mistral(given: Json) -> Config:
    config = common(given := {"max_position_embeddings": 131072, "sliding_window": 4096, **given})
    return config.but(windows=windows(given, [True] * config.num_hidden_layers))


def _smollm3(given: Json) -> Config:
    given = {
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        **given,
    }
    config = common(given).but(**biases(given))
    interval = given.get("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for the layers that do use RoPE.
    flags = per_layer(given, "no_rope_layers") or [
        (i + 1) % interval for i in range(config.num_hidden_layers)
    ]
    if given.get("use_sliding_window"):
        config = config.but(windows=windows(given, [not flag for flag in flags]))
    return config.but(uses_rope=tuple(map(bool, flags)))


_KEYS = *LLAMA_KEYS, "sliding_window"
_SMOLLM3_KEYS = *_KEYS, "use_sliding_window", "no_rope_layers", "no_rope_layer_interval"
LLAMA = Architecture("llama", _llama, gguf="llama", keys=_KEYS)
MISTRAL = Architecture("mistral", _mistral, gguf="llama", keys=_KEYS)
SMOLLM3 = Architecture("smollm3", _smollm3, gguf="smollm3", keys=_SMOLLM3_KEYS)
