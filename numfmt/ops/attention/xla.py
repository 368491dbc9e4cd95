"""Attention in plain JAX: a chunk of positions at a time, with an online softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.native.launch import varying_like
from numfmt.ops.attention import chunks
from numfmt.ops.attention.problem import MASKED, Operands, Options, Results
from numfmt.quant import QArray

_LEAST_CHUNK, _MOST_CHUNK = 128, 2048
_STEPS = 16  # A chunk grows with the cache, as each step costs an accelerator a few launches.


class _Softmax(NamedTuple):
    """For each query: its greatest score so far, and the sums of weights and of weighted values."""

    top: jax.Array
    total: jax.Array
    mixed: jax.Array


def attend(operands: Operands, options: Options) -> Results:
    """Attend. Inside, queries and scores are `[batch, groups, heads in a group, length, ...]`."""
    query = operands.query
    if not query.size or not operands.key.size:
        residual = jnp.full(query.shape[:-1], MASKED, query.dtype)
        return jnp.zeros_like(query), residual if options.has_residual else None
    work = _Work(operands, options)
    top, total, mixed = work.softmax()
    output = mixed / jnp.where(total == 0, 1, total)[..., None]
    is_counted = work.is_counted[:, None, None]
    if work.may_see_nothing():
        sees_nothing = (top <= MASKED) & (total == total) & is_counted
        zeros = varying_like(operands, jnp.zeros_like(mixed[:, :, 0, 0]))
        mean = lax.cond(sees_nothing.any(), lambda: work.mean_value(zeros), lambda: zeros)
        output = jnp.where(sees_nothing[..., None], mean[:, :, None, None], output)
    if options.is_ragged:
        output = jnp.where(is_counted[..., None], output, 0)

    def ungrouped(x: jax.Array) -> jax.Array:
        return lax.collapse(jnp.moveaxis(x, 3, 1), 2, 4).astype(query.dtype)

    if not options.has_residual:
        return ungrouped(output), None
    return ungrouped(output), ungrouped(top + jnp.log(jnp.where(total == 0, 1, total)))


class _Work:
    """The steps of one call."""

    def __init__(self, operands: Operands, options: Options) -> None:
        self.operands = operands
        self.options = options
        query, key, value = operands[:3]
        batch, length, _, head_dim = query.shape
        self.capacity = key.shape[options.position_axis]
        self.groups = key.shape[options.head_axis]
        self.size = _chunk_size(operands, options)
        self.wide = operands.scale.dtype
        is_alike = all(isinstance(x, QArray) or x.dtype == query.dtype for x in (key, value))
        self.dtype = query.dtype if is_alike else self.wide
        grouped = query.reshape(batch, length, self.groups, -1, head_dim)
        self.query = jnp.moveaxis(grouped, 1, 3).astype(self.dtype)

        # Each query sees the keys from `first` up to `end`. These are `[batch, length]`.
        offset, queries, keys = jnp.split(operands.sequences, 3, 1)
        index = jnp.arange(length, dtype=jnp.int32)[None]
        self.is_counted = index < queries
        self.first = offset + index - options.left
        end = jnp.minimum(offset + index + options.right + 1, keys)
        self.end = jnp.where(self.is_counted, end, 0)

    def may_see_nothing(self) -> bool:
        """Say whether some query might see no key."""
        options = self.options
        has_masks = self.operands.mask is not None or self.operands.bias is not None
        is_past_the_keys = self.query.shape[3] - options.left > self.capacity
        is_shifted = min(options.left, options.right) < 0
        return has_masks or options.is_ragged or is_past_the_keys or is_shifted

    def softmax(self) -> _Softmax:
        """Take in each chunk that some query sees."""
        if self.size == self.capacity:
            return self._taken_in(None, 0, 0)
        rows = self.query.shape[:-1]
        nothing = _Softmax(
            top=jnp.full(rows, MASKED, self.wide),
            total=jnp.zeros(rows, self.wide),
            mixed=jnp.zeros(self.query.shape, self.wide),
        )

        def step(state: _Softmax, start: jax.Array, fresh: jax.Array) -> _Softmax:
            is_seen = ((self.first < start + self.size) & (self.end > fresh)).any()
            return lax.cond(is_seen, self._taken_in, lambda state, *_: state, state, start, fresh)

        return self._over_chunks(step, varying_like(self.operands, nothing))

    def mean_value(self, zeros: jax.Array) -> jax.Array:
        """Average all the values of each head."""

        def step(total: jax.Array, start: Any, fresh: Any) -> jax.Array:
            is_fresh = self._positions(start) >= fresh
            values = self._chunk(self.operands.value, start).astype(self.wide)
            return total + jnp.where(is_fresh[None, None, :, None], values, 0).sum(2)

        whole = self.size == self.capacity
        return (step(zeros, 0, 0) if whole else self._over_chunks(step, zeros)) / self.capacity

    def _over_chunks(self, step: Callable[..., Any], state: Any) -> Any:
        """Call `step(state, start, fresh)`. The last chunk repeats what is before `fresh`."""

        # The backward pass decodes each chunk again, or else it would keep them all.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def body(state: Any, fresh: jax.Array) -> tuple[Any, None]:
            return step(state, jnp.minimum(fresh, self.capacity - self.size), fresh), None

        return lax.scan(body, state, jnp.arange(0, self.capacity, self.size, dtype=jnp.int32))[0]

    def _positions(self, start: Any) -> jax.Array:
        return start + jnp.arange(self.size, dtype=jnp.int32)

    def _chunk(self, x: Any, start: Any) -> jax.Array:
        """Decode keys or values to `[batch, groups, size, head_dim]`."""
        chunk = chunks.decoded(x, self.options.position_axis, start, self.size, self.dtype)
        return chunk if self.options.heads_first else chunk.swapaxes(1, 2)

    def _like_scores(self, x: jax.Array, start: Any) -> jax.Array:
        """Cut a chunk from the bias or the mask, and group its heads."""
        if x.shape[3] > self.size:
            x = lax.dynamic_slice_in_dim(x, start, self.size, 3)
        return x.reshape(x.shape[0], min(x.shape[1], self.groups), -1, *x.shape[2:])

    def _product(self, pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
        # The default precision would let a GPU round float32 operands to 10 mantissa bits.
        return jnp.einsum(pattern, a, b, precision="highest", preferred_element_type=self.wide)

    def _taken_in(self, state: _Softmax | None, start: Any, fresh: Any) -> _Softmax:
        _, key, value, bias, mask, _, scale = self.operands
        positions = self._positions(start)[None, None]
        first = jnp.maximum(self.first, fresh)[..., None]
        is_visible = (positions >= first) & (positions < self.end[..., None])
        keys = self._chunk(key, start)
        values = self._chunk(value, start)
        if self.options.is_ragged:  # What no query sees may be NaN, which a zero would not cancel.
            is_used = is_visible.any(1)[:, None, :, None]
            keys = jnp.where(is_used, keys, 0)
            values = jnp.where(is_used, values, 0)

        scores = self._product("bgqtd,bgsd->bgqts", self.query, keys) * scale
        if cap := self.options.cap:
            scores = cap * jnp.tanh(scores / cap)
        if bias is not None:
            scores += self._like_scores(bias, start).astype(self.wide)
        is_visible = is_visible[:, None, None]
        if mask is not None:
            is_visible &= self._like_scores(mask, start)
        scores = jnp.where(is_visible, scores, MASKED)

        top = jnp.maximum(lax.stop_gradient(scores).max(-1), MASKED if state is None else state.top)
        weights = jnp.exp(scores - top[..., None])
        mixed = self._product("bgqts,bgsd->bgqtd", weights.astype(self.dtype), values)
        if state is None:
            return _Softmax(top, weights.sum(-1), mixed)
        kept = jnp.exp(state.top - top)
        total = state.total * kept + weights.sum(-1)
        return _Softmax(top, total, state.mixed * kept[..., None] + mixed)


def _chunk_size(operands: Operands, options: Options) -> int:
    """Choose how many positions to decode at a time."""
    axis = options.position_axis
    stored = operands.key, operands.value
    capacity = operands.key.shape[axis]
    wanted = max(capacity // _STEPS, _LEAST_CHUNK)
    if not any(isinstance(x, QArray) for x in stored):  # a chunk may be as large as the queries
        wanted = max(wanted, operands.query.shape[1])
    wanted = min(wanted, _MOST_CHUNK, capacity)
    unit = math.lcm(*(chunks.unit(x, axis) for x in stored))
    if unit == 1:
        return wanted
    # Blocks run along the positions, so chunks cannot overlap.
    sizes = (size for size in range(unit, max(wanted, unit) + 1, unit) if capacity % size == 0)
    return max(sizes, default=capacity)
