"""Perplexity, KL divergence and top-1 agreement, one window at a time."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.llm.cache import cache_scheme
from numfmt.llm.model import Llama, check_vocabulary, hidden_states, likeliest, logits
from numfmt.quant import Scheme
from numfmt.quant.scheme import SchemeLike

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

    def __repr__(self) -> str:
        return (
            f"Score(perplexity={self.perplexity:.3f}, kl={self.kl:.4g} ± "
            f"{self.kl_standard_error:.2g}, top1_agreement={self.top1_agreement:.1%})"
        )


def evaluate(
    reference: Llama,
    others: Sequence[Llama],
    windows: Iterable[ArrayLike],
    *,
    kv: SchemeLike | None = None,
    on_window: Callable[[], None] = lambda: None,
) -> list[Score]:
    """Score `reference`, and then each of `others` against it.

    Args:
      reference: the model that KL and agreement are measured from.
      others: models with its vocabulary; there may be none.
      windows: rows of two or more token ids. Each counts equally, and one is held at a time.
      kv: a scheme for the cache from which the others read their keys and values.
      on_window: called after each model's pass over a window.

    Returns:
      A `Score` for each model, the reference's first.

    Raises:
      ValueError: if vocabularies differ, or there is no window.
    """
    if isinstance(others, Llama):
        raise TypeError("others is a list of models; pass [model]")
    models, scheme = [reference, *others], None if kv is None else cache_scheme(kv)
    if len(sizes := {model.config.vocab_size for model in models}) > 1:
        raise ValueError(f"KL needs one vocabulary, but the models have {sorted(sizes)} ids")
    each = [_window_means(models, np.asarray(window), on_window, scheme) for window in windows]
    if not each:
        raise ValueError("there is no window to score")
    means = np.stack(each, 1)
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
    if window.ndim != 1 or len(window) < 2 or not np.issubdtype(window.dtype, np.integer):
        raise ValueError(
            f"a window is a row of two or more token ids, not {window.dtype} {window.shape}"
        )
    vocabulary = models[0].config.vocab_size
    check_vocabulary(models[0], window)
    if len(window) > (limit := models[0].config.max_length):
        message = f"a window of {len(window)} is over the model's {limit} positions"
        warnings.warn(f"{message} (max_position_embeddings)", stacklevel=2)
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
            predicted = _summary(logits(model, hidden[part]))
            if index == 0:
                expected, chances = predicted, _chances(predicted)
            found = _measures(expected, chances, predicted, targets[part])
            measures = np.asarray(found, np.float64)
            totals[index] += measures[: len(window) - 1 - start].sum(0)
    return totals / (len(window) - 1)


class _Prediction(NamedTuple):
    """The log-probabilities are `scores - top - total`."""

    scores: jax.Array
    top: jax.Array
    total: jax.Array
    best: jax.Array


@functools.partial(jax.jit, donate_argnums=0)
def _summary(scores: jax.Array) -> _Prediction:
    top = scores.max(1)
    total = jnp.log(jnp.exp(scores - top[:, None]).sum(1))
    return _Prediction(scores, top, total, likeliest(scores))


@jax.jit
def _chances(p: _Prediction) -> jax.Array:
    return jnp.exp(p.scores - p.top[:, None] - p.total[:, None])


@jax.jit
def _measures(
    expected: _Prediction, chances: jax.Array, predicted: _Prediction, targets: jax.Array
) -> jax.Array:
    chosen = jnp.take_along_axis(predicted.scores, targets[:, None], 1)[:, 0]
    loss = predicted.total - (chosen - predicted.top)
    shift = predicted.top - expected.top + (predicted.total - expected.total)
    kl = (chances * (expected.scores - predicted.scores + shift[:, None])).sum(1)
    agrees = (expected.best == predicted.best).astype(jnp.float32)
    return jnp.stack([loss, kl, jnp.where(jnp.isnan(shift), jnp.nan, agrees)], 1)
