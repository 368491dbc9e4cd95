"""How fast models decode at batch 1."""

import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp

from numfmt.autotune.timing import seconds_per_call
from numfmt.llm import Decoder, generation

TOKENS, ROUNDS = 16, 5


def decode_turn(model: Decoder, tokens: int = TOKENS) -> Callable[[], float]:
    """A function that times `tokens` steps at batch 1, in seconds. It is compiled on return."""
    decode, no_stops = generation.decoder(model), jnp.zeros(0, jnp.int32)

    def turn(steps: int = tokens) -> float:
        first = jnp.full(1, model.config.start_token)
        state = jax.block_until_ready(generation.begin(model.init_cache(1, tokens), first, tokens))
        return seconds_per_call(lambda: decode(state, steps, no_stops, 0.0, None))

    turn(0)
    return turn


def decode_rates(turns: list[Callable[[], float]], on_round: Callable[[], None]) -> list[float]:
    """Medians, with the models taking turns so that a slow spell hits them all."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([turn() for turn in turns])
        on_round()
    return [TOKENS / statistics.median(own) for own in zip(*rounds, strict=True)]
