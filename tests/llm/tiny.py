"""Tiny seeded models, saved as Hugging Face folders. Imports no JAX, so torch can share it."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

BASE = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
SHORT = {"factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "dynamic": {
        "rope_scaling": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 8,
    },
    "llama3": {
        "rope_scaling": SHORT
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "yarn": {"rope_parameters": SHORT | {"rope_type": "yarn", "rope_theta": 100.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "tie_word_embeddings": True},
}
_GEMMA = {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 9}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"partial_rotary_factor": 0.5},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
}
FAMILIES_FILE = Path(__file__).with_name("families.json")  # `make interop ARGS=--record` writes it
TOKENS = np.random.default_rng(0).integers(0, 64, (1, 20))


def tensors(config):
    width, inner, head = (
        config["hidden_size"],
        config["intermediate_size"],
        config.get("head_dim", 8),
    )
    attention = {
        "q": (4 * head, width),
        "k": (2 * head, width),
        "v": (2 * head, width),
        "o": (width, 4 * head),
    }
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    block = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for part, linears, bias in ("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias"):
        for name, shape in linears.items():
            block[f"{part}.{name}_proj.weight"] = shape
            if config.get(bias) or (config["model_type"] == "qwen2" and name in ("q", "k", "v")):
                block[f"{part}.{name}_proj.bias"] = shape[:1]
    if config["model_type"] == "qwen3":
        block |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in block.items()}
    shapes |= {
        "model.embed_tokens.weight": (config["vocab_size"], width),
        "model.norm.weight": (width,),
    }
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = config["vocab_size"], width
    return seeded(shapes)


def seeded(shapes):
    def values(name, shape):
        is_scale = name.endswith("weight") and len(shape) == 1
        return np.float32(
            np.random.default_rng(zlib.crc32(name.encode())).normal(is_scale, 0.25, shape)
        )

    return {name: values(name, shape) for name, shape in shapes.items()}


def save_model(folder, **options):
    return _saved(folder, BASE | options, tensors(BASE | options))


def save_family(folder, name):
    """With the config and the tensors' names and shapes that transformers wrote."""
    family = json.loads(FAMILIES_FILE.read_bytes())[name]
    return _saved(folder, family["config"], seeded(family["shapes"]))


def _saved(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return with_tokenizer(folder)


def with_tokenizer(folder):
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "BPE",
            "vocab": {c: i for i, c in enumerate("\n abcdefghé")},
            "merges": [],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
