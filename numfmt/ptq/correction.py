"""Moving a layer's weights to make up for earlier errors (Arai and Ichikawa, 2025)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.ptq.products import cross
from numfmt.ptq.triangular import positive_definite_solve


class Regression(NamedTuple):
    """The totals of half of the inputs `X`, whose outputs fall short by `E`.

    Attributes:
      hessian: `X.T @ X`.
      cross: `X.T @ E`.
    """

    hessian: jax.Array
    cross: jax.Array


@jax.jit
def corrected(w: jax.Array, first: Regression, second: Regression, damping: jax.Array) -> jax.Array:
    """Moves `w` so that `X @ w.T` makes up for the errors of both halves.

    The regression overfits, so the move is shortened by how well each half predicts the other.
    """
    hessian = first.hessian + second.hessian
    unit = 1 / jnp.diag(hessian).mean()
    ridge = damping * jnp.eye(len(hessian), dtype=jnp.float32)
    halves = [(half.hessian * unit, half.cross * unit) for half in (first, second)]

    def fitted(hessian: jax.Array, target: jax.Array) -> jax.Array:
        return positive_definite_solve(hessian + ridge, target)

    gain = spread = jnp.float32(0)
    for own, (other, target) in halves, halves[::-1]:
        move = fitted(*own)
        gain += (move * target).sum()
        spread += (move * cross(other, move)).sum()
    share = jnp.clip(gain / spread, 0, 1)
    # Both halves together have half the variance of one.
    move = 2 * share / (1 + share) * fitted(hessian * unit, halves[0][1] + halves[1][1])
    return jnp.where(jnp.isfinite(move).all(), w + move.T, w)
