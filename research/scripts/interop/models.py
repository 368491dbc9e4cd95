"""Tiny models as transformers writes them, with seeded weights that are large enough to matter."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from research.scripts.interop.peer import model_class, quietly, their_model
from tests.llm import tiny

# Wide enough that each row has several blocks, and each MLP several tiles.
_WIDE = {"hidden_size": 128, "intermediate_size": 256}
_TEXT = tiny.BASE | _WIDE
_TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}

# The families that numfmt runs.
RUN = {
    name: _TEXT | {"model_type": name} | settings
    for name, settings in [
        *(
            (name, tiny.VARIANTS[name])
            for name in ("llama", "mistral", "qwen2", "qwen3", "smollm3")
        ),
        *tiny.FAMILIES.items(),
    ]
}
RUN["qwen3_moe"] |= _EXPERTS
# Some that it only rounds, by their tensors' names.
ROUNDED = {
    name: _TEXT | {"model_type": name} | settings
    for name, settings in {
        "opt": {"ffn_dim": 256, "word_embed_proj_dim": 128},
        "olmo2": {"intermediate_size": 200},  # no block divides it, so some layers stay dense
        "qwen2_moe": _EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 256},
        "hrm_text": {"num_key_value_heads": 4, "head_dim": 32},  # transformers splits its weights
        "phimoe": {"num_local_experts": 3},
        "olmoe": {"num_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 200},
        "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 192},
    }.items()
}
ROUNDED["gemma3"] = {
    "model_type": "gemma3",
    "text_config": RUN["gemma3_text"],
    "vision_config": _TOWER,
    "mm_tokens_per_image": 4,
}
ROUNDED["llava"] = {
    "model_type": "llava",
    "text_config": _TEXT | {"intermediate_size": 200},
    "vision_config": _TOWER | {"model_type": "clip_vision_model"},
}


def save(settings: dict[str, Any], folder: Path) -> Path:
    """Writes a model for the matrix. Some columns are large, so that a rotation pays."""
    tensors = _saved(settings, folder)
    for name, w in tensors.items():
        if w.ndim > 1:
            w *= np.float32(0.25)
        if name.endswith(("o_proj.weight", "dense.weight", "c_proj.weight")):
            w[:, ::16] *= 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def record(scratch: Path) -> None:
    """Writes the configs, shapes and logits by which the tests check each family without torch."""
    lines = []
    for name, settings in tiny.FAMILIES.items():
        folder, given = scratch / name, {"intermediate_size": 64, "model_type": name}
        tensors = _saved(tiny.BASE | given | settings, folder)
        logits = their_model(folder)[0](torch.tensor(tiny.TOKENS)).logits[0, -1, :8].tolist()
        family = {
            "logits": [round(x, 6) for x in logits],
            "config": json.loads((folder / "config.json").read_bytes()),
            "shapes": {key: w.shape for key, w in tensors.items()},
        }
        lines.append(f'"{name}": {json.dumps(family)}')
    tiny.FAMILIES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _saved(settings: dict[str, Any], folder: Path) -> dict[str, np.ndarray]:
    settings = copy.deepcopy(settings)
    if settings["model_type"] in ("gpt2", "gpt_neox"):
        del settings["num_key_value_heads"]
    if settings["model_type"] == "gpt2":
        settings["n_inner"] = settings.pop("intermediate_size")
    config = transformers.AutoConfig.for_model(**settings)
    with quietly():
        model_class(config).from_config(config).save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = tiny.seeded({name: w.shape for name, w in sorted(load_file(path).items())})
    save_file(tensors, path, {"format": "pt"})
    tiny.with_tokenizer(folder)
    return tensors
