"""A config as GGUF's keys, and back."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints.containers import gguf_file
from numfmt.llm.config import Config
from numfmt.llm.models import ARCHITECTURES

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
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "use_parallel_residual": "use_parallel_residual",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
# Divisors of RoPE's frequencies.
FACTORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
# Of a config: what the tensors show, and what does not change the function.
_NOT_IN_KEYS = """model_type max_length rms_norm_eps start_token stop_tokens qkv_bias output_bias
    mlp_bias tie_word_embeddings rope window_rope"""


def read_config(path: Path) -> Config:
    header = gguf_file.header(path)
    factors = gguf_file.tensors(path, (FACTORS, SHORT, LONG).__contains__)
    shapes = {entry.name: entry.shape for entry in header.entries}
    sizes = {"vocab_size": shapes["token_embd.weight"][0]} if "token_embd.weight" in shapes else {}
    given = _settings(header.fields, {entry.name: a for entry, a in factors}) | sizes
    return Config.from_dict(given | {"tie_word_embeddings": "output.weight" not in shapes})


def described(config: Config) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The keys, and the tensors that RoPE needs. A config that they would change is refused."""
    if (name := ARCHITECTURES[config.model_type].gguf) is None:
        raise ValueError(f"numfmt writes no GGUF for {config.model_type}")
    rope, experts, window = config.rope, config.experts, next(filter(None, config.windows), None)
    if window and name not in ("gemma2", "gemma3"):  # llama.cpp has none there, so stay within it
        config = config.but(
            max_length=min(window, config.max_length), windows=(None,) * len(config.windows)
        )
        window = None
    own: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        f"attention.layer_norm{'_rms' * (config.norm != 'layer')}_epsilon": config.rms_norm_eps,
        "attention.sliding_window": window or (0 if name == "phi3" else None),
        "rope.freq_base": rope.theta,
        "rope.freq_base_swa": config.window_rope and config.window_rope.theta,
        "rope.dimension_count": int(config.head_dim * rope.partial_rotary_factor),
        "attn_logit_softcapping": config.attention_cap and float(config.attention_cap),
        "final_logit_softcapping": config.logit_cap and float(config.logit_cap),
        "use_parallel_residual": config.parallel if name == "gptneox" else None,
        "expert_count": experts and experts.count,
        "expert_used_count": experts and experts.active,
        "expert_feed_forward_length": experts and experts.size,
    }
    factors: dict[str, Any] = {}
    if rope.kind in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope.kind, "rope.scaling.factor": float(rope.factor)}
    if rope.kind in ("yarn", "longrope"):
        own["rope.scaling.original_context_length"] = rope.context
    if rope.kind == "longrope":
        own["rope.scaling.attn_factor"] = rope.gain
        factors = {SHORT: rope.short_factor, LONG: rope.long_factor}
    if rope.kind == "llama3":
        factors = {FACTORS: rope.divisors(config.head_dim)}
    factors = {key: np.asarray(each, np.float32) for key, each in factors.items()}
    fields = {"general.architecture": name} | {
        f"{name}.{k}": v for k, v in own.items() if v is not None
    }
    _check_same(config, Config.from_dict(_settings(fields, factors)))
    return fields, factors


def _settings(fields: Mapping[str, Any], factors: Mapping[str, Any]) -> dict[str, Any]:
    name = fields["general.architecture"]
    own = {key.removeprefix(f"{name}."): value for key, value in fields.items()}
    types = [each.model_type for each in ARCHITECTURES.values() if each.gguf == name]
    if not types:
        known = ", ".join(dict.fromkeys(filter(None, (a.gguf for a in ARCHITECTURES.values()))))
        raise ValueError(f"the GGUF architecture {name!r} is not supported; these are: {known}")
    given = {setting: own[key] for key, setting in _KEYS.items() if key in own}
    given["model_type"] = "mixtral" if name == "llama" and own.get("expert_count") else types[0]
    given |= {
        f"{end}_token_id": fields.get(f"tokenizer.ggml.{end}_token_id") for end in ("bos", "eos")
    }
    width, heads = given["hidden_size"], given["num_attention_heads"]
    head_dim = given.setdefault("head_dim", width // heads)
    given["partial_rotary_factor"] = own.get("rope.dimension_count", head_dim) / head_dim
    # llama.cpp knows these by the architecture alone, and Gemma's 27B models by their depth.
    large = (name, given["num_hidden_layers"]) in (("gemma2", 46), ("gemma3", 62))
    given |= {"query_pre_attn_scalar": width / heads if large else head_dim, "norm_topk_prob": True}
    given["sliding_window"] = None if name == "phi3" else given.get("sliding_window")
    scaling = {"original_max_position_embeddings": own.get("rope.scaling.original_context_length")}
    if factors:
        short, long = (
            np.ravel(factors.get(key, factors.get(FACTORS))).tolist() for key in (SHORT, LONG)
        )
        gain = own.get("rope.scaling.attn_factor", 1.0)
        scaling |= {
            "type": "longrope",
            "short_factor": short,
            "long_factor": long,
            "attention_factor": gain,
        }
    elif own.get("rope.scaling.type", "none") != "none":
        scaling |= {"type": own["rope.scaling.type"], "factor": own.get("rope.scaling.factor")}
    return given | {"rope_scaling": scaling}


def _check_same(config: Config, found: Config) -> None:
    differing = []
    for name in (f.name for f in dataclasses.fields(Config) if f.name not in _NOT_IN_KEYS.split()):
        a, b = getattr(config, name), getattr(found, name)
        same = math.isclose(a, b, rel_tol=1e-6) if {type(a), type(b)} == {float} else a == b
        gelus = name == "activation" and {a, b} == {"gelu", "tanh_gelu"}
        differing += [name] * (not same and not gelus)
    for position in 1, 2 * config.rope.context:
        a, b = (
            c.rope.rotations(jnp.array([1, position]), config.head_dim) for c in (config, found)
        )
        differing += ["RoPE scaling"] * (
            not np.allclose(np.array(a)[:, 0], np.array(b)[:, 0], 1e-4, 1e-7)
        )
    if differing:
        raise ValueError(f"GGUF has no place for this model's {differing[0]}")
