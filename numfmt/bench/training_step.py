"""The time of one training step of a gated MLP block, under each recipe and without one."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt import training
from numfmt.bench.comparisons import has
from numfmt.bench.timing import interleaved
from numfmt.bench.training import BASELINE, FLOAT32, QWIX
from numfmt.bench.training_peers import qwix_dot

TOKENS = 1024
_MATMUL = ((1,), (0,)), ((), ())


def check_fits(width: int, memory: int) -> None:
    """Refuse a block whose weights and gradients, in float32 and in bf16, cannot fit."""
    if width < 1 or 12 * 6 * width**2 > memory:
        raise ValueError(
            f"--block-width {width} is not from 1 to {math.isqrt(memory // 72)}, "
            "and the limit is this device's memory"
        )


def block_times(
    recipes: Mapping[str, training.Recipe], width: int, rounds: int
) -> dict[str, float]:
    """Time the loss and all nine products of the block's step. Return median milliseconds."""
    keys = jax.random.split(jax.random.key(0), 4)
    shapes = {"gate": (width, 2 * width), "up": (width, 2 * width), "down": (2 * width, width)}
    params = {
        name: jax.random.normal(key, shape) / shape[0] ** 0.5
        for key, (name, shape) in zip(keys[1:], shapes.items(), strict=True)
    }
    params["norm"] = jnp.ones(width)  # whose gradient needs that of the block's input
    x = jax.random.normal(keys[0], (TOKENS, width))

    def plain_step(dot: Callable[..., jax.Array], dtype: Any) -> Callable[[], Any]:
        step = jax.jit(jax.value_and_grad(functools.partial(_loss, dot=dot)))
        return functools.partial(step, *jax.tree.map(lambda each: each.astype(dtype), (params, x)))

    steps = {
        FLOAT32: plain_step(lax.dot_general, jnp.float32),
        BASELINE: plain_step(lax.dot_general, jnp.bfloat16),
    }
    for name, recipe in recipes.items():
        low = training.transform(_loss, recipe)
        step = jax.jit(training.value_and_grad(low))
        state = step(params, low.init(params, x), x)[2]
        steps[name] = functools.partial(step, params, state, x)
    if has("qwix"):
        steps[QWIX] = plain_step(qwix_dot, jnp.float32)
    return {name: 1e3 * timing.median for name, timing in interleaved(steps, rounds).items()}


def _loss(params: Any, x: jax.Array, dot: Callable[..., jax.Array] = lax.dot_general) -> jax.Array:
    x = x * params["norm"]
    gate = dot(x, params["gate"], _MATMUL)
    hidden = jax.nn.silu(gate) * dot(x, params["up"], _MATMUL)
    return jnp.square(dot(hidden, params["down"], _MATMUL)).mean()
