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


class MustDecode(Exception):
    """Raised for a weight that a product cannot take packed. The message says why."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """The `Substitute` for a `QArray`."""

    q: QArray

    def taken(self, factors: Factors, position: int, index: Any) -> "Quantized":
        before = (slice(None),) * position
        return Quantized(self.q.reshape(sizes(factors))[(*before, index)])

    def dense(self, factors: Factors) -> jax.Array:
        return dequantize(self.q)

    def sharded(self, factors: Factors, spec: list[Any], counts: list[int]) -> tuple[Any, Any]:
        q = self.q.reshape(sizes(factors))
        inner = shaping.quantized_axes(q)
        if any(spec[axis] for axis in inner[1:]):
            raise ValueError("shard_map splits its blocks")
        q = merged(q)
        kept = [axis for axis in range(len(spec)) if axis not in inner[1:]]
        stored = [kept[q._axes.index(axis - q.ndim)] for axis in range(q.ndim)]
        names = [spec[axis] for axis in stored]
        parts = [counts[axis] for axis in stored]
        splits_rows = len(parts) > 1 and parts[-2] > 1
        if splits_rows and q.data.shape[-2] % (parts[-2] * shaping.tile_rows(q)):
            q = shaping.by_row(q)
        if parts[-1] > 1 and not _splits_between_blocks(q, parts[-1]):
            raise ValueError("shard_map splits its blocks")

        def spec_of_leaf(name: str, leaf: jax.Array) -> Any:
            own = names[: leaf.ndim - shaping.PER_TENSOR.get(name, 0)]
            pairs = zip(own, leaf.shape, strict=False)
            return jax.P(*(each if size > 1 else None for each, size in pairs))

        specs = shaping.changed(q, ("data", *shaping.PER_BLOCK, *shaping.PER_TENSOR), spec_of_leaf)
        return Quantized(q), Quantized(specs)

    def multiplied(self, product: Matmul, multiply: Multiply) -> jax.Array:
        """Compute the product as `[batch, rows, outputs]`, or raise `MustDecode`."""
        try:
            q = self.q.reshape(sizes(product.factors))
        except ValueError as error:  # Its blocks run along an axis of length 1.
            raise MustDecode(WRONG_AXIS) from error
        x = product.x
        inner = list(shaping.quantized_axes(q))
        if inner == product.outputs and q.scheme.transposable and not moves_inputs(q):
            return times(x, as_stack(q, product.batch, product.inputs), multiply)
        if not set(inner) <= set(product.inputs):
            raise MustDecode(WRONG_AXIS)
        # Any contracted axis that blocks do not run along is a batch axis, which is then summed.
        summed = [place for place in product.inputs if place not in inner]
        w = as_stack(q, product.batch + summed, product.outputs).mT
        if not summed:
            return times(x, w, multiply)
        before = product.size([place for place in summed if place < inner[0]])
        x = x.reshape(*x.shape[:2], before, product.size(inner), -1).transpose(0, 2, 4, 1, 3)
        y = times(x.reshape(-1, *x.shape[3:]).astype(jnp.float32), w, multiply)
        return y.reshape(len(x), -1, *y.shape[1:]).sum(1)


def _splits_between_blocks(q: QArray, parts: int) -> bool:
    """Say whether equal parts of the quantized axis each hold whole blocks and whole bytes."""
    scheme = q.scheme
    if moves_inputs(q) or scheme.nested:
        return False
    length = q.shape[q.axis]
    block = 1 if isinstance(scheme.block, str) else block_shape(scheme.block, (length,))[0]
    packed_counts = [length]
    if block > 1 and not scheme.symmetric:
        packed_counts.append(length // block)  # Zero points are packed too.
    whole_bytes = all(count * scheme.element.bits % (8 * parts) == 0 for count in packed_counts)
    return whole_bytes and length % (parts * block) == 0


def as_stack(q: QArray, first: list[int], second: list[int]) -> QArray:
    """Regroup the axes as `[first, second, quantized]`, or as a matrix if `first` is empty."""
    inner = shaping.quantized_axes(q)
    places = [axis for axis in range(q.ndim) if axis not in inner[1:]]
    shape = [math.prod(q.shape[axis] for axis in group) for group in (first, second, inner)]
    order = [places.index(axis) for axis in (*first, *second, inner[0])]
    return shaping.transposed(merged(q), order).reshape(shape if first else shape[1:])


def times(x: jax.Array, w: Any, multiply: Multiply) -> jax.Array:
    """Multiply `[batch, rows, inputs]` by a stack, or by one matrix if the batch has length 1."""
    return multiply(x[0], w)[None] if len(w.shape) == 2 else multiply(x, w)
