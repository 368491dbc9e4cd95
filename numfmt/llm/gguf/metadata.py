"""A config as GGUF's keys, and back."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints.containers import gguf_file
from numfmt.llm.config import Config
from numfmt.llm.gguf.loaders import loader_of
from numfmt.llm.models import ARCHITECTURES
from numfmt.llm.rope import Rope

# GGUF's keys, after the architecture's name, and those of `config.json`.
_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.rope_pattern": "no_rope_layers",  # despite its name, it marks those with RoPE
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# The keys that are read one by one, and then those that cannot change a token's logits.
_OTHER_KEYS = """attention.value_length rope.dimension_count rope.scale_linear rope.scaling.type
    rope.scaling.factor rope.scaling.attn_factor rope.scaling.original_context_length
    rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_truncate
    rope.scaling.finetuned pooling_type tensor_data_layout classifier.output_labels"""
# Divisors of RoPE's frequencies.
FACTORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
# Of a config: what the tensors show, and what does not change the function.
_NOT_IN_KEYS = """model_type max_length max_position_embeddings start_token stop_tokens qkv_bias
    output_bias mlp_bias tie_word_embeddings rope window_rope"""
# What `config.json` calls the fields of a config, where a user would not know them by their names.
_SETTINGS = {
    "windows": "sliding_window or layer_types",
    "uses_rope": "no_rope_layers",
    "activation": "activation function",
    "attention_scale": "query_pre_attn_scalar or scale_attn_weights",
    "attention_cap": "attn_logit_softcapping",
    "logit_cap": "final_logit_softcapping",
    "experts": "norm_topk_prob, mlp_only_layers or decoder_sparse_step",
}


def read_config(path: Path) -> Config:
    header = gguf_file.header(path)
    factors = gguf_file.tensors(path, (FACTORS, SHORT, LONG).__contains__)
    shapes = {entry.name: entry.shape for entry in header.entries}
    sizes = {"vocab_size": shapes["token_embd.weight"][0]} if "token_embd.weight" in shapes else {}
    given = _settings(header.fields, {entry.name: a for entry, a in factors}) | sizes
    return Config.from_dict(given | {"tie_word_embeddings": "output.weight" not in shapes})


class Described(NamedTuple):
    """A model's keys, the tensors that its RoPE needs, and notes for the report."""

    fields: dict[str, Any]
    factors: dict[str, np.ndarray]
    notes: list[str]


def described(config: Config) -> Described:
    """Describe a model for llama.cpp. A config that the keys would change is refused."""
    if (name := ARCHITECTURES[config.model_type].gguf) is None:
        raise ValueError(f"numfmt writes no GGUF for {config.model_type}")
    length, notes = min(config.max_position_embeddings or config.max_length, config.max_length), []
    window, experts = next(filter(None, config.windows), None), config.experts
    if window and not loader_of(name).windows:
        if window < length:  # up to there, full attention is the same
            notes.append(
                f"llama.cpp has no sliding window for {config.model_type}, so the file's "
                f"context length is the window's {window} tokens, and not {length}."
            )
        length, window = min(window, length), None
        config = config.but(windows=(None,) * len(config.windows))
    if config.rope.kind == "longrope" and config.rope.context < length:
        notes.append(
            "llama.cpp picks LongRoPE's factors by the size of its context, and not by the text's "
            f"length: give it -c {config.rope.context} for texts up to that long."
        )
    own: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "context_length": length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        f"attention.layer_norm{'_rms' * (config.norm != 'layer')}_epsilon": config.rms_norm_eps,
        "attention.sliding_window": window or (0 if name == "phi3" else None),
        "rope.freq_base_swa": config.window_rope and config.window_rope.theta,
        "attn_logit_softcapping": config.attention_cap and float(config.attention_cap),
        "final_logit_softcapping": config.logit_cap and float(config.logit_cap),
        "use_parallel_residual": config.parallel if name == "gptneox" else None,
        "expert_count": experts and experts.count,
        "expert_used_count": experts and experts.active,
        "expert_feed_forward_length": experts and experts.size,
    }
    rope_keys, factors = _described_rope(config) if any(config.uses_rope) else ({}, {})
    fields = {f"{name}.{k}": v for k, v in (own | rope_keys).items() if v is not None}
    fields = {"general.architecture": name} | fields
    _check_same(config, Config.from_dict(_settings(fields, factors)))
    return Described(fields, factors, notes)


def _described_rope(config: Config) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    rope, factors = config.rope, dict[str, Any]()
    rotated = int(config.head_dim * rope.partial_rotary_factor)
    keys: dict[str, Any] = {"rope.freq_base": rope.theta, "rope.dimension_count": rotated}
    if rope.kind in ("linear", "yarn", "longrope"):
        keys["rope.scaling.type"] = rope.kind
    if rope.kind in ("linear", "yarn"):
        keys["rope.scaling.factor"] = float(rope.factor)
    if rope.kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope.context
    if rope.kind == "longrope":
        keys["rope.scaling.attn_factor"] = float(rope.gain)
        factors = {SHORT: rope.short_factor, LONG: rope.long_factor}
    if rope.kind == "llama3":
        factors = {FACTORS: rope.divisors(rotated)}
    return keys, {name: np.asarray(each, np.float32) for name, each in factors.items()}


