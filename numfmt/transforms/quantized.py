"""A `QArray` in place of a dense parameter."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.quant import QArray, dequantize, shaping
from numfmt.quant.blocks import block_shape
from numfmt.quant.storage import merged, moves_inputs
from numfmt.tracing.matrices import Matmul
from numfmt.tracing.substitutes import sizes
from numfmt.tracing.views import Factors

Multiply = Callable[[jax.Array, Any], jax.Array]
WRONG_AXIS = (
    "it does not contract the axis that its weight's blocks run along; "
    "quantize_tree(..., like=(apply, x)) finds the right one"
)


class Unfit(Exception):
    """A weight that must be decoded for a product, and why."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    q: QArray

    def taken(self, factors: Factors, position: int, index: Any) -> "Quantized":
        return Quantized(self.q.reshape(sizes(factors))[(*[slice(None)] * position, index)])

    def dense(self, factors: Factors) -> jax.Array:
        return dequantize(self.q)

    def sharded(self, factors: Factors, spec: list[Any], counts: list[int]) -> tuple[Any, Any]:
        q = self.q.reshape(sizes(factors))
        inner = shaping.quantized_axes(q)
        if any(spec[axis] for axis in inner[1:]):
            raise ValueError("shard_map splits its blocks")
        q, kept = merged(q), [a for a in range(len(spec)) if a not in inner[1:]]
        stored = [kept[q._axes.index(axis - q.ndim)] for axis in range(q.ndim)]
        names, parts = [spec[axis] for axis in stored], [counts[axis] for axis in stored]
        if parts[-2:-1] > [1] and q.data.shape[-2] % (parts[-2] * shaping.tile_rows(q)):
            q = shaping.by_row(q)
        length = q.shape[q.axis]
        block = 1 if isinstance(q.scheme.block, str) else block_shape(q.scheme.block, (length,))[0]
        bits = q.scheme.element.bits
        whole_bytes = [
            length * bits,
            *[length // block * bits] * (block > 1 and not q.scheme.symmetric),
        ]
        aligned = length % (parts[-1] * block) == 0 and not any(
            n % (8 * parts[-1]) for n in whole_bytes
        )
        if parts[-1] > 1 and (not aligned or moves_inputs(q) or q.scheme.nested):
            raise ValueError("shard_map splits its blocks")

        def of(name: str, leaf: jax.Array) -> Any:
            own = names[: leaf.ndim - shaping.PER_TENSOR.get(name, 0)]
            return jax.P(
                *(each if size > 1 else None for each, size in zip(own, leaf.shape, strict=False))
            )

        specs = shaping.changed(q, ("data", *shaping.PER_BLOCK, *shaping.PER_TENSOR), of)
        return Quantized(q), Quantized(specs)

    def multiplied(self, product: Matmul, multiply: Multiply) -> jax.Array:
        """`[batch, rows, outputs]`."""
        try:
            q, x = self.q.reshape(sizes(product.factors)), product.x
        except ValueError as error:  # its blocks run along an axis of length 1
            raise Unfit(WRONG_AXIS) from error
        inner = [*shaping.quantized_axes(q)]
        if inner == product.outputs and q.scheme.transposable and not moves_inputs(q):
            return times(x, as_stack(q, product.batch, product.inputs), multiply)
        if not {*inner} <= {*product.inputs}:
            raise Unfit(WRONG_AXIS)
        # Any contracted axis that blocks do not run along is a batch axis, which is then summed.
        summed = [place for place in product.inputs if place not in inner]
        w = as_stack(q, product.batch + summed, product.outputs).mT
        if not summed:
            return times(x, w, multiply)
        before = product.size([place for place in summed if place < inner[0]])
        x = x.reshape(*x.shape[:2], before, product.size(inner), -1).transpose(0, 2, 4, 1, 3)
        y = times(x.reshape(-1, *x.shape[3:]).astype(jnp.float32), w, multiply)
        return y.reshape(len(x), -1, *y.shape[1:]).sum(1)


def as_stack(q: QArray, first: list[int], second: list[int]) -> QArray:
    """`[first, second, quantized]`, or a matrix if there is no first."""
    inner = shaping.quantized_axes(q)
    places = [axis for axis in range(q.ndim) if axis not in inner[1:]]
    shape = [math.prod(q.shape[axis] for axis in group) for group in (first, second, inner)]
    order = [places.index(axis) for axis in (*first, *second, inner[0])]
    return shaping.transposed(merged(q), order).reshape(shape[not first :])


def times(x: jax.Array, w: Any, multiply: Multiply) -> jax.Array:
    return multiply(x[0], w)[None] if len(w.shape) == 2 else multiply(x, w)
