"""Cholesky's factorization and triangular systems, in float32.

On a CPU, JAX calls LAPACK for these, whose threads keep spinning on the cores that XLA then needs.
The native kernels share XLA's threads.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from numfmt.native import library
from numfmt.quant.kernel_choice import kernel_or


def cholesky(matrix: jax.Array) -> jax.Array:
    """Gives the upper triangular `r` with `r.T @ r == matrix`.

    If there is none, the end of the diagonal is NaN.
    """

    def native(matrix: jax.Array) -> jax.Array:
        return library.call("cholesky", _like(matrix), [matrix], [])

    return kernel_or(native, lambda matrix: jnp.linalg.cholesky(matrix, upper=True), matrix)


def forward_solve(r: jax.Array, b: jax.Array) -> jax.Array:
    """Gives `x` with `r.T @ x == b`, for an upper triangular `r`."""

    def native(r: jax.Array, b: jax.Array) -> jax.Array:
        return library.call("triangular_solve", _like(b), [r, b], [])

    return kernel_or(native, lambda r, b: solve_triangular(r, b, trans="T"), r, b)


def positive_definite_solve(matrix: jax.Array, b: jax.Array) -> jax.Array:
    """Gives `x` with `matrix @ x == b`."""
    r = cholesky(matrix)
    # Back substitution is forward substitution, with the unknowns in reverse.
    return forward_solve(r.T[::-1, ::-1], forward_solve(r, b)[::-1])[::-1]


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, jnp.float32)
