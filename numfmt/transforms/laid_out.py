"""Prepared or lossless matrices in place of a dense parameter. Only their stack can be indexed."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed, decompress
from numfmt.ops.experts import has_grouped_kernel
from numfmt.ops.prepared import Prepared, columns
from numfmt.quant.qarray import leaf_bytes, static
from numfmt.tracing.axes import Axes
from numfmt.tracing.matrices import Matmul
from numfmt.tracing.program import Packed
from numfmt.tracing.substitutes import Along
from numfmt.tracing.views import Factors
from numfmt.transforms.quantized import Multiply, MustDecode, times


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LaidOut(Packed):
    """The `Substitute` for a prepared or lossless weight.

    Attributes:
      matrices: the weight, as `[..., inputs, outputs]`.
      shape: that of the parameter which it stands for.
      axes: which of that parameter's axes are the stack, the outputs and the inputs.
    """

    matrices: Prepared | Compressed
    shape: tuple[int, ...] = static()
    axes: Axes = static()

    @classmethod
    def of(cls, w: Prepared | Compressed) -> "LaidOut":
        """Wrap a weight that has the shape of the parameter, with its outputs last."""
        shape = w.shape
        every = tuple(range(len(shape)))
        if isinstance(w, Prepared) or len(w._shape) == 2:
            return cls(w, shape, Axes(every[:-2], every[-1:], every[-2:-1]))
        if w._transposed or w._base.ndim:
            raise ValueError(f"{w} is no matrix; compress it in the shape that the function takes")
        flat = dataclasses.replace(w, _shape=(math.prod(shape[:-1]), math.prod(shape[-1:])))
        return cls(flat, shape, Axes((), every[-1:], every[:-1]))

    @property
    def nbytes(self) -> int:
        return leaf_bytes(self)

    def taken(self, factors: Factors, position: int, index: Any) -> Any:
        stack, outputs, _ = self._places(factors)
        if position in stack:
            at = (*[slice(None)] * stack.index(position), index)
            return self._with(jax.tree.map(lambda leaf: leaf[at], self._stacked(factors)))
        by_column = isinstance(self.matrices, Prepared) and not self.matrices._lossless
        if [position] != outputs or stack or isinstance(index, slice) or not by_column:
            raise ValueError(
                "only whole matrices can be taken from a lossless or a prepared weight"
            )
        rows = columns(self._stacked(factors), jnp.asarray(index))
        rows = rows if position == 0 else jnp.moveaxis(rows, -1, 0)
        return Along(rows[..., None], frozenset(range(len(self.shape))))

    def dense(self, factors: Factors) -> jax.Array:
        w = self._stacked(factors)
        places = self._places(factors)
        decode: Any = _decoded
        for _ in places.stack:
            decode = jax.vmap(decode)
        order = places.stack + places.outputs + places.inputs
        values = decode(w).reshape([factors[place].size for place in order])
        return values.transpose([order.index(place) for place in range(len(factors))])

    def sharded(self, factors: Factors, spec: list[Any], counts: list[int]) -> tuple[Any, Any]:
        stack = self._places(factors).stack
        if any(names for place, names in enumerate(spec) if place not in stack):
            raise ValueError("shard_map splits a lossless or a prepared matrix")
        return self._with(self._stacked(factors)), jax.P(*(spec[place] for place in stack))

    def multiplied(self, product: Matmul, multiply: Multiply) -> jax.Array:
        """Compute the product as `[batch, rows, outputs]`, or raise `MustDecode`."""
        stack, outputs, inputs = self._places(product.factors)
        w = self._stacked(product.factors, flat=True)
        if isinstance(w, Compressed) and product.inputs == outputs:
            w = w.mT
            inputs, outputs = outputs, inputs
        if product.inputs != inputs or stack[: len(product.batch)] != product.batch:
            raise MustDecode(
                f"it is stored as matrices of {w.shape[-2:]}, and contracted otherwise"
            )
        free = [place for place in stack if place not in product.batch]
        if not free:
            return times(product.x, w, multiply)
        y = multiply(product.x.repeat(product.size(free), 0), w)  # every matrix takes every row
        order = free + outputs
        y = jnp.moveaxis(y.reshape(len(product.x), -1, *y.shape[1:]), 1, 2)
        y = y.reshape(*y.shape[:2], *(product.factors[place].size for place in order))
        y = y.transpose(0, 1, *(2 + order.index(place) for place in product.outputs))
        return y.reshape(*y.shape[:2], -1)

    def groups(self, product: Matmul) -> Prepared | None:
        """Return the stack, if the grouped kernel can take it as it lies."""
        stack, outputs, inputs = self._places(product.factors)
        as_stored = (product.batch, product.inputs) == (stack, inputs)
        if not as_stored or [len(stack), len(outputs), len(inputs)] != [1, 1, 1]:
            return None
        w = self._stacked(product.factors)
        return w if has_grouped_kernel(w) else None

    def _with(self, matrices: Any) -> "LaidOut":
        return dataclasses.replace(self, matrices=matrices)

    def _places(self, factors: Factors) -> Any:
        """List the places in `factors` of the stack, of the outputs and of the inputs."""
        places: Any = (
            [place for place, factor in enumerate(factors) if factor.origin in group]
            for group in self.axes
        )
        return Axes(*places)

    def _stacked(self, factors: Factors, flat: bool = False) -> Any:
        """Give the matrices a leading axis for each factor of the stack, or if `flat`, just one."""
        stack = [factors[place].size for place in self._places(factors).stack]
        if flat and stack:
            stack = [math.prod(stack)]
        old = len(self.matrices.shape) - 2
        return jax.tree.map(lambda leaf: leaf.reshape(*stack, *leaf.shape[old:]), self.matrices)


def _decoded(w: Prepared | Compressed) -> jax.Array:
    """Decode one matrix, as `[outputs, inputs]`."""
    stored = w._layout if isinstance(w, Prepared) else w
    if isinstance(stored, Compressed):
        return decompress(stored).T
    return columns(w, jnp.arange(w.shape[1]))  # type: ignore[arg-type]
