"""Causal self-attention with a native backward pass, for calibration.

XLA's backward pass stores and transposes all the scores, which takes longer than the rest of a
block. A `custom_vjp` has no forward mode, so models use this only where they are asked to.
"""

import functools

import jax
import jax.numpy as jnp

from numfmt.native import library
from numfmt.ops.attention import dot_product_attention
from numfmt.quant.kernel_choice import kernel_or

_WIDEST_VECTOR, _KEYS_AT_ONCE = 16, 8  # as in csrc/attention/slabs.h
_PARTS = 4  # of each head's queries, which threads can take apart


def takes(q: jax.Array) -> bool:
    """Say whether `causal_attention` takes these queries."""
    _, length, _, head_dim = q.shape
    is_aligned = length % _KEYS_AT_ONCE == 0 and head_dim % _WIDEST_VECTOR == 0
    return is_aligned and q.dtype == jnp.float32


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, left: int) -> jax.Array:
    """Attend with scaled queries to keys and values of `[batch, groups, length, head_dim]`.

    Each query sees `left` positions before its own.
    """
    return _attended(q, k, v, left)[0]


def _attended(q: jax.Array, k: jax.Array, v: jax.Array, left: int) -> tuple[jax.Array, jax.Array]:
    return dot_product_attention(
        q, k, v, scale=1.0, local_window_size=(left, 0), return_residual=True, heads_first=True
    )


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, left: int) -> tuple[jax.Array, tuple]:
    output, log_sums = _attended(q, k, v, left)
    return output, (q, k, v, output, log_sums)


def _backward(left: int, saved: tuple, cotangent: jax.Array) -> tuple:
    def in_jax(saved: tuple, cotangent: jax.Array) -> tuple:
        _, pull_back = jax.vjp(lambda q, k, v: _attended(q, k, v, left)[0], *saved[:3])
        return pull_back(cotangent)

    return kernel_or(functools.partial(_natively, left), in_jax, saved, cotangent)


causal_attention.defvjp(_forward, _backward)


def _natively(left: int, saved: tuple, cotangent: jax.Array) -> tuple:
    q, k, v, output, log_sums = saved
    batch, groups, length, head_dim = k.shape

    def by_group(x: jax.Array) -> jax.Array:
        grouped = x.reshape(batch, length, groups, -1).swapaxes(1, 2)
        return grouped.reshape(batch * groups, -1, *x.shape[3:])

    overlaps = (cotangent * output).sum(-1)
    heads = batch * groups, length, head_dim
    operands = (
        *map(by_group, (q, cotangent)),
        *(k.reshape(heads), v.reshape(heads)),
        *map(by_group, (log_sums, overlaps)),
    )
    parts = jax.ShapeDtypeStruct((_PARTS, *heads), jnp.float32)
    results = jax.ShapeDtypeStruct(operands[0].shape, jnp.float32), parts, parts
    d_q, d_k, d_v = library.call("attention_gradients", results, operands, [left])
    d_q = d_q.reshape(batch, groups, length, -1).swapaxes(1, 2).reshape(q.shape)
    return d_q, *(functools.reduce(jnp.add, each).reshape(k.shape) for each in (d_k, d_v))
