"""How much an error at each token, in each layer, would change the model's predictions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from numfmt.llm.model import Block, Llama, hidden_states, logits
from numfmt.pipeline.calibration.layer_groups import GROUPS

_LOGITS_AT_ONCE = 2**23


def sensitivities(model: Llama, windows: np.ndarray, on_window: Callable[[], None]) -> np.ndarray:
    """`[blocks, groups, windows, length]`: the Fisher information of each group's outputs.

    That is the squared gradient of the log-probability of tokens drawn from the model itself. Each
    output counts by the power of its weights, since its rounding error grows with that.
    """
    found = np.zeros((len(model.layers), len(GROUPS), *windows.shape), np.float32)
    for index, window in enumerate(windows):
        streams: list[jax.Array] = []
        last, _ = hidden_states(model, window[None], None, streams.append)
        gradient = _head_gradient(model, last[0], jax.random.key(index))[None]
        for depth in reversed(range(len(model.layers))):
            gradient, found[depth, :, index] = _backward(
                model.layers[depth], streams.pop(), gradient
            )
        on_window()
    return found


def _head_gradient(model: Llama, hidden: jax.Array, key: jax.Array) -> jax.Array:
    head = nnx.clone(model)
    head.layers = nnx.List([])
    rows = max(_LOGITS_AT_ONCE // model.config.vocab_size, 1)
    rows, draws = 2 ** int(np.log2(rows)), jax.random.uniform(key, (len(hidden), 1), jnp.float32)
    parts = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
    return jnp.concatenate([_sampled_gradient(head, hidden[p], draws[p]) for p in parts])


@jax.jit
def _sampled_gradient(head: Llama, hidden: jax.Array, draws: jax.Array) -> jax.Array:
    scores, pull_back = jax.vjp(lambda x: logits(head, x), hidden)
    probabilities = jax.nn.softmax(scores)
    running = jnp.cumsum(probabilities, 1)
    drawn = (running < draws * running[:, -1:]).sum(1)
    return pull_back(jax.nn.one_hot(drawn, scores.shape[1], dtype=jnp.float32) - probabilities)[0]


@jax.jit
def _backward(block: Block, stream: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    def layer(name: str, of: Any = block) -> Any:
        module, attribute = name.split(".")
        return getattr(getattr(of, module), attribute)

    def run(stream: jax.Array, nudges: dict[str, jax.Array]) -> jax.Array:
        copy = nnx.clone(block)
        for name, nudge in nudges.items():
            module, attribute = name.split(".")
            setattr(getattr(copy, module), attribute, _Nudged(layer(name, copy), nudge))
        return copy(stream, jnp.int32(0), None)[0]

    zeros = {
        name: jnp.zeros((*stream.shape[:2], layer(name).out_features), stream.dtype)
        for group in GROUPS
        for name in group.layers
    }
    gradient, outputs = jax.vjp(run, stream, zeros)[1](gradient)

    def information(name: str) -> jax.Array:
        power = jnp.square(layer(name).kernel[...].astype(jnp.float32)).mean(0)
        squares = jnp.square(outputs[name][0].astype(jnp.float32))
        return jnp.dot(squares, power, precision=lax.Precision.HIGHEST)

    return gradient, jnp.stack([sum(map(information, group.layers)) for group in GROUPS])


class _Nudged(nnx.Module):
    """Adds zeros to a layer's output, so that their gradient is the output's."""

    def __init__(self, layer: nnx.Linear, nudge: jax.Array) -> None:
        self.layer, self.nudge = layer, nnx.Variable(nudge)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.layer(x) + self.nudge[...]
