"""The factor of a Hessian that says where each rounding error should go."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.ptq.triangular import cholesky, forward_solve

_LEAST_DAMPING = 0.003
_MOST_DAMPING = 10.0
_SHRINKAGE = 6.0  # near the best on unseen text, for each kind of layer


class Factor(NamedTuple):
    """The factors of `hessian = U @ diag(costs) @ U.T`, where `U = I + feedback` is triangular.

    If column `j` is rounded from `w[j] + errors[:j] @ feedback[:j, j]`, the output's squared error
    is the sum of each rounding's, times its cost. That is GPTQ's update, with no inverse taken.
    `damping` is what was needed; infinity means that nothing helped, and there is no feedback.
    """

    feedback: jax.Array
    costs: jax.Array
    damping: jax.Array


class _Attempt(NamedTuple):
    root: jax.Array
    damping: jax.Array
    next_damping: jax.Array


def factored(hessian: jax.Array, damping: jax.Array | float, mean: jax.Array) -> Factor:
    """Factors a Hessian. Damping is a share of `mean`, and rises tenfold while Cholesky fails."""
    root, used = _reversed_root(hessian, damping, mean)
    pivots = jnp.diag(root)[::-1]
    return Factor(jnp.triu(root.T[::-1, ::-1] / pivots[None], 1), pivots**2, used)


def _reversed_root(
    hessian: jax.Array, damping: jax.Array | float, mean: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Gives the Cholesky factor with the inputs in reverse, and the damping that it needed."""
    identity = jnp.eye(len(hessian), dtype=jnp.float32)
    flipped = hessian[::-1, ::-1] / mean

    def failed(root: jax.Array) -> jax.Array:
        pivots = jnp.diag(root)  # whatever is not finite reaches the pivot of its column
        return ~(jnp.isfinite(pivots) & (pivots > 1e-4)).all()

    def attempt(last: _Attempt) -> _Attempt:
        root = cholesky(flipped + last.next_damping * identity)
        return _Attempt(root, last.next_damping, jnp.maximum(10 * last.next_damping, 1e-3))

    def tries_again(last: _Attempt) -> jax.Array:
        is_allowed = (last.next_damping <= _MOST_DAMPING) | (last.next_damping == first)
        return failed(last.root) & is_allowed

    first = jnp.asarray(damping, jnp.float32)
    root, used, _ = lax.while_loop(tries_again, attempt, _Attempt(jnp.nan * identity, first, first))
    return jnp.where(failed(root), identity, root), jnp.where(failed(root), jnp.inf, used)


@jax.jit
def remaining_power(hessian: jax.Array, damping: float) -> jax.Array:
    """Gives what GPTQ leaves of the trace: the output error from a unit error in each column."""
    order = jnp.argsort(-jnp.diag(hessian))
    mean = jnp.diag(hessian).mean()
    return factored(hessian[order][:, order], damping, mean).costs.sum() * mean


@jax.jit
def residual_variances(hessian: jax.Array, damping: jax.Array | float) -> jax.Array:
    """Gives each input's variance after regression on the others, over the mean diagonal."""
    root, _ = _reversed_root(hessian, damping, jnp.diag(hessian).mean())
    inverse = forward_solve(root, jnp.eye(len(hessian), dtype=jnp.float32))
    return 1 / jnp.square(inverse).sum(0)[::-1]


@jax.jit
def shrinkage(hessian: jax.Array, samples: float) -> jax.Array:
    """Gives the damping that suits a Hessian from so many samples.

    Feedback is a regression of each column on the later ones, which overfits in proportion to
    width over samples. The pivots set the scale, as a few outliers may set the diagonal's.
    """
    ratio = len(hessian) / samples
    first = _LEAST_DAMPING + jnp.minimum(ratio, 1) ** 2 / 4  # or too few samples leave no pivots
    costs = factored(hessian, first, jnp.diag(hessian).mean()).costs
    return jnp.minimum(_LEAST_DAMPING + _SHRINKAGE * ratio * jnp.median(costs), _MOST_DAMPING)
