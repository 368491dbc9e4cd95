"""GPT-2."""

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.settings import (
    Json,
    common,
    refuse,
    renamed,
    size,
)

_NAMES = {
    "layers": "transformer.h",
    "embed_tokens": "transformer.wte",
    "embed_positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "self_attn.qkv_proj": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "post_attention_layernorm": "ln_2",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}
_OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "hidden_act": "activation_function",
    "rms_norm_eps": "layer_norm_epsilon",
}
_DEFAULTS = {
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_new",
    "rms_norm_eps": 1e-5,
}


def _config(given: Json) -> Config:
    refuse(given, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    given = _DEFAULTS | renamed(given, **_OWN_KEYS)
    config = common({"intermediate_size": 4 * size(given, "hidden_size"), **given})
    return config.but(
        uses_rope=(False,) * config.num_hidden_layers,
        learned_positions=True,
        norm="layer",
        gated=False,
        fused_qkv="in_turn",
        attention_scale=None if given.get("scale_attn_weights", True) else 1.0,
        **dict.fromkeys(["qkv_bias", "output_bias", "mlp_bias"], True),
    )


GPT2 = Architecture(
    "gpt2",
    _config,
    _NAMES,
    transposed=True,
    unused=(".attn.bias", ".attn.masked_bias"),
    gguf="gpt2",
    keys=(*_OWN_KEYS, *_OWN_KEYS.values(), "scale_attn_weights"),
)
