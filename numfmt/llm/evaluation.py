"""Perplexity, KL divergence and top-1 agreement, one window at a time."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.llm.devices import each_window
from numfmt.llm.layers.cache import cache_scheme
from numfmt.llm.model import (
    Decoder,
    check_vocabulary,
    embedded,
    hidden_states,
    is_streamed,
    likeliest,
    logits,
    run_block,
)
from numfmt.quant import Scheme
from numfmt.quant.scheme import SchemeLike

_LOGITS_AT_ONCE = 7 * 2**20  # 28 MiB, whatever the window's length
Model = Callable[[Any], Any]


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
    reference: Model,
    others: Sequence[Model],
    windows: Iterable[ArrayLike],
    *,
    kv: SchemeLike | None = None,
    on_window: Callable[[], None] = lambda: None,
) -> list[Score]:
    """Score `reference`, and then each of `others` against it.

    Args:
      reference: the model that KL and agreement are measured from. A model is a `Decoder`, or any
        function from `[1, length]` tokens to `[1, length, vocabulary]` logits.
      others: models with its vocabulary; there may be none.
      windows: rows of two or more token ids. Each counts equally. They are spread over the devices.
      kv: a scheme for the cache from which the others read their keys and values.
      on_window: called after each model's pass over a window.

    Returns:
      A `Score` for each model, the reference's first.

    Raises:
      ValueError: if vocabularies differ, or there is no window.
    """
    if callable(others):
        raise TypeError("others is a list of models; pass [model]")
    models, scheme = [reference, *others], None if kv is None else cache_scheme(kv)
    if scheme and not all(isinstance(model, Decoder) for model in others):
        raise ValueError("kv is for a Decoder; a function keeps its own cache")
    if len(sizes := {m.config.vocab_size for m in models if isinstance(m, Decoder)}) > 1:
        raise ValueError(f"KL needs one vocabulary, but the models have {sorted(sizes)} ids")
    # A streamed model reads its blocks once, for all the windows.
    at_once = None if any(map(is_streamed, models)) else jax.local_device_count()
    each, checked = [], (_checked(models, np.asarray(window)) for window in windows)
    while batch := [*itertools.islice(checked, at_once)]:
        states = [_states(m, batch, scheme if i else None, on_window) for i, m in enumerate(models)]
        each += [
            _window_means(models, *pair)
            for pair in zip(batch, zip(*states, strict=True), strict=True)
        ]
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


def _checked(models: Sequence[Model], window: np.ndarray) -> np.ndarray:
    if window.ndim != 1 or len(window) < 2 or not np.issubdtype(window.dtype, np.integer):
        raise ValueError(
            f"a window is a row of two or more token ids, not {window.dtype} {window.shape}"
        )
    for model in [each for each in models if isinstance(each, Decoder)][:1]:
        check_vocabulary(model, window)
        if len(window) > (limit := model.config.max_length):
            message = f"a window of {len(window)} is over the model's {limit} positions"
            warnings.warn(f"{message} (max_position_embeddings)", stacklevel=2)
    return window


def _states(model: Model, windows: list[np.ndarray], kv: Scheme | None, on_window: Any) -> list:
    """For each window, a decoder's last hidden states, or a function's logits."""
    if not isinstance(model, Decoder):
        states = [_given_logits(model, window) for window in windows]
    elif kv is not None:
        states = [
            hidden_states(model, w[None], model.init_cache(1, len(w), kv))[0] for w in windows
        ]
    else:
        states = [embedded(model, window[None]) for window in windows]
        for block in model.layers:
            states = [*each_window(through, block, states)]
            if is_streamed(model):  # or blocks would be read faster than they are used
                jax.block_until_ready(states)
    for state in states:
        state.block_until_ready()
        on_window()
    return [state[0] for state in states]


def through(block: Any, stream: jax.Array) -> jax.Array:
    return run_block(block, stream, np.int32(0), None)[0]


def _given_logits(function: Model, window: np.ndarray) -> jax.Array:
    scores = jnp.asarray(function(window[None]), jnp.float32)
    if (
        scores.shape[:-1] != (1, len(window))
        or window.min() < 0
        or window.max() >= scores.shape[-1]
    ):
        raise ValueError(
            f"a model must give [1, {len(window)}, vocabulary] logits that cover the window's "
            f"tokens, not {scores.shape}"
        )
    return scores


def _window_means(
    models: Sequence[Model], window: np.ndarray, states: Sequence[jax.Array]
) -> np.ndarray:
    """`[models, 3]`: loss, KL and agreement."""
    each = zip(models, states, strict=True)
    vocabulary, *others = {
        m.config.vocab_size if isinstance(m, Decoder) else s.shape[-1] for m, s in each
    }
    if others:
        raise ValueError(
            f"KL needs one vocabulary, but the models have {vocabulary} and {others[0]} ids"
        )
    totals = np.zeros((len(models), 3))
    targets = np.roll(window, -1)  # the last is dropped below; equal chunks compile once
    chunk = 2 ** int(math.log2(max(_LOGITS_AT_ONCE // vocabulary, 16)))
    for start in range(0, len(window) - 1, chunk):
        part = slice(start, start + chunk)
        for index, (model, hidden) in enumerate(zip(models, states, strict=True)):
            own = hidden[part]
            predicted = _summary(logits(model, own) if isinstance(model, Decoder) else own.copy())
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
