"""The derivatives of a result that was computed from rounded operands.

A first gradient comes from a backward pass in low precision. Every other derivative, in forward
mode or of that gradient, is the dense function's, so the casts pass it straight through.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from numfmt.tracing.differentiating import differentiated_as
from numfmt.training import casting, counters
from numfmt.training.linear_map import Arrays, LinearMap

Probe = jax.Array | None


class Rule(NamedTuple):
    """How to differentiate one operation. Neither function may close over a traced array.

    Attributes:
      dense: the operation in full precision, as a function of the operands.
      backward: `(saved, cotangent, counts) -> (operands' cotangents, counts)`. The counts are the
        probe's cotangent, or None where the probe is not differentiated.
    """

    dense: Callable[..., jax.Array]
    backward: Callable[[Any, jax.Array, Probe], tuple[tuple[jax.Array, ...], Probe]]


def tangents(
    rule: Rule, operands: tuple, saved: Any, operand_tangents: tuple, probe_tangent: Any
) -> tuple[jax.Array, Any]:
    """The tangents of the result and of the probe, for a `jax.custom_jvp` with symbolic zeros.

    `saved` is for `rule.backward`.
    """
    moving = [i for i, each in enumerate(operand_tangents) if not isinstance(each, SymbolicZero)]
    is_probed = not isinstance(probe_tangent, SymbolicZero | None)
    # Only a derivative other than the first gradient reads the dense operands. Under `jit`, the
    # compiler drops them from a step that takes no such derivative.
    residuals, structure = jax.tree.flatten((operands, saved))

    def forward(residuals: Arrays, inputs: Arrays, carried: Arrays) -> tuple[jax.Array, Arrays]:
        operands = jax.tree.unflatten(structure, residuals)[0]
        given = dict(zip(moving, inputs, strict=True))
        directions = [given.get(i, jnp.zeros_like(each)) for i, each in enumerate(operands)]
        return jax.jvp(rule.dense, list(operands), directions)[1], carried

    def dense_gradients(operands: tuple, dy: jax.Array) -> tuple:
        return jax.vjp(rule.dense, *operands)[1](dy)

    def transpose(residuals: Arrays, dy: jax.Array, carried: Arrays) -> tuple[Arrays, Arrays]:
        operands, saved = jax.tree.unflatten(structure, residuals)
        counts = carried[0] if is_probed else None
        gradients, counts = rule.backward(*lax.stop_gradient((saved, dy, counts)))
        gradients = differentiated_as(gradients, dense_gradients, operands, dy)
        return [gradients[i] for i in moving], [] if counts is None else [counts]

    y_tangent, carried = LinearMap(forward, transpose)(
        residuals, [operand_tangents[i] for i in moving], [probe_tangent] if is_probed else []
    )
    return y_tangent, carried[0] if is_probed else probe_tangent


def with_counted_gradient(y: jax.Array, probe: Probe) -> tuple[jax.Array, Probe]:
    """`y` and the probe, whose cotangent notes `y`'s gradient. That gradient is not rounded."""
    return (y, None) if probe is None else _counted(y, probe)


def with_cast_noted(counts: jax.Array, cast: jax.Array) -> jax.Array:
    """A probe's cotangent, with one more cast."""
    return counters.noted(counts.reshape(-1), cast).reshape(counts.shape)


@jax.custom_jvp
def _counted(y: jax.Array, probe: jax.Array) -> tuple[jax.Array, Probe]:
    return differentiated_as((y, probe), _counted, y, probe)


def _counted_jvp(primals: tuple, changes: tuple) -> tuple[tuple, tuple]:
    rule = Rule(lambda y: y, _count_gradient)
    return _counted(*primals), tangents(rule, primals[:1], (), changes[:1], changes[1])


def _count_gradient(_: Any, dy: jax.Array, counts: Probe) -> tuple[tuple[jax.Array], Probe]:
    if counts is not None:
        counts = with_cast_noted(counts, casting.counted_unrounded(dy))
    return (dy,), counts


_counted.defjvp(_counted_jvp, symbolic_zeros=True)
