"""Gemma 2, and the text model of Gemma 3."""

import math

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.keys import LLAMA_KEYS
from numfmt.llm.models.settings import (
    Json,
    biases,
    common,
    refuse,
    windows,
)
from numfmt.llm.rope import Rope

_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_CAPS = "attn_logit_softcapping", "final_logit_softcapping"
# Gemma's own activation is `hidden_activation`, and transformers never reads its `hidden_act`.
_KEYS = *LLAMA_KEYS, *_CAPS, "hidden_activation", "query_pre_attn_scalar", "sliding_window"
_GEMMA3_KEYS = *_KEYS, "rope_local_base_freq", "sliding_window_pattern"
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _gemma(given: Json, period: int) -> Config:
    """Every layer but the last of each `period` has a window."""
    refuse(given := {**_DEFAULTS, **given}, "use_bidirectional_attention")
    activation = given.get("hidden_activation") or "gelu_pytorch_tanh"
    config = common({**given, **dict.fromkeys(_CAPS), "hidden_act": activation})
    return config.but(
        windows=windows(given, [(i + 1) % period for i in range(config.num_hidden_layers)]),
        norm="rms+1",
        output_norms=True,
        embedding_scale=math.sqrt(config.hidden_size),
        attention_scale=given.get("query_pre_attn_scalar", 256) ** -0.5,
        logit_cap=given.get(_CAPS[1]),
        **biases(given),
    )


def _gemma2(given: Json) -> Config:
    given = {"max_position_embeddings": 8192, _CAPS[0]: 50.0, _CAPS[1]: 30.0, **given}
    return _gemma(given, 2).but(attention_cap=given[_CAPS[0]])


def _gemma3(given: Json) -> Config:
    refuse(given, _CAPS[0], "original_max_position_embeddings")
    given = {"max_position_embeddings": 131072, "rope_theta": 1e6, "vocab_size": 262208, **given}
    by_type = dict(given.get("rope_parameters") or {})
    sliding = by_type.pop("sliding_attention", None)
    full = by_type.pop("full_attention", None) or {}
    # The scaling is only for the layers that have no window.
    full = by_type | full | (given.get("rope_scaling") or {})
    config = _gemma(
        given | {"rope_parameters": full, "rope_scaling": None},
        given.get("sliding_window_pattern") or given.get("_sliding_window_pattern", 6),
    )
    local = {"rope_theta": given.get("rope_local_base_freq", 1e4), "rope_parameters": sliding}
    length = given["max_position_embeddings"]  # Gemma 3 states it with the scaling counted
    window_rope = Rope.from_config(local, length)
    if window_rope.partial_rotary_factor != 1:
        raise ValueError("the config option partial_rotary_factor is supported only at 1")
    return config.but(qk_norm=True, window_rope=window_rope, max_length=length)


GEMMA2 = Architecture("gemma2", _gemma2, _NAMES, gguf="gemma2", keys=_KEYS)
GEMMA3 = Architecture("gemma3_text", _gemma3, _NAMES, gguf="gemma3", keys=_GEMMA3_KEYS)
