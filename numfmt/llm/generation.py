"""Sampling from the model."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from numfmt.llm.model import Cache, Llama, hidden_states, logits

_MOST_WIDENED = 2**29  # parameters; 2 GiB


def generate(
    model: Llama,
    prompt: ArrayLike,
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    stop_tokens: Sequence[int] = (),
    on_token: Callable[[np.ndarray], None] | None = None,
) -> jax.Array:
    """The `[batch, max_new_tokens]` tokens that follow `prompt`, which is `[batch, length]`.

    Args:
      model: dense or quantized.
      prompt: token ids; all rows have one length.
      max_new_tokens: how many to add.
      temperature: 0 picks the likeliest token; anything higher samples, and needs `key`.
      key: a `jax.random` key.
      stop_tokens: a row repeats the first of these that it produces. Work ends when all have.
      on_token: called with each step's `[batch]` tokens.
    """
    tokens = jnp.asarray(prompt)
    if tokens.ndim != 2 or max_new_tokens < 1 or temperature < 0:
        raise ValueError(
            "generate needs a prompt of [batch, length], at least one new token and a temperature "
            f"of 0 or more; got {tokens.shape}, {max_new_tokens} and {temperature}"
        )
    if (temperature > 0) != (key is not None):
        raise ValueError(
            "sampling needs both a temperature above 0 and a key; greedy needs neither"
        )
    if ((tokens < 0) | (tokens >= model.config.vocab_size)).any():
        raise ValueError(
            f"the prompt has a token outside the vocabulary of {model.config.vocab_size}"
        )
    cache = model.init_cache(len(tokens), tokens.shape[1] + max_new_tokens - 1)
    # Flattening a model takes longer than a small one's step, so do it once.
    leaves, structure = jax.tree.flatten(_widened(model))
    output = np.empty((len(tokens), max_new_tokens), np.int32)
    stopped = np.zeros(len(tokens), bool)
    for step in range(max_new_tokens):
        tokens, cache = _next_tokens(structure, leaves, tokens, cache, temperature, key)
        output[~stopped, step:] = np.asarray(tokens)[~stopped]
        stopped |= np.isin(output[:, step], stop_tokens)
        if on_token is not None:
            on_token(output[:, step])
        if stopped.all():
            break
    return jnp.asarray(output)


def _widened(model: Llama) -> Llama:
    """XLA on CPU copies a 16-bit matrix to float32 at every use. Do it once, if that is small."""
    params = nnx.state(model, nnx.Param)
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    if jax.default_backend() != "cpu" or model.dtype != jnp.float32 or count > _MOST_WIDENED:
        return model
    wide = nnx.clone(model)
    nnx.update(wide, jax.tree.map(lambda leaf: leaf.astype(jnp.float32), params))
    return wide


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def _next_tokens(
    structure: jax.tree_util.PyTreeDef,
    leaves: list[jax.Array],
    tokens: jax.Array,
    cache: Cache,
    temperature: float,
    key: jax.Array | None,
) -> tuple[jax.Array, Cache | None]:
    model = jax.tree.unflatten(structure, leaves)
    hidden, longer = hidden_states(model, tokens, cache)
    scores = logits(model, hidden[:, -1:])
    if key is None:
        return scores.argmax(-1), longer
    key = jax.random.fold_in(key, cache.length)
    return jax.random.categorical(key, scores / temperature), longer
