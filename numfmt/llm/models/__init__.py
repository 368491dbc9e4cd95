"""The table of architectures. A new one is one file and one line."""

from numfmt.llm.config import READERS
from numfmt.llm.models import gemma, gpt2, gpt_neox, llama, mixtral, phi3, qwen
from numfmt.llm.models.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {}


def register(architecture: Architecture) -> None:
    """Let every job in this process take checkpoints of this architecture's `model_type`.

    Raises:
      ValueError: if another architecture has that type.
    """
    model_type = architecture.model_type
    if ARCHITECTURES.get(model_type, architecture) is not architecture:
        raise ValueError(f"the model_type {model_type!r} is already registered")
    ARCHITECTURES[model_type] = architecture
    READERS[model_type] = architecture.read_config


def transposed_types() -> list[str]:
    """Name the model types whose checkpoints store their weights as `[in, out]`."""
    return [name for name, architecture in ARCHITECTURES.items() if architecture.transposed]


for _architecture in [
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
]:
    register(_architecture)
