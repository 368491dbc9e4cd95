"""Rounding a matrix a few rows at a time, so that later rows make up for earlier ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.packing import pad_axis
from numfmt.ptq.cholesky import factored
from numfmt.ptq.statistics import dot
from numfmt.ptq.triangular import forward_solve

_TURNS = 16  # a turn for each row would gain under 1% more


class Turns(NamedTuple):
    """A block LDL factor of the outputs' Hessian.

    Attributes:
      rows: `[turns, size]`. Those past the matrix's end are padding.
      feedback: `[turns, turns * size, size]`: how each earlier row's error moves a turn's rows.
    """

    rows: jax.Array
    feedback: jax.Array


@jax.jit
def turns_of(w: jax.Array, hessian: jax.Array, damping: float | jax.Array) -> Turns:
    """Orders the rows, the costliest first. An unusable Hessian gives no feedback."""
    size = -(-len(w) // _TURNS)
    costs = pad_axis(jnp.diag(hessian) * jnp.square(w).mean(1), size)
    rows = jnp.argsort(-costs)
    mean = jnp.diag(hessian).mean()
    padded = pad_axis(pad_axis(hessian, size, 0), size)
    padded += jnp.diag(jnp.where(jnp.arange(len(rows)) < len(w), 0, mean))
    feedback = factored(padded[rows][:, rows], damping, mean).feedback
    identity = jnp.eye(size, dtype=jnp.float32)

    def of_turn(start: jax.Array) -> jax.Array:
        incoming = lax.dynamic_slice_in_dim(feedback, start, size, 1)
        own = identity + lax.dynamic_slice_in_dim(incoming, start, size)
        return dot(incoming, forward_solve(own, identity).T)

    return Turns(rows.reshape(-1, size), lax.map(of_turn, jnp.arange(0, len(rows), size)))


def in_turns(solver: Callable[..., Any], columns: jax.Array, by_row: Any, turns: Turns) -> Any:
    """Runs `solver(columns, by_row)` on each turn's rows, and joins its results.

    The solver gives its errors and its result. Every array has the rows along its last axis.
    """
    count = columns.shape[1]
    size = turns.rows.shape[1]

    def step(errors: jax.Array, turn: tuple) -> tuple[jax.Array, Any]:
        index, (rows, feedback) = turn
        w, own = jax.tree.map(lambda a: a.take(rows, -1, mode="clip"), (columns, by_row))
        shift = dot(errors, feedback)
        error, result = solver(w + shift, own)
        return lax.dynamic_update_slice_in_dim(errors, error - shift, index * size, 1), result

    errors = jnp.zeros((len(columns), turns.rows.size), jnp.float32)
    results = lax.scan(step, errors, (jnp.arange(len(turns.rows)), turns))[1]
    place = jnp.argsort(turns.rows.ravel())[:count]
    return jax.tree.map(
        lambda a: jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1)[..., place], results
    )
