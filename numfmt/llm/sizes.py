"""Counts from a config, and shapes by name, for work that needs no trained weights."""

import collections
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from numfmt.llm.config import Config
from numfmt.llm.loading import linear_layers
from numfmt.llm.model import Decoder, abstract_model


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


@functools.lru_cache(maxsize=8)
def linear_shapes(config: Config) -> dict[tuple[int, ...], int]:
    """How many of the blocks' linear layers have each `[out, in]`, or `[experts, out, in]`."""
    # Blocks differ only in having experts, so a huge model need not be built.
    layers = collections.Counter(
        bool(config.experts_in(i)) for i in range(config.num_hidden_layers)
    )
    shapes: collections.Counter[tuple[int, ...]] = collections.Counter()
    for sparse, count in layers.items():
        experts = config.experts and dataclasses.replace(config.experts, dense_layers=())
        one = config.but(num_hidden_layers=1, experts=experts if sparse else None)
        for layer in linear_layers(abstract_model(one, "float32").layers[0]).values():
            shapes[*layer.kernel.shape[:-2], layer.out_features, layer.in_features] += count
    return shapes


def linear_count(config: Config, tokens: float = math.inf) -> float:
    """The blocks' weights that so many tokens reach, at most."""
    active = tokens * (config.experts.active if config.experts else 1)
    each = linear_shapes(config).items()
    return sum(n * min(math.prod(shape[:-2]), active) * math.prod(shape[-2:]) for shape, n in each)


def parameter_count(config: Config) -> int:
    """Matrices only; norms, biases and routers add under 0.1%."""
    rows = (
        config.vocab_size * (2 - config.tie_word_embeddings)
        + config.max_length * config.learned_positions
    )
    return int(linear_count(config)) + rows * config.hidden_size


def kv_values_per_token(config: Config) -> int:
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


def random_model(config: Config, dtype: DTypeLike) -> Decoder:
    """With seeded bf16 weights, which take as long to multiply as trained ones."""
    model = abstract_model(config, dtype)
    leaves, structure = jax.tree.flatten(model)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    arrays = [
        0.02 * jax.random.normal(key, leaf.shape, jnp.bfloat16) + (leaf.ndim == 1)
        for key, leaf in zip(keys, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)
