"""GPT-NeoX and Pythia."""

from numfmt.llm.config import Config
from numfmt.llm.models.architecture import Architecture
from numfmt.llm.models.keys import LLAMA_KEYS
from numfmt.llm.models.settings import (
    Json,
    biases,
    common,
    renamed,
)

_NAMES = {
    "layers": "gpt_neox.layers",
    "embed_tokens": "gpt_neox.embed_in",
    "norm": "gpt_neox.final_layer_norm",
    "lm_head": "embed_out",
    "self_attn.qkv_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "mlp.up_proj": "mlp.dense_h_to_4h",
    "mlp.down_proj": "mlp.dense_4h_to_h",
}
_OWN_KEYS = {
    "partial_rotary_factor": "rotary_pct",
    "rope_theta": "rotary_emb_base",
    "rms_norm_eps": "layer_norm_eps",
}
_DEFAULTS = {
    "max_position_embeddings": 2048,
    "hidden_act": "gelu",
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.25,
}


def _config(given: Json) -> Config:
    return common(_DEFAULTS | renamed(given, **_OWN_KEYS), partial_rope=True).but(
        norm="layer",
        gated=False,
        fused_qkv="by_head",
        parallel=bool(given.get("use_parallel_residual", True)),
        mlp_bias=True,
        **biases(given, True),
    )


GPT_NEOX = Architecture(
    "gpt_neox",
    _config,
    _NAMES,
    unused=(".attention.bias", ".attention.masked_bias"),
    gguf="gptneox",
    keys=(*LLAMA_KEYS, *_OWN_KEYS.values(), "use_parallel_residual"),
)
