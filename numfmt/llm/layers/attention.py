"""Causal attention with grouped queries, from the projections' outputs to the mixed values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.llm.layers.cache import Channels, KeysValues, check_fits, joined
from numfmt.llm.layers.kernels import natively_on_cpu
from numfmt.llm.rope import rotate
from numfmt.native import library

Rotations = tuple[jax.Array, jax.Array] | None
_PLAIN_CHANNELS = Channels(), Channels()
_NO_WINDOW = 2**31 - 1


def attend(
    qkv: jax.Array,
    rotations: Rotations,
    past: KeysValues | None,
    start: jax.Array,
    *,
    groups: int,
    window: int | None,
    cap: float | None = None,
    channels: tuple[Channels, Channels] = _PLAIN_CHANNELS,
) -> tuple[jax.Array, KeysValues | None]:
    """`[batch, length, heads, head_dim]`, or NaN if the cache is too short; and the longer cache.

    Args:
      qkv: `[batch, length, heads + 2 * groups, head_dim]`, for the positions from `start` on.
      rotations: the cosines and sines of those positions, or None.
      past: the cache's keys and values, or None to attend within these positions.
      start: an int32.
      groups: the heads that keys and values have.
      window: how many positions a query sees, its own included; None for all before it.
      cap: the size of a tanh that the scores go through, or None.
      channels: what a quantized cache takes out of the keys and of the values.
    """
    for stored in past or ():
        check_fits(stored, (qkv.shape[0], groups, qkv.shape[3]), qkv.dtype)
    operands = qkv, rotations, past, start
    reference = functools.partial(in_jax, groups=groups, window=window, cap=cap, channels=channels)
    plain = all(isinstance(a, jax.Array) and a.dtype == jnp.float32 for a in (qkv, *(past or ())))
    if cap or not plain or library.why_not() or qkv.shape[-1] % library.library().lanes:
        return reference(*operands)
    return natively_on_cpu(
        functools.partial(_native, groups=groups, window=window), reference, *operands
    )


def in_jax(
    qkv: jax.Array,
    rotations: Rotations,
    past: KeysValues | None,
    start: jax.Array,
    *,
    groups: int,
    window: int | None,
    cap: float | None = None,
    channels: tuple[Channels, Channels] = _PLAIN_CHANNELS,
) -> tuple[jax.Array, KeysValues | None]:
    batch, length, width, head_dim = qkv.shape
    q, k, v = lax.split(qkv, (width - 2 * groups, groups, groups), 2)
    if rotations is not None:
        q, k = rotate(q, *rotations), rotate(k, *rotations)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    if past is not None:
        k, keys = joined(past[0], k, start, channels[0])
        v, values = joined(past[1], v, start, channels[1])
        past = keys, values

    positions = start + jnp.arange(length, dtype=start.dtype)
    age = positions[:, None] - jnp.arange(k.shape[2], dtype=start.dtype)[None]
    visible = age >= 0 if window is None else (age >= 0) & (age < window)
    grouped = q.swapaxes(1, 2).reshape(batch, groups, -1, length, head_dim) * head_dim**-0.5
    scores = einsum("bgqtd,bgsd->bgqts", grouped, k)
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores, -jnp.inf))
    mixed = einsum("bgqts,bgsd->bgqtd", weights.astype(v.dtype), v).astype(v.dtype)
    # A write past the end would have been moved back, over earlier positions.
    mixed = jnp.where(start + length > k.shape[2], jnp.nan, mixed)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(q.shape), past


def einsum(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # The default precision would let a GPU round float32 operands to 10 mantissa bits.
    options: Any = {"precision": lax.Precision.HIGHEST, "preferred_element_type": jnp.float32}
    return jnp.einsum(pattern, a, b, **options)


def _native(
    qkv: jax.Array,
    rotations: Rotations,
    past: Any,
    start: jax.Array,
    *,
    groups: int,
    window: int | None,
) -> tuple[jax.Array, KeysValues | None]:
    batch, length, width, head_dim = qkv.shape
    mixed = jax.ShapeDtypeStruct((batch, length, width - 2 * groups, head_dim), jnp.float32)
    positions = length if past is None else past[0].shape[2]
    stored = jax.ShapeDtypeStruct((batch, groups, positions, head_dim), jnp.float32)
    operands = qkv, *(rotations or (None, None)), start.astype(jnp.int32), *(past or (None, None))
    y, keys, values = library.call(
        "attention",
        (mixed, stored, stored),
        operands,
        [min(window or _NO_WINDOW, _NO_WINDOW)],
        aliases=None if past is None else {4: 1, 5: 2},
    )
    return y, None if past is None else (keys, values)
