"""How much an error at each token, in each layer, would change the model's predictions."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.llm import Decoder
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.llm.model import embedded, logits, with_blocks
from numfmt.pipeline.calibration import tapping
from numfmt.pipeline.calibration.layer_groups import groups_of
from numfmt.ptq.statistics import dot
from numfmt.tracing.matrices import Matmul

_LOGITS_AT_ONCE = 2**23


def sensitivities(model: Decoder, windows: np.ndarray, on_block: Callable[[], Any]) -> np.ndarray:
    """`[blocks, groups, windows, length]`: the Fisher information of each group's outputs.

    That is the squared gradient of the log-probability of tokens drawn from the model itself. Each
    output counts by the power of its weights, since its rounding error grows with that. A stack of
    experts has only a total, which is spread over the tokens.
    """
    groups = [tuple(g.layers for g in groups_of(model.config, i)) for i in range(len(model.layers))]
    found = np.zeros((len(groups), max(map(len, groups)), *windows.shape), np.float32)
    streams, head = [embedded(model, window[None]) for window in windows], with_blocks(model, [])
    with tempfile.TemporaryDirectory() as folder:  # all the blocks' inputs would fill memory
        for depth, block in enumerate(model.layers):
            np.save(Path(folder, str(depth)), np.stack(streams))
            streams = [*each_window(through, block, streams)]
        gradients = [
            _head_gradient(head, x[0], jax.random.key(i))[None] for i, x in enumerate(streams)
        ]
        for depth in reversed(range(len(groups))):
            inputs = np.load(Path(folder, f"{depth}.npy")).view(model.dtype)
            results = each_window(_backward(groups[depth]), model.layers[depth], inputs, gradients)
            for index, (gradient, information) in enumerate(results):
                gradients[index], found[depth, : len(information), index] = gradient, information
            on_block()
    return found


def _head_gradient(head: Decoder, hidden: jax.Array, key: jax.Array) -> jax.Array:
    rows = max(_LOGITS_AT_ONCE // head.config.vocab_size, 1)
    rows, draws = 2 ** int(np.log2(rows)), jax.random.uniform(key, (len(hidden), 1), jnp.float32)
    parts = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
    return jnp.concatenate([_sampled_gradient(head, hidden[p], draws[p]) for p in parts])


@jax.jit
def _sampled_gradient(head: Decoder, hidden: jax.Array, draws: jax.Array) -> jax.Array:
    scores, pull_back = jax.vjp(lambda x: logits(head, x), hidden)
    probabilities = jax.nn.softmax(scores)
    running = jnp.cumsum(probabilities, 1)
    drawn = (running < draws * running[:, -1:]).sum(1)
    return pull_back(jax.nn.one_hot(drawn, scores.shape[1], dtype=jnp.float32) - probabilities)[0]


@functools.cache
def _backward(groups: tuple[tuple[str, ...], ...]) -> Callable[..., Any]:
    def tap(_: str, form: Matmul, probe: jax.Array) -> tuple[jax.Array, jax.Array]:
        power = jnp.square(form.dense()[0].astype(jnp.float32)).mean(0)
        return _probed(tapping.product(form), power, probe), probe

    @jax.jit
    def backward(block: Any, stream: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        zeros = {name: jnp.zeros(stream.shape[1], jnp.float32) for each in groups for name in each}
        pull_back = jax.vjp(
            lambda x, probes: tapping.tapped(block, x, probes, tap)[0], stream, zeros
        )[1]
        gradient, found = pull_back(gradient)
        return gradient, jnp.stack([sum(found[name] for name in each) for each in groups])

    return backward


@jax.custom_vjp
def _probed(y: jax.Array, power: jax.Array, probe: jax.Array) -> jax.Array:
    """`y`. The probe's cotangent is each token's information."""
    return y


def _information(saved: tuple, dy: jax.Array) -> tuple:
    power, probe = saved
    rows = dot(jnp.square(dy[0].astype(jnp.float32)), power)
    return (
        dy,
        None,
        rows if rows.shape == probe.shape else jnp.full_like(probe, rows.sum() / len(probe)),
    )


_probed.defvjp(lambda y, *saved: (y, saved), _information)
