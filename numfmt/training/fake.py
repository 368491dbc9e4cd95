"""Operands as `FakeQuantization` rounds them, with counts of what the rounding did."""

import functools

import jax
import jax.numpy as jnp

from numfmt.formats.encoding import straight_through
from numfmt.quant import QArray, dequantize, quantize
from numfmt.quant.scheme import Scheme, SchemeLike
from numfmt.quant.trees import as_leaf
from numfmt.tracing.axes import Axes
from numfmt.training import casting, counters


def activations(x: jax.Array, scheme: SchemeLike | None) -> tuple[jax.Array, jax.Array]:
    """Round `x` along its last axis, if there is a scheme. Return it with its counts."""
    if scheme is None:
        return x, casting.counted_unrounded(x)
    q = quantize(x, scheme)
    return straight_through(_decoded, x, q), casting.counted(x, q)


def weights(w: jax.Array, scheme: SchemeLike) -> tuple[jax.Array, jax.Array]:
    """Round each matrix of `[..., K, N]` along `K`. Return them with their combined counts."""
    if w.ndim > 2:
        rounded, counts = jax.vmap(functools.partial(weights, scheme=scheme))(w)
        return rounded, counters.of_parts(counts)
    q = quantize(w, scheme, 0)
    return straight_through(_decoded, w, q), casting.counted(w, q)


def parameter(w: jax.Array, axes: Axes, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Round `w` as it would be exported. Return it with the counts of each of its matrices."""

    def one_matrix(matrix: jax.Array) -> tuple[QArray, jax.Array]:
        q = quantize(matrix, scheme)
        return q, casting.counted(matrix, q)

    def decoded(_: jax.Array, q: QArray) -> jax.Array:
        # Fused with its use, the decoding could round otherwise than for a stored weight.
        return jax.lax.optimization_barrier(dequantize(q))

    matrices = axes.matrices(w)
    q, counts = jax.vmap(one_matrix)(matrices) if axes.stack else one_matrix(matrices[0])
    rounded = straight_through(decoded, w, as_leaf(q, w.shape, axes))
    stack = [w.shape[axis] for axis in axes.stack]
    return rounded, counts.reshape(*stack, counters.SIZE)


def by_layer(counts: jax.Array, layers: tuple[int, ...]) -> jax.Array:
    """Combine a parameter's counts for a state that is stacked over `layers`.

    If those are not the first axes of the parameter's stack, each layer gets the whole's counts.
    """
    stack = counts.shape[:-1]
    kept = layers if stack[: len(layers)] == layers else ()
    parts = counts.reshape(*kept, -1, counters.SIZE)
    whole = counters.of_parts(jnp.moveaxis(parts, -2, 0))
    return jnp.broadcast_to(whole, (*layers, counters.SIZE))


def _decoded(_: jax.Array, q: QArray) -> jax.Array:
    return dequantize(q)
