"""Causal attention with grouped queries: a JAX form, and a native kernel for float32 on CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.native import library
from numfmt.quant import platforms
from numfmt.quant.sharding import is_sharded

_NO_WINDOW = 2**31 - 1


def attend(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array, window: int | None) -> jax.Array:
    """Mixed values in the shape of `q`, or NaN if its positions run past those of `k`.

    Args:
      q: `[batch, length, heads, head_dim]`, for the positions from `start` on.
      k: `[batch, groups, positions, head_dim]`.
      v: like `k`.
      start: an int32.
      window: how many positions a query sees, its own included; None for all before it.
    """
    usable = q.dtype == k.dtype == v.dtype == jnp.float32 and not is_sharded((q, k, v))
    if not usable or library.why_not() or q.shape[-1] % library.library().lanes:
        return in_jax(q, k, v, start, window)
    return _fastest(q, k, v, start, window)


def in_jax(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array, window: int | None) -> jax.Array:
    batch, length, _, head_dim = q.shape
    positions = start + jnp.arange(length, dtype=start.dtype)
    age = positions[:, None] - jnp.arange(k.shape[2], dtype=start.dtype)[None]
    visible = age >= 0 if window is None else (age >= 0) & (age < window)
    grouped = q.swapaxes(1, 2).reshape(batch, k.shape[1], -1, length, head_dim) * head_dim**-0.5
    scores = einsum("bgqtd,bgsd->bgqts", grouped, k)
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores, -jnp.inf))
    mixed = einsum("bgqts,bgsd->bgqtd", weights.astype(v.dtype), v).astype(v.dtype)
    # A write past the end would have been moved back, over earlier positions.
    mixed = jnp.where(start + length > k.shape[2], jnp.nan, mixed)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def einsum(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # The default precision would let a GPU round float32 operands to 10 mantissa bits.
    options = {"precision": lax.Precision.HIGHEST, "preferred_element_type": jnp.float32}
    return jnp.einsum(pattern, a, b, **options)  # type: ignore[call-overload]


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _fastest(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array, window: int | None) -> jax.Array:
    def native(q: jax.Array, k: jax.Array, v: jax.Array, start: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct(q.shape, q.dtype)
        operands = q, k, v, start.astype(jnp.int32)
        return library.call("attention", result, operands, [min(window or _NO_WINDOW, _NO_WINDOW)])

    default = functools.partial(in_jax, window=window)
    return platforms.on_platforms(q, k, v, start, cpu=native, default=default)


@_fastest.defjvp
def _(window: int | None, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    *operands, start = primals
    return jax.jvp(lambda q, k, v: in_jax(q, k, v, start, window), tuple(operands), tangents[:3])
