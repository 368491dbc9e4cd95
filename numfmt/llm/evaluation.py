"""Perplexity, KL divergence and top-1 agreement, one window at a time."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.llm.model import Llama, check_vocabulary, hidden_states, logits
from numfmt.quant import Scheme

_LOGITS_AT_ONCE = 7 * 2**20  # 28 MiB, whatever the window's length


@dataclasses.dataclass(frozen=True)
class Score:
    """Means over all predictions. KL is KL(reference || model) in nats, over the vocabulary.

    The standard error is over windows, so it is NaN for a single one.
    """

    perplexity: float
    kl: float
    kl_standard_error: float
    top1_agreement: float


def evaluate(
    reference: Llama,
    others: Sequence[Llama],
    windows: Iterable[np.ndarray],
    on_window: Callable[[], None] = lambda: None,
    kv: Scheme | None = None,
) -> list[Score]:
    """Score `reference` and then each of `others`. `on_window` follows each model's pass.

    With `kv`, the others read their keys and values from a cache in that scheme.
    """
    models = [reference, *others]
    means = np.stack([_window_means(models, window, on_window, kv) for window in windows], 1)
    scores = []
    for loss, kl, agreement in means.swapaxes(1, 2):
        error = kl.std(ddof=1) / math.sqrt(len(kl)) if len(kl) > 1 else math.nan
        with np.errstate(over="ignore"):
            values = np.exp(loss.mean()), kl.mean(), error, agreement.mean()
        scores.append(Score(*map(float, values)))
    return scores


def _window_means(
    models: Sequence[Llama], window: np.ndarray, on_window: Callable[[], None], kv: Scheme | None
) -> np.ndarray:
    """`[models, 3]`: loss, KL and agreement."""
    vocabulary = models[0].config.vocab_size
    check_vocabulary(models[0], window)
    states: list[jax.Array] = []
    for model in models:
        cache = model.init_cache(1, len(window), kv) if kv and states else None
        states.append(hidden_states(model, window[None], cache)[0][0].block_until_ready())
        on_window()
    totals = np.zeros((len(models), 3))
    targets = np.roll(window, -1)  # the last is dropped below; equal chunks compile once
    chunk = 2 ** int(math.log2(max(_LOGITS_AT_ONCE // vocabulary, 16)))
    for start in range(0, len(window) - 1, chunk):
        part = slice(start, start + chunk)
        for index, (model, hidden) in enumerate(zip(models, states, strict=True)):
            predicted = _log_softmax(logits(model, hidden[part]))
            if index == 0:
                expected = predicted
            measures = np.asarray(_measures(expected, predicted, targets[part]), np.float64)
            totals[index] += measures[: len(window) - 1 - start].sum(0)
    return totals / (len(window) - 1)


_log_softmax = jax.jit(jax.nn.log_softmax)


@jax.jit
def _measures(expected: jax.Array, predicted: jax.Array, targets: jax.Array) -> jax.Array:
    loss = -jnp.take_along_axis(predicted, targets[:, None], 1)[:, 0]
    kl = (jnp.exp(expected) * (expected - predicted)).sum(1)
    agrees = expected.argmax(1) == predicted.argmax(1)
    return jnp.stack([loss, kl, agrees.astype(jnp.float32)], 1)
