"""The table of architectures. A new one is one file and one line."""

from collections.abc import Mapping
from typing import Any

from numfmt.llm.models import gemma, gpt2, gpt_neox, llama, mixtral, phi3, qwen
from numfmt.llm.models.architecture import Architecture

ARCHITECTURES = {
    each.model_type: each
    for each in [
        llama.LLAMA,
        llama.MISTRAL,
        llama.SMOLLM3,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen.QWEN3_MOE,
        mixtral.MIXTRAL,
        gemma.GEMMA2,
        gemma.GEMMA3,
        phi3.PHI3,
        gpt2.GPT2,
        gpt_neox.GPT_NEOX,
    ]
}


def register(architecture: Architecture) -> None:
    """Let every job in this process take checkpoints of this `model_type`.

    Raises:
      ValueError: if another architecture has that type.
    """
    if ARCHITECTURES.setdefault(architecture.model_type, architecture) is not architecture:
        raise ValueError(f"the model_type {architecture.model_type!r} is already registered")


def architecture_for(config: Mapping[str, Any]) -> Architecture:
    kind, classes = config.get("model_type"), config.get("architectures") or []
    if kind not in ARCHITECTURES:
        named = f" ({classes[0]})" if classes else ""
        raise ValueError(
            f"model_type {kind!r}{named} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    if others := [name for name in classes if not name.endswith(("ForCausalLM", "LMHeadModel"))]:
        raise ValueError(
            f"the architecture {others[0]} is not supported, only causal {kind} models"
        )
    return ARCHITECTURES[kind]
