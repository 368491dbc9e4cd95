"""Llama shapes by name, for work that needs no trained weights."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.llm.config import Config
from numfmt.llm.model import Llama, abstract_model


def _llama(
    vocabulary: int, width: int, inner: int, layers: int, heads: int, tied: bool, groups: int = 8
) -> Config:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads}
    options = {"num_key_value_heads": min(heads, groups), "tie_word_embeddings": tied}
    return Config.from_dict(
        {"model_type": "llama", "max_position_embeddings": 2**17, **sizes, **counts, **options}
    )


# Those of Llama 3, and one that runs anywhere in seconds.
NAMED_SIZES = {
    "tiny": _llama(512, 128, 256, 1, 2, tied=True),
    "1b": _llama(128256, 2048, 8192, 16, 32, tied=True),
    "3b": _llama(128256, 3072, 8192, 28, 24, tied=True),
    "8b": _llama(128256, 4096, 14336, 32, 32, tied=False),
    "70b": _llama(128256, 8192, 28672, 80, 64, tied=False),
    "405b": _llama(128256, 16384, 53248, 126, 128, tied=False),
}
SMOLLM2_360M = _llama(49152, 960, 2560, 32, 15, tied=True, groups=5)


def block_shapes(config: Config) -> list[tuple[int, int]]:
    """The `[out, in]` of a block's seven linear layers."""
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (
        config.head_dim * n for n in (config.num_attention_heads, config.num_key_value_heads)
    )
    attention = [(queries, width), (keys, width), (keys, width), (width, queries)]
    return [*attention, (inner, width), (inner, width), (width, inner)]


def parameter_count(config: Config) -> int:
    """Matrices only; norms and biases add under 0.1%."""
    block = sum(rows * columns for rows, columns in block_shapes(config))
    tables = 1 if config.tie_word_embeddings else 2
    return config.num_hidden_layers * block + tables * config.vocab_size * config.hidden_size


def kv_values_per_token(config: Config) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


def random_model(config: Config, dtype: DTypeLike) -> Llama:
    """With seeded bf16 weights, which take as long to multiply as trained ones."""
    model = abstract_model(config, dtype)
    leaves, structure = jax.tree.flatten(model)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    arrays = [
        0.02 * jax.random.normal(key, leaf.shape, jnp.bfloat16) + (leaf.ndim == 1)
        for key, leaf in zip(keys, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)