def _settings(fields: Mapping[str, Any], factors: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` that a file's keys stand for. Where one is absent, it has llama.cpp's."""
    name = fields["general.architecture"]
    own = {k.removeprefix(f"{name}."): v for k, v in fields.items() if k.startswith(f"{name}.")}
    given = {setting: own[key] for key, setting in _KEYS.items() if key in own}
    given["model_type"] = _model_type(name, given)
    for key, value in own.items():
        if value and key not in _KEYS and key not in _OTHER_KEYS.split():
            raise ValueError(f"the key {name}.{key} is not supported")
    for end in "bos", "eos":
        given[f"{end}_token_id"] = fields.get(f"tokenizer.ggml.{end}_token_id")
    width, heads = given["hidden_size"], given["num_attention_heads"]
    given.setdefault("num_key_value_heads", heads)
    head_dim = given.setdefault("head_dim", width // heads)
    if own.get("attention.value_length", head_dim) != head_dim:
        raise ValueError(f"{name}.attention.value_length is not that of the keys, {head_dim}")
    given["sliding_window"] = given.get("sliding_window", 4096 * (name == "gemma2")) or None
    if name.startswith("gemma"):  # llama.cpp knows the 27B models by their depth
        large = (name, given["num_hidden_layers"]) in (("gemma2", 46), ("gemma3", 62))
        given["query_pre_attn_scalar"] = width // heads if large else head_dim
    if isinstance(given.get("sliding_window_pattern"), list):
        flags = given.pop("sliding_window_pattern")
        given["layer_types"] = ["sliding_attention" if f else "full_attention" for f in flags]
    if name == "qwen3moe":
        given["norm_topk_prob"] = True
    if given["model_type"] == "mixtral":  # its experts are as wide as `feed_forward_length`
        given.pop("moe_intermediate_size", None)
    if name == "gpt2":
        return {key: value for key, value in given.items() if key != "rope_theta"}
    given.setdefault("rope_theta", Rope.theta)
    given["partial_rotary_factor"] = own.get("rope.dimension_count", head_dim) / head_dim
    original = own.get("rope.scaling.original_context_length", own.get("context_length"))
    if name == "phi3":  # it has a default of its own, which would win
        given["original_max_position_embeddings"] = original
    scaling = _rope_scaling(own, factors) | {"original_max_position_embeddings": original}
    return given | {"rope_scaling": scaling}


def _model_type(name: str, given: Mapping[str, Any]) -> str:
    types = [each.model_type for each in ARCHITECTURES.values() if each.gguf == name]
    if not types:
        known = ", ".join(dict.fromkeys(filter(None, (a.gguf for a in ARCHITECTURES.values()))))
        raise ValueError(f"the GGUF architecture {name!r} is not supported; these are: {known}")
    if name == "llama" and given.get("num_local_experts"):
        return "mixtral"
    return "mistral" if name == "llama" and given.get("sliding_window") else types[0]


def _rope_scaling(own: Mapping[str, Any], factors: Mapping[str, Any]) -> dict[str, Any]:
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
    is_stretched = kind != "none" and factor != 1
    gain = own.get("rope.scaling.attn_factor", 1.0)
    if factors and is_stretched:
        raise ValueError("rope.scaling.factor is not supported beside a tensor of RoPE's factors")
    if factors:
        short, long = (np.ravel(factors.get(key, factors.get(FACTORS))) for key in (SHORT, LONG))
        lists = {"short_factor": short.tolist(), "long_factor": long.tolist()}
        return {"type": "longrope", "attention_factor": gain} | lists
    if gain != 1:
        raise ValueError("rope.scaling.attn_factor is supported only for LongRoPE")
    if not is_stretched:
        return {}
    yarn = {
        key: own.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")
    }
    return {"type": kind, "factor": factor} | yarn


def _check_same(config: Config, found: Config) -> None:
    differing = []
    for name in (f.name for f in dataclasses.fields(Config) if f.name not in _NOT_IN_KEYS.split()):
        a, b = getattr(config, name), getattr(found, name)
        same = math.isclose(a, b, rel_tol=1e-6) if {type(a), type(b)} == {float} else a == b
        # llama.cpp takes the tanh form for every GELU.
        gelus = name == "activation" and {a, b} == {"gelu", "tanh_gelu"}
        if not same and not gelus:
            differing.append(_SETTINGS.get(name, name))
    for ours, theirs in (config.rope, found.rope), (config.window_rope, found.window_rope):
        if ours and not (theirs and _rotate_alike(ours, theirs, config.head_dim)):
            differing.append(f"RoPE scaling (rope_type {ours.kind}, with these options)")
    if differing:
        raise ValueError(f"GGUF has no place for this model's {differing[0]}")


def _rotate_alike(first: Rope, second: Rope, head_dim: int) -> bool:
    """Compare the rotation of position 1, in a short text and in one past the unscaled length."""
    for last in 1, 2 * first.context:
        positions = jnp.array([1, last])
        a, b = (np.array(each.rotations(positions, head_dim))[:, 0] for each in (first, second))
        if a.shape != b.shape or not np.allclose(a, b, rtol=1e-4, atol=0):
            return False
    return True
