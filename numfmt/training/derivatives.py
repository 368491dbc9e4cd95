"""The derivatives of a result that was computed from rounded operands.

A first gradient comes from a backward pass in low precision. Every other derivative, in forward
mode or of that gradient, is the dense function's, so the casts pass it straight through.
"""

import functools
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


class DerivativeRule(NamedTuple):
    """A rule for differentiating one operation. Its functions may close over no traced array.

    Attributes:
      dense: the operation in full precision, as `(constants, *operands) -> result`.
      backward: `(constants, saved, cotangent, counts) -> (operands' cotangents, counts)`. The
        counts are the probe's cotangent, or None where the probe is not differentiated.
    """

    dense: Callable[..., jax.Array]
    backward: Callable[[Any, Any, jax.Array, Probe], tuple[tuple[jax.Array, ...], Probe]]


def tangents(
    rule: DerivativeRule,
    operands: tuple,
    constants: Any,
    saved: Any,
    operand_tangents: tuple,
    probe_tangent: Any,
) -> tuple[jax.Array, Any]:
    """Return the tangents of the result and the probe, for a `custom_jvp` with symbolic zeros.

    `constants` holds arrays that have no derivative, and `saved` those that only `rule.backward`
    reads.
    """
    perturbed = [i for i, each in enumerate(operand_tangents) if not isinstance(each, SymbolicZero)]
    is_probed = not isinstance(probe_tangent, SymbolicZero | None)
    # Only a derivative other than the first gradient reads the dense operands. Under `jit`, the
    # compiler drops them from a step that takes no such derivative.
    residuals, structure = jax.tree.flatten((operands, constants, saved))

    def forward(residuals: Arrays, inputs: Arrays, carried: Arrays) -> tuple[jax.Array, Arrays]:
        operands, constants, _ = jax.tree.unflatten(structure, residuals)
        given = dict(zip(perturbed, inputs, strict=True))
        directions = [given.get(i, jnp.zeros_like(each)) for i, each in enumerate(operands)]
        dense = functools.partial(rule.dense, constants)
        return jax.jvp(dense, list(operands), directions)[1], carried

    def dense_gradients(operands: tuple, constants: Any, dy: jax.Array) -> tuple:
        return jax.vjp(functools.partial(rule.dense, constants), *operands)[1](dy)

    def transpose(residuals: Arrays, dy: jax.Array, carried: Arrays) -> tuple[Arrays, Arrays]:
        operands, constants, saved = jax.tree.unflatten(structure, residuals)
        counts = carried[0] if is_probed else None
        gradients, counts = rule.backward(constants, *lax.stop_gradient((saved, dy, counts)))
        gradients = differentiated_as(gradients, dense_gradients, operands, constants, dy)
        return [gradients[i] for i in perturbed], [] if counts is None else [counts]

    inputs = [operand_tangents[i] for i in perturbed]
    carried = [probe_tangent] if is_probed else []
    y_tangent, carried = LinearMap(forward, transpose)(residuals, inputs, carried)
    return y_tangent, carried[0] if is_probed else probe_tangent


def with_counted_gradient(y: jax.Array, probe: Probe) -> tuple[jax.Array, Probe]:
    """Pass on `y` and the probe, whose cotangent then counts the unrounded gradient of `y`."""
    return (y, None) if probe is None else _counted(y, probe)


def with_cast_noted(counts: jax.Array, cast: jax.Array) -> jax.Array:
    """Add the counts of one cast to a probe's cotangent."""
    return counters.noted(counts.reshape(-1), cast).reshape(counts.shape)


@jax.custom_jvp
def _counted(y: jax.Array, probe: jax.Array) -> tuple[jax.Array, Probe]:
    return differentiated_as((y, probe), _counted, y, probe)


def _counted_jvp(primals: tuple, input_tangents: tuple) -> tuple[tuple, tuple]:
    rule = DerivativeRule(lambda _, y: y, _count_gradient)
    return _counted(*primals), tangents(
        rule, primals[:1], (), (), input_tangents[:1], input_tangents[1]
    )


def _count_gradient(
    constants: tuple[()], saved: tuple[()], dy: jax.Array, counts: Probe
) -> tuple[tuple[jax.Array], Probe]:
    if counts is not None:
        counts = with_cast_noted(counts, casting.counted_unrounded(dy))
    return (dy,), counts


_counted.defjvp(_counted_jvp, symbolic_zeros=True)
