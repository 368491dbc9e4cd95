"""Sampling from the model, in a compiled loop."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.llm.layers.cache import Cache
from numfmt.llm.model import (
    Decoder,
    check_vocabulary,
    hidden_states,
    is_streamed,
    likeliest,
    logits,
)
from numfmt.llm.packing import packed
from numfmt.quant.scheme import SchemeLike


class Decoding(NamedTuple):
    """The loop's state. `last` has been chosen, but is not in the cache yet."""

    cache: Cache
    last: jax.Array
    output: jax.Array
    steps: jax.Array
    stopped: jax.Array


def generate(
    model: Decoder,
    prompt: ArrayLike | Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    stop_tokens: Sequence[int] = (),
    on_token: Callable[[np.ndarray], None] | None = None,
    kv: SchemeLike | None = None,
) -> jax.Array:
    """The `[batch, max_new_tokens]` tokens that follow `prompt`, which is `[batch, length]`.

    Args:
      model: dense or quantized.
      prompt: token ids; all rows have one length.
      max_new_tokens: how many to add.
      temperature: 0 picks the likeliest token; anything higher samples, and needs `key`.
      key: a `jax.random` key.
      stop_tokens: a row repeats the first of these that it produces. Work ends when all have.
      on_token: called with each step's `[batch]` tokens, for which the loop pauses.
      kv: a scheme for the cache, such as `"fp8"` or `"int8"`; or `"lossless"`.

    Returns:
      int32 token ids, without the prompt.

    Raises:
      ValueError: if the prompt is ragged or outside the vocabulary, or only one of `temperature`
        and `key` is given.
    """
    if isinstance(prompt, list | tuple) and len(lengths := {*map(np.size, prompt)}) > 1:
        raise ValueError(f"the prompt's rows have lengths {sorted(lengths)}; generate them apart")
    tokens = jnp.asarray(prompt)
    if tokens.ndim != 2 or max_new_tokens < 1 or temperature < 0 or not tokens.size:
        raise ValueError(
            "generate needs a prompt of [batch, length], at least one new token and a temperature "
            f"of 0 or more; got {tokens.shape}, {max_new_tokens} and {temperature}"
        )
    if (temperature > 0) != (key is not None):
        raise ValueError(
            "sampling needs both a temperature above 0 and a key; greedy needs neither"
        )
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"the prompt holds token ids, not {tokens.dtype}")
    check_vocabulary(model, np.asarray(tokens))
    if (positions := tokens.shape[1] + max_new_tokens) > model.config.max_length:
        warnings.warn(
            f"the prompt and the new tokens take {positions} positions, over the "
            f"{model.config.max_length} that the model was made for (max_position_embeddings)",
            stacklevel=2,
        )
    model = packed(model)
    cache = model.init_cache(len(tokens), tokens.shape[1] + max_new_tokens - 1, kv)
    if tokens.shape[1] > 1:
        cache = hidden_states(model, tokens[:, :-1], cache)[1]  # type: ignore[assignment]
    state, decode = begin(cache, tokens[:, -1], max_new_tokens), decoder(model)
    for end in range(1, max_new_tokens + 1) if on_token else [max_new_tokens]:
        options = end, jnp.asarray(stop_tokens, jnp.int32), temperature, key
        while np.array((state := decode(state, *options)).cache.shortfall):
            state = state._replace(cache=state.cache.grown())
        if on_token is not None:
            on_token(np.array(state.last))
        if np.array(state.stopped).all():
            break
    return state.output


def begin(cache: Cache, last: jax.Array, new_tokens: int) -> Decoding:
    output = jnp.zeros((len(last), new_tokens), jnp.int32)
    return Decoding(cache, last.astype(jnp.int32), output, jnp.int32(0), jnp.zeros(len(last), bool))


def decoder(model: Decoder) -> Callable[..., Decoding]:
    """`decode(state, end, stop_tokens, temperature, key)`, which consumes its state."""
    if is_streamed(model):
        return functools.partial(_decode_eagerly, model)
    # Flattening a model takes longer than a small one's step, so do it once.
    leaves, structure = jax.tree.flatten(model)
    return functools.partial(_decode, structure, leaves)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
def _decode(
    structure: jax.tree_util.PyTreeDef,
    leaves: list[jax.Array],
    state: Decoding,
    end: int,
    stop_tokens: jax.Array,
    temperature: float,
    key: jax.Array | None,
) -> Decoding:
    def step(state: Decoding) -> Decoding:
        return _step(jax.tree.unflatten(structure, leaves), state, stop_tokens, temperature, key)

    return lax.while_loop(functools.partial(_goes_on, end), step, state)


def _decode_eagerly(model: Decoder, state: Decoding, end: int, *options: Any) -> Decoding:
    while _goes_on(end, state):
        state = _step(model, state, *options)
    return state


def _goes_on(end: int, state: Decoding) -> jax.Array:
    return (state.steps < end) & ~state.stopped.all() & (state.cache.shortfall == 0)


def _step(
    model: Decoder, state: Decoding, stop_tokens: jax.Array, temperature: float, key: Any
) -> Decoding:
    hidden, cache = hidden_states(model, state.last[:, None], state.cache)
    assert cache is not None
    scores = logits(model, hidden)
    if key is not None:  # as `jax.random.categorical` does
        folded = jax.random.fold_in(key, state.cache.length)
        scores = scores / temperature + jax.random.gumbel(folded, scores.shape, scores.dtype)
    chosen = likeliest(scores)
    last = jnp.where(state.stopped, state.last, chosen[:, 0])
    ahead = jnp.arange(state.output.shape[1])[None] >= state.steps
    stopped = state.stopped | (last[:, None] == stop_tokens[None]).any(1)
    output = jnp.where(ahead, last[:, None], state.output)
    after = last, output, state.steps + 1, stopped
    refused = cache.shortfall > 0  # so the step is repeated once the cache has grown
    return Decoding(cache, *jax.tree.map(functools.partial(jnp.where, refused), state[1:], after))
