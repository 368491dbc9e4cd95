"""Which axes of each parameter a program contracts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numfmt.tracing.program import Program
from numfmt.tracing.views import gathered_axis
from numfmt.tracing.walk import Product, dot_numbers


class Axes(NamedTuple):
    """A parameter's axes, as a stack of `[outputs, inputs]` matrices. `inputs` are adjacent."""

    stack: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    def matrices(self, w: Any) -> Any:
        """`[matrices, outputs, inputs]`."""
        return w.transpose(self.stack + self.outputs + self.inputs).reshape(self.sizes(w.shape))

    def restored(self, matrices: Any, shape: Sequence[int]) -> Any:
        """Undoes `matrices`, for a parameter of this shape."""
        order = self.stack + self.outputs + self.inputs
        unflattened = matrices.reshape([shape[axis] for axis in order])
        return unflattened.transpose([order.index(axis) for axis in range(len(order))])

    def sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The counts of matrices, outputs and inputs in a parameter of this shape."""
        count, outputs, inputs = (math.prod(shape[axis] for axis in group) for group in self)
        return count, outputs, inputs


def axes_of(product: Product, rank: int) -> Axes | None:
    """None if the weight was computed from the parameter, or one axis is partly contracted."""
    view, eqn = product.weight, product.eqn
    if view is None or view.factors is None:
        return None
    batch: Any = ()
    if product.kind == "gather":  # a row is what a tied output head would contract
        inner: Any = [axis for axis in range(len(view.axes)) if axis != gathered_axis(eqn)]
    elif product.kind == "conv":
        inner = eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        inner, batch = (pair[product.side] for pair in dot_numbers(eqn))
    if product.kind == "ragged_dot":
        batch = eqn.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
    free = [axis for axis in range(len(view.axes)) if axis not in (*inner, *batch)]
    factors = view.factors
    summed, batched, kept = (
        {factors[i].origin for axis in group for i in view.axes[axis]}
        for group in (inner, batch, free)
    )
    if not summed or summed & (batched | kept):
        return None
    others = batched | kept | (view.picked - summed)
    first = min(axis for axis in summed if not others & {*range(axis, max(summed))})
    inputs = tuple(range(first, max(summed) + 1))
    stack = tuple(sorted((batched | view.picked) - kept - {*inputs}))
    return Axes(stack, tuple(a for a in range(rank) if a not in stack + inputs), inputs)


def contracted_axes(program: Program, products: list[Product] | None = None) -> dict[int, Any]:
    """By leaf, for each parameter that a product takes: the axes of its costliest use, or None."""
    found: dict[int, Axes | None] = {}
    for product in sorted(
        program.products if products is None else products, key=lambda p: p.flops
    ):
        if product.weight is not None:
            leaf = product.weight.leaf
            found[leaf] = axes_of(product, program.avals[leaf].ndim) or found.get(leaf)
    return dict(sorted(found.items()))
