"""Values that are differentiated as some other function, to any order.

`jax.custom_jvp` alone does not last. When JAX differentiates a `scan`, it inlines such calls in the
body and forgets their rules, so a second derivative would go through the rounding and come out as
zero. JAX keeps a primitive.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Values = TypeVar("Values")
Flat = Callable[..., list[jax.Array]]


def differentiated_as(values: Values, function: Callable[..., Any], *operands: Any) -> Values:
    """`values`, with the derivatives of `function(*operands)`, which has their types.

    `function` runs only when they are differentiated. It may not close over a traced array.
    """
    results, result_structure = jax.tree.flatten(values)
    arguments, structure = jax.tree.flatten(operands)

    def flat(*arguments: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, arguments)))

    results = _primitive.bind(*results, *arguments, function=flat, count=len(results))
    return jax.tree.unflatten(result_structure, results)


def _values(*operands: Any, function: Flat, count: int) -> list[Any]:
    return list(operands[:count])


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, function: Flat, count: int
) -> tuple[list, list]:
    arguments = primals[count:]
    moving = {i: each for i, each in enumerate(tangents[count:]) if not isinstance(each, ad.Zero)}

    def of_moving(changed: dict[int, jax.Array]) -> list[jax.Array]:
        return function(*(changed.get(i, each) for i, each in enumerate(arguments)))

    changes = jax.jvp(of_moving, ({i: arguments[i] for i in moving},), (moving,))[1]
    return _primitive.bind(*primals, function=function, count=count), changes


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, function: Flat, count: int
) -> tuple[list, list]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    moved = [operand if axis is None else jnp.moveaxis(operand, axis, 0) for operand, axis in pairs]
    leading = [None if axis is None else 0 for axis in axes]
    batched = jax.vmap(function, tuple(leading[count:]), leading[:count], axis_size=size)
    return _primitive.bind(*moved, function=batched, count=count), leading[:count]


_primitive = Primitive("numfmt_differentiated_as")
_primitive.multiple_results = True
_primitive.def_impl(_values)
_primitive.def_abstract_eval(_values)
mlir.register_lowering(_primitive, lambda _, *operands, **params: _values(*operands, **params))
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
