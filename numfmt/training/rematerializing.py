"""Make `jax.checkpoint` treat the result of a low-precision product as that of a dot.

Its policies know a product by the primitive `dot_general`. Ours may be a kernel, or a dot that
scales follow. So the result passes through an identity, which asks the policy about a dot.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import Saveable
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval


def as_dot_result(y: jax.Array, x: jax.Array, w: jax.Array, batched: bool) -> jax.Array:
    """Return `y`, which a policy then saves if it would save the dot of `x` and `w`."""
    # A policy may tell dots apart by their batch axes, and experts count as having none.
    batch = (1,) if batched and x.ndim == 2 else ()
    operands = tuple(ShapedArray((*batch, *each.shape[-2:]), each.dtype) for each in (x, w))
    return _primitive.bind(y, operands=operands)


def _identity(y: Any, *, operands: tuple[ShapedArray, ...]) -> Any:
    return y


def _split(
    policy: Callable[..., Any], unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Say how `jax.checkpoint` divides the equation between its forward and its backward pass.

    The results are the equation of each pass, whether the output is unknown in the first, whether
    the second computes it, and the variables that must be saved for that.
    """
    (y,) = eqn.invars
    needed = [y] if isinstance(y, Var) and not available[0] else []
    if unknown[0]:
        return None, eqn, [True], [True], needed
    operands = eqn.params["operands"]
    batch = tuple(range(operands[0].ndim - 2))
    contracted = (len(batch) + 1,), (len(batch),)
    decision = policy(
        lax.dot_general_p,
        *operands,
        dimension_numbers=(contracted, (batch, batch)),
        precision=None,
        preferred_element_type=operands[0].dtype,
        out_sharding=None,
    )
    if decision is True or decision is Saveable:
        return eqn, None, [False], [False], []
    return eqn, eqn, [False], [True], needed


_primitive = Primitive("numfmt_dot_result")
_primitive.def_impl(_identity)
_primitive.def_abstract_eval(_identity)
mlir.register_lowering(_primitive, lambda _, y, **params: [y])
ad.defjvp(_primitive, lambda tangent, y, **params: tangent)
batching.defvectorized(_primitive)
partial_eval.partial_eval_jaxpr_custom_rules[_primitive] = _split
