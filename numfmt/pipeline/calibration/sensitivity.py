"""How much an error at each token, in each layer, would change the model's predictions."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.llm import Decoder
from numfmt.llm.devices import each_window
from numfmt.llm.evaluation import through
from numfmt.llm.files.naming import EMBEDDING, HEAD
from numfmt.llm.model import embedded, logits, with_blocks
from numfmt.pipeline.calibration import tapping
from numfmt.pipeline.calibration.layer_groups import groups_of
from numfmt.ptq.hessians import TRUST
from numfmt.ptq.statistics import dot, with_products
from numfmt.tracing.matrices import Matmul

_LOGITS_AT_ONCE, _MOST_OUTPUTS = 2**23, 8192


class Sensitivities(NamedTuple):
    """From the gradient of the log-probability of tokens drawn from the model itself.

    Attributes:
      tokens: `[blocks, groups, windows, length]`: the Fisher information of each group's outputs.
        Each output counts by the power of its weights, since its rounding error grows with that.
        A stack of experts has only a total, which is spread over the tokens.
      lookups: the Hessian of the embedding's rows.
    """

    tokens: np.ndarray
    lookups: np.ndarray


def sensitivities(
    model: Decoder,
    windows: np.ndarray,
    on_block: Callable[[], Any],
    whole_vocabulary: bool = False,
    on_hessians: Callable[[int, dict[int, jax.Array]], None] | None = None,
) -> Sensitivities:
    """`on_hessians` gets each block's number, and the Hessians of its groups' outputs."""
    groups = [tuple(g.layers for g in groups_of(model.config, i)) for i in range(len(model.layers))]
    found = np.zeros((len(groups), max(map(len, groups)), *windows.shape), np.float32)
    streams, head = [embedded(model, window[None]) for window in windows], with_blocks(model, [])
    with tempfile.TemporaryDirectory() as folder:  # all the blocks' inputs would fill memory
        for depth, block in enumerate(model.layers):
            np.save(Path(folder, str(depth)), np.stack(streams))
            streams = [*each_window(through, block, streams)]
        gradients = [
            _head_gradient(head, x[0], jax.random.key(i), whole_vocabulary)[None]
            for i, x in enumerate(streams)
        ]
        streams.clear()
        for depth in reversed(range(len(groups))):
            inputs = np.load(Path(folder, f"{depth}.npy")).view(model.dtype)
            block, totals = model.layers[depth], dict[int, jax.Array]()
            wanted = _worth_a_hessian(block, groups[depth], windows.size) if on_hessians else ()
            results = each_window(_backward(groups[depth], wanted), block, inputs, gradients)
            for index, (gradient, information, rows) in enumerate(results):
                gradients[index], found[depth, : len(information), index] = gradient, information
                totals = {n: with_products(totals.get(n), r, r) for n, r in rows.items()}
            if on_hessians:
                on_hessians(depth, totals)
            on_block()
    lookups = None
    for gradient in gradients:
        rows = gradient[0].astype(jnp.float32) * model.config.embedding_scale
        lookups = with_products(lookups, rows, rows)
    return Sensitivities(found, np.asarray(lookups))


def table_hessians(model: Decoder, head: jax.Array, found: Sensitivities) -> dict[str, jax.Array]:
    """`head` is the Hessian of the head's inputs. A tied table has the sum of both."""
    lookups = jnp.asarray(found.lookups)
    return (
        {EMBEDDING: head + lookups} if model.lm_head is None else {HEAD: head, EMBEDDING: lookups}
    )


def _worth_a_hessian(block: Any, groups: tuple, tokens: int) -> tuple[int, ...]:
    """An MLP's inner width is costly, and pays only with many tokens. Experts have too few."""
    kernels = [[tapping.kernel_of(block, name) for name in each] for each in groups]
    widest = max(3 * kernels[0][0].shape[-2], min(tokens // 8, _MOST_OUTPUTS))
    return tuple(
        number
        for number, each in enumerate(kernels)
        if each[0].ndim == 2 and sum(kernel.shape[1] for kernel in each) <= widest
    )


def _head_gradient(head: Decoder, hidden: jax.Array, key: jax.Array, whole: bool) -> jax.Array:
    draws = jax.random.uniform(key, (len(hidden), 1), jnp.float32)
    parts = in_parts(len(hidden), head.config.vocab_size)
    return jnp.concatenate([_drawn_gradient(head, hidden[p], draws[p], whole) for p in parts])


def in_parts(length: int, vocabulary: int) -> list[slice]:
    """Of a window, so that few logits are held at once."""
    rows = 2 ** int(np.log2(max(_LOGITS_AT_ONCE // vocabulary, 1)))
    return [slice(start, start + rows) for start in range(0, length, rows)]


@functools.partial(jax.jit, static_argnums=3)
def _drawn_gradient(head: Decoder, hidden: jax.Array, draws: jax.Array, whole: bool) -> jax.Array:
    scores, pull_back = jax.vjp(lambda x: logits(head, x), hidden)
    probabilities, words = jax.nn.softmax(scores), scores.shape[1]
    if whole:  # it has the same covariance, and no rare word's large gradient
        # Each token shifts one row of signs, as drawing them all would cost more than the head.
        signs = jax.random.rademacher(jax.random.key(0), (2 * words,), jnp.float32)
        starts = (draws[:, 0] * words).astype(jnp.int32)
        drawn = jax.vmap(lambda start: lax.dynamic_slice_in_dim(signs, start, words))(starts)
        drawn *= jnp.sqrt(probabilities)
        return pull_back(drawn - probabilities * drawn.sum(1, keepdims=True))[0]
    running = jnp.cumsum(probabilities, 1)
    drawn = (running < draws * running[:, -1:]).sum(1)
    return pull_back(jax.nn.one_hot(drawn, words, dtype=jnp.float32) - probabilities)[0]


@functools.cache
def _backward(groups: tuple[tuple[str, ...], ...], wanted: tuple[int, ...]) -> Callable[..., Any]:
    """Gives the input's gradient, each group's information, and the wanted groups' gradients."""

    def tap(_: str, form: Matmul, probes: tuple) -> tuple[jax.Array, tuple]:
        power = jnp.square(form.dense()[0].astype(jnp.float32)).mean(0)
        y = _probed(tapping.product(form), power, probes[0])
        return y if probes[1] is None else y + probes[1][None].astype(y.dtype), probes

    @jax.jit
    def backward(block: Any, stream: jax.Array, gradient: jax.Array) -> tuple:
        def zeros(*shape: int) -> jax.Array:
            return jnp.zeros((stream.shape[1], *shape), jnp.float32)

        probes = {
            name: (zeros(), zeros(tapping.kernel_of(block, name).shape[1]) if n in wanted else None)
            for n, each in enumerate(groups)
            for name in each
        }
        pull_back = jax.vjp(lambda x, p: tapping.tapped(block, x, p, tap)[0], stream, probes)[1]
        gradient, found = pull_back(gradient)
        information = jnp.stack([sum(found[name][0] for name in each) for each in groups])
        # A few tokens have most of the gradient, but its direction there says no more.
        weights = jnp.where(information > 0, information ** (-TRUST / 2), 0)[..., None]
        rows = {
            n: jnp.concatenate([found[name][1] for name in groups[n]], 1) * weights[n]
            for n in wanted
        }
        return gradient, information, rows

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
