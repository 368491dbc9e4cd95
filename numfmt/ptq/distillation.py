"""Tuning a quantized model's scales, norms and biases against the original's predictions."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from numfmt.quant import QArray, dequantize
from numfmt.quant.blocks import spread
from numfmt.quant.decoding import in_place, stored_terms, stored_values
from numfmt.quant.scale_codes import encode_scales
from numfmt.reporting import Progress, stages

_RATE_AT_UNIT_KL = 1.5e-3  # KL is a squared error, so steps go with its root
_CHECKS = 4
_PATIENCE = 2  # checks with no gain
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.99, eps=1e-20)


class State(NamedTuple):
    """How far a descent has come.

    Attributes:
      moves: shaped like `no_moves`.
      optimizer: Adam's state.
      best: the moves of the least held-out loss.
      losses: that loss at the start, and at each check.
    """

    moves: Any
    optimizer: optax.OptState
    best: Any
    losses: np.ndarray


def distill(
    apply: Callable[[Any, Any], jax.Array],
    original: Any,
    quantized: Any,
    batches: Iterable[Any],
    held_out: Iterable[Any],
    *,
    learning_rate: float | None = None,
    progress: Progress | None = None,
) -> Any:
    """Tunes `quantized` for the least KL divergence from `original`.

    Scales of 16 bits or more move, and so do dense vectors, such as norms and biases. Codes, types
    and sizes stay. The result is the best of several checks on `held_out`, the start included.

    Args:
      apply: `apply(params, batch)` gives logits, with classes last. It gets dense parameters.
      original: dense parameters.
      quantized: the same tree, with some leaves as `QArray`s.
      batches: each is one step of Adam.
      held_out: batches for early stopping.
      learning_rate: the first step's size, as a share of each value. It falls to zero. By default,
        0.0015 times the square root of the held-out KL at the start.
      progress: called with the stage, the work done and the total.

    Returns:
      A tree like `quantized`.

    Raises:
      ValueError: if there is no batch of either kind, or nothing to tune.

    Examples:
      >>> import numfmt as nf
      >>> w, *batches = jax.random.normal(jax.random.key(0), (3, 32, 32))
      >>> q = nf.quantize(w, "int4")
      >>> tuned = distill(lambda w, x: x @ w.T, w, q, batches[1:], held_out=batches[:1])
      >>> bool((tuned.codes == q.codes).all())
      True
    """
    batches = [*batches]
    held_out = [*held_out]
    if not batches or not held_out:
        raise ValueError("batches and held_out must each hold at least one batch")
    check_rate(learning_rate)
    if not any(each.size for each in jax.tree.leaves(no_moves(quantized))):
        raise ValueError("there is nothing to tune: no scale of 16 bits or more, and no vector")

    def loss(moves: Any, params: Any, teacher: Any, batch: Any) -> jax.Array:
        return divergence(apply(teacher, batch), apply(dense(params, moves), batch)).mean()

    value = jax.jit(loss)
    gradient = jax.jit(jax.grad(loss))
    *_, last = descent(
        quantized,
        lambda moves, batch: gradient(moves, quantized, original, batch),
        lambda params: np.mean([value(no_moves(params), params, original, b) for b in held_out]),
        batches,
        learning_rate,
        stages(progress)("Distilling", len(batches)),
    )
    return moved(quantized, last.best)


def check_rate(learning_rate: float | None) -> None:
    if learning_rate is not None and not 0 < learning_rate <= 1:
        raise ValueError(f"the learning rate is over 0 and at most 1, not {learning_rate}")


def divergence(expected: jax.Array, predicted: jax.Array) -> jax.Array:
    """Gives the KL divergence between two sets of logits, whose classes are last."""
    p, q = (jax.nn.log_softmax(each.astype(jnp.float32)) for each in (expected, predicted))
    return jnp.where(p == -jnp.inf, 0, jnp.exp(p) * (p - q)).sum(-1)


def descent(
    params: Any,
    gradient: Callable[[Any, Any], Any],
    held_out_loss: Callable[[Any], Any],
    batches: Sequence[Any],
    rate: float | None,
    on_step: Callable[..., Any],
    state: State | None = None,
) -> Iterator[State]:
    """Gives the state at the start and after each check. It goes on from any of them."""
    if state is None:
        state = first_state(params, held_out_loss(params))
    yield state
    rate = rate or _RATE_AT_UNIT_KL * max(float(state.losses[0]), 0) ** 0.5
    parts = np.array_split(np.arange(len(batches)), min(_CHECKS, len(batches)))
    for steps in parts[len(state.losses) - 1 :]:
        if len(state.losses) - _least(state.losses) > _PATIENCE:
            return
        moves, optimizer = state.moves, state.optimizer
        for step in steps.tolist():
            size = rate * (1 - step / len(batches))
            stepped = _step(moves, optimizer, gradient(moves, batches[step]), size)
            moves, optimizer = jax.block_until_ready(stepped)
            on_step()
        losses = np.append(state.losses, np.float32(held_out_loss(moved(params, moves))))
        best = moves if _least(losses) == len(losses) - 1 else state.best
        state = State(moves, optimizer, best, losses)
        yield state


def first_state(params: Any, loss: float) -> State:
    """Gives the state before any step, where the held-out loss is `loss`."""
    zeros = no_moves(params)
    return State(zeros, _ADAM.init(zeros), zeros, np.array([loss], np.float32))


def no_moves(params: Any) -> Any:
    """Gives zeros for each leaf that is tuned, and an empty array for each other."""

    def zeros(leaf: Any) -> jax.Array:
        if isinstance(leaf, QArray):
            # A coarser scale would lose the move, or take one that the codes were not chosen for.
            fmt = None if leaf.scheme.nested else leaf.scheme.scale_format
            return jnp.zeros(leaf._scale.shape if fmt and fmt.bits >= 16 else 0, jnp.float32)
        tuned = jnp.ndim(leaf) == 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.zeros(len(leaf) if tuned else 0, jnp.float32)

    return _each(zeros, params)


def dense(params: Any, moves: Any) -> Any:
    """Decodes the parameters and moves them, in a way that has a gradient."""

    def one(leaf: Any, move: jax.Array) -> Any:
        if not isinstance(leaf, QArray):
            return _vector(leaf, move) if move.size else leaf
        if not move.size:
            return dequantize(leaf)
        values = stored_values(leaf)
        return in_place(leaf, values * spread(jnp.exp(move), leaf.scheme.block, values.shape))

    return _each(one, params, moves)


def moved(params: Any, moves: Any) -> Any:
    """Moves the parameters, and rounds them to their stored types."""
    return _each(lambda leaf, move: _moved(leaf, move) if move.size else leaf, params, moves)


def _moved(leaf: Any, move: jax.Array) -> Any:
    if not isinstance(leaf, QArray):
        return _vector(leaf, move).astype(leaf.dtype)
    q = leaf
    fmt = q.scheme.scale_format
    assert fmt is not None

    def scaled(terms: Any) -> jax.Array:
        return encode_scales(stored_terms(q, terms) * jnp.exp(move), fmt).view(terms.dtype)

    scale, offset = jax.tree.map(scaled, (q._scale, q._offset))
    return dataclasses.replace(q, _scale=scale, _offset=offset)


def _vector(leaf: Any, move: jax.Array) -> jax.Array:
    """A value near zero still moves, by a share of the others' size."""
    values = jnp.asarray(leaf, jnp.float32)
    return values + move * (jnp.abs(values) + jnp.abs(values).mean() / 4)


@jax.jit
def _step(moves: Any, optimizer: optax.OptState, gradient: Any, size: float) -> tuple:
    finite = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradient)
    directions, optimizer = _ADAM.update(finite, optimizer)
    return optax.tree.add_scale(moves, -size, directions), optimizer


def _least(losses: np.ndarray) -> int:
    return int(np.nan_to_num(losses, nan=np.inf).argmin())


def _each(function: Callable[..., Any], params: Any, *rest: Any) -> Any:
    return jax.tree.map(function, params, *rest, is_leaf=lambda leaf: isinstance(leaf, QArray))
