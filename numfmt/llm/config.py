"""The architecture, as read from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from numfmt.llm.rope import Rope

# What each model type assumes where its config is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "smollm3": {"max_position_embeddings": 32768, "tie_word_embeddings": True, "rope_theta": 2e6},
}
# Options that change the computation, and the values of each that are built.
_SUPPORTED = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
}
# Each is many times that of the largest published model.
LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**18,
    "intermediate_size": 2**21,
    "num_hidden_layers": 2**12,
    "num_attention_heads": 2**14,
    "num_key_value_heads": 2**14,
    "head_dim": 2**18,
    "max_position_embeddings": 2**30,
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"


@dataclasses.dataclass(frozen=True)
class Config:
    """Make one with `from_dict`. `windows` and `uses_rope` have an entry for each layer."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    _: dataclasses.KW_ONLY
    num_key_value_heads: int
    head_dim: int
    max_length: int
    rms_norm_eps: float
    rope: Rope
    windows: tuple[int | None, ...]
    uses_rope: tuple[bool, ...]
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tie_word_embeddings: bool
    start_token: int

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "Config":
        """Read a parsed `config.json`. Whatever is not supported is refused by name."""
        kind = _checked_model_type(config)
        config = {**_DEFAULTS[kind], **config}
        vocab, hidden, intermediate, layers, heads = (_size(config, key) for key in _SIZES.split())
        groups = _size(config, "num_key_value_heads", heads)
        head_dim = _size(config, "head_dim", hidden // heads)
        if heads % groups or head_dim % 2:
            raise ValueError(
                f"num_key_value_heads ({groups}) must divide num_attention_heads ({heads}), "
                f"and head_dim ({head_dim}) must be even"
            )
        context = _size(config, "max_position_embeddings")
        rope = Rope.from_config(config, context)
        bias = bool(config.get("attention_bias")) and kind != "mistral"
        starts = config.get("bos_token_id"), config.get("eos_token_id"), 0
        start = next(token for token in starts if token is not None)
        return cls(
            vocab,
            hidden,
            intermediate,
            layers,
            heads,
            num_key_value_heads=groups,
            head_dim=head_dim,
            max_length=max(context, int(rope.context * rope.factor)),
            rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            rope=rope,
            windows=_windows(config, layers),
            uses_rope=_uses_rope(config, layers),
            qkv_bias=bias or kind == "qwen2",
            output_bias=bias and kind != "qwen2",
            mlp_bias=bool(config.get("mlp_bias")),
            qk_norm=kind == "qwen3",
            tie_word_embeddings=bool(config.get("tie_word_embeddings")),
            start_token=start[0] if isinstance(start, list) else start,
        )


def _checked_model_type(config: Mapping[str, Any]) -> str:
    kind = config.get("model_type")
    if kind not in _DEFAULTS:
        named = f" ({config['architectures'][0]})" if config.get("architectures") else ""
        raise ValueError(
            f"model_type {kind!r}{named} is not supported; these are: {', '.join(_DEFAULTS)}"
        )
    for name in config.get("architectures") or []:
        if name.lower() != f"{kind}forcausallm":
            raise ValueError(f"the architecture {name} is not supported, only causal {kind} models")
    for option, allowed in _SUPPORTED.items():
        value = config.get(option)
        if value is not None and value not in allowed:
            shown = "" if isinstance(value, dict) else f"={value!r}"
            raise ValueError(f"the config option {option}{shown} is not supported")
    return kind


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"the config's {key} must be a positive integer, not {value!r}")
    if value > LIMITS[key]:
        raise ValueError(f"the config's {key} is {value}, and the limit is {LIMITS[key]}")
    return value


def _per_layer(config: Mapping[str, Any], key: str, layers: int) -> list | None:
    values = config.get(key)
    if values is not None and len(values) < layers:
        raise ValueError(f"the config's {key} has {len(values)} entries for {layers} layers")
    return values and values[:layers]


def _uses_rope(config: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if config["model_type"] != "smollm3":
        return (True,) * layers
    interval = config.get("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for the layers that do use RoPE.
    flags = _per_layer(config, "no_rope_layers", layers)
    return tuple(map(bool, flags or [(i + 1) % interval for i in range(layers)]))


def _windows(config: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    kind, window = config["model_type"], config.get("sliding_window")
    types = _per_layer(config, "layer_types", layers)
    if unknown := sorted(set(types or []) - {"full_attention", "sliding_attention"}):
        raise ValueError(f"the layer type {unknown[0]} in layer_types is not supported")
    if kind == "mistral":
        sliding = [True] * layers
    elif kind == "llama" or not config.get("use_sliding_window"):
        sliding = [False] * layers
    elif types:
        sliding = [name == "sliding_attention" for name in types]
    elif kind == "smollm3":
        sliding = [not flag for flag in _uses_rope(config, layers)]
    else:
        sliding = [i >= config.get("max_window_layers", 28) for i in range(layers)]
    return tuple(window if flag else None for flag in sliding)
