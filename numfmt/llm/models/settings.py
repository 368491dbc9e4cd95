"""The settings that most `config.json` files share."""

from collections.abc import Mapping, Sequence
from typing import Any

from numfmt.llm.config import Config
from numfmt.llm.rope import Rope

Json = Mapping[str, Any]
# Each is many times that of the largest published model.
LIMITS = {
    "num_experts": 2**14,
    "num_experts_per_tok": 2**14,
    "moe_intermediate_size": 2**21,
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
_TANH_GELU = "gelu_new", "gelu_fast", "gelu_pytorch_tanh"
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(_TANH_GELU, "tanh_gelu")


class PastLimit(ValueError):
    """No job takes such a config, not even one that never runs the model."""


def common(config: Json, partial_rope: bool = False) -> Config:
    """With full attention, RoPE in every layer, and no biases in attention."""
    refuse(config, "rope_interleaved", "dual_chunk_attention_config")
    refuse(config, "attn_logit_softcapping", "final_logit_softcapping")
    vocab, hidden, intermediate, layers, heads = (size(config, key) for key in _SIZES.split())
    groups = size(config, "num_key_value_heads", heads)
    head_dim = size(config, "head_dim", hidden // heads)
    if heads % groups or head_dim % 2:
        raise ValueError(
            f"num_key_value_heads ({groups}) must divide num_attention_heads ({heads}), "
            f"and head_dim ({head_dim}) must be even"
        )
    context = size(config, "max_position_embeddings")
    rope = Rope.from_config(config, context)
    if rope.partial_rotary_factor != 1 and not partial_rope:
        raise ValueError("the config option partial_rotary_factor is supported only at 1")
    if (activation := config.get("hidden_act") or "silu") not in _ACTIVATIONS:
        raise ValueError(f"the config option hidden_act={activation!r} is not supported")
    starts, stops = (_tokens(config.get(f"{end}_token_id")) for end in ("bos", "eos"))
    return Config(
        vocab,
        hidden,
        intermediate,
        layers,
        heads,
        num_key_value_heads=groups,
        head_dim=head_dim,
        max_length=max(context, rope.stretched_length),
        max_position_embeddings=context,
        rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope,
        windows=(None,) * layers,
        uses_rope=(True,) * layers,
        qkv_bias=False,
        output_bias=False,
        mlp_bias=bool(config.get("mlp_bias")),
        qk_norm=False,
        tie_word_embeddings=bool(config.get("tie_word_embeddings")),
        start_token=(*starts, *stops, 0)[0],
        stop_tokens=stops,
        activation=_ACTIVATIONS[activation],
    )


def biases(config: Json, default: bool = False) -> dict[str, bool]:
    return dict.fromkeys(["qkv_bias", "output_bias"], bool(config.get("attention_bias", default)))


def windows(config: Json, sliding: Sequence[Any]) -> tuple[int | None, ...]:
    """`sliding` says which layers have the window, unless the config lists their types."""
    types = per_layer(config, "layer_types")
    if unknown := sorted(set(types or []) - {"full_attention", "sliding_attention"}):
        raise ValueError(f"the layer type {unknown[0]} in layer_types is not supported")
    flags = [name == "sliding_attention" for name in types] if types else sliding
    return tuple(config.get("sliding_window") if flag else None for flag in flags)


def renamed(config: Json, **names: str) -> dict[str, Any]:
    """Give each keyword the value of the key that it names, which is this architecture's own."""
    found = dict(config)
    for usual, own in names.items():
        if config.get(own) is None:
            continue
        if config.get(usual) not in (None, config[own]):
            raise ValueError(
                f"the config's {own} is {config[own]!r}, but its {usual} is {config[usual]!r}"
            )
        found[usual] = config[own]
    return found


def refuse(config: Json, *options: str) -> None:
    for option in options:
        if value := config.get(option):
            shown = "" if isinstance(value, dict) else f"={value!r}"
            raise ValueError(f"the config option {option}{shown} is not supported")


def size(config: Json, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"the config's {key} must be a positive integer, not {value!r}")
    if value > LIMITS[key]:
        raise PastLimit(f"the config's {key} is {value}, and the limit is {LIMITS[key]}")
    return value


def per_layer(config: Json, key: str) -> list | None:
    values, layers = config.get(key), config["num_hidden_layers"]
    if values is not None and len(values) < layers:
        raise ValueError(f"the config's {key} has {len(values)} entries for {layers} layers")
    return values and values[:layers]


def _tokens(given: Any) -> tuple[int, ...]:
    return () if given is None else tuple(given) if isinstance(given, list) else (given,)
