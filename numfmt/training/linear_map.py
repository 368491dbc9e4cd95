"""A linear function with a transpose of our own choosing, as a JAX primitive.

`jax.custom_vjp` would also let a product choose its backward pass, but it rules out forward mode,
and with it any derivative of a gradient. A `jax.custom_jvp` whose tangent comes from this
primitive has both modes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = list[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class LinearMap:
    """A function that is linear in its inputs, and may depend in any way on its residuals.

    Attributes:
      forward: `(residuals, inputs, carried) -> (output, carried)`.
      transpose: `(residuals, output, carried) -> (inputs, carried)`, on cotangents.

    `carried` is a list of arrays that keep their shapes. Lanes of a `vmap` may share one, and the
    transpose then combines the lanes itself. JAX would sum them.
    """

    forward: Callable[[Arrays, Arrays, Arrays], tuple[jax.Array, Arrays]]
    transpose: Callable[[Arrays, jax.Array, Arrays], tuple[Arrays, Arrays]]

    def __call__(
        self, residuals: Arrays, inputs: Arrays, carried: Arrays
    ) -> tuple[jax.Array, Arrays]:
        avals = jax.make_jaxpr(self.forward)(residuals, inputs, carried).out_avals
        output, *carried = _primitive.bind(
            *residuals,
            *inputs,
            *carried,
            function=self,
            counts=(len(residuals), len(inputs)),
            avals=tuple(avals),
        )
        return output, carried

    def __repr__(self) -> str:
        return "LinearMap"


def _grouped(operands: Sequence[Any], counts: tuple[int, int]) -> tuple[list, list, list]:
    """Split the primitive's operands into the residuals, the inputs and the carried arrays."""
    first = counts[0]
    last = sum(counts)
    return list(operands[:first]), list(operands[first:last]), list(operands[last:])


def _evaluate(
    *operands: jax.Array,
    function: LinearMap,
    counts: tuple[int, int],
    avals: tuple[ShapedArray, ...],
) -> Arrays:
    output, carried = function.forward(*_grouped(operands, counts))
    return [output, *carried]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Arrays, Arrays]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(lambda *operands: _evaluate(*operands, **params), list(primals), tangents)


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    function: LinearMap,
    counts: tuple[int, int],
    avals: tuple[ShapedArray, ...],
) -> list[jax.Array | None]:
    residuals = _grouped(operands, counts)[0]
    output, *carried = (ad.instantiate_zeros(cotangent) for cotangent in cotangents)
    inputs, carried = function.transpose(residuals, output, carried)
    no_cotangents = [None] * len(residuals)
    results = [*no_cotangents, *inputs, *carried]
    return [
        result if ad.is_undefined_primal(operand) else None
        for result, operand in zip(results, operands, strict=True)
    ]


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    function: LinearMap,
    counts: tuple[int, int],
    avals: tuple[ShapedArray, ...],
) -> tuple[Arrays, list[int | None]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    moved = [operand if axis is None else jnp.moveaxis(operand, axis, 0) for operand, axis in pairs]
    residuals, inputs, carried = _grouped(moved, counts)
    residual_axes, input_axes, carried_axes = _grouped(
        [None if axis is None else 0 for axis in axes], counts
    )
    # The transpose of this broadcast sums the cotangents of an input that the lanes share.
    inputs = [
        jnp.broadcast_to(each, (size, *each.shape)) if axis is None else each
        for each, axis in zip(inputs, input_axes, strict=True)
    ]
    in_axes = residual_axes, 0, carried_axes
    out_axes = 0, carried_axes
    batched = LinearMap(
        jax.vmap(function.forward, in_axes, out_axes, axis_size=size),
        jax.vmap(function.transpose, in_axes, out_axes, axis_size=size),
    )
    output, carried = batched(residuals, inputs, carried)
    return [output, *carried], [0, *carried_axes]


_primitive = Primitive("numfmt_linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *operands, avals, **params: avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
