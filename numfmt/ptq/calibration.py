"""GPTQ for any function."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import IntFormat
from numfmt.ptq import hessians
from numfmt.ptq.gptq import DAMPING, solve
from numfmt.ptq.hessians import Span
from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize, stack
from numfmt.quant.scheme import SchemeLike, is_fitted
from numfmt.quant.trees import along, as_leaf, weights_of
from numfmt.quant.where import Where
from numfmt.reporting import Progress, stages
from numfmt.tracing.axes import Axes
from numfmt.tracing.program import Program, is_packed, traced

_COPIES = 3  # of a Hessian: the total, a batch's, and their sum


def calibrate(
    apply: Callable[[Any, Any], Any],
    params: Any,
    batches: Iterable[Any],
    scheme: SchemeLike,
    method: str = "gptq",
    *,
    loss: Callable[[Any, Any], jax.Array] | None = None,
    where: Where | None = None,
    budget: float = 2**30,
    progress: Progress | None = None,
) -> Any:
    """As `quantize_tree(like=...)`, with each matrix rounded for the inputs that it sees.

    A matrix that sees none, such as an expert that is never chosen, is rounded plainly with a
    warning. A table that is only looked up has no inputs, and is rounded plainly too.

    Args:
      apply: called as `apply(params, batch)`.
      params: dense.
      batches: all are kept, since each group of products takes a pass over them.
      scheme: for the weights.
      method: `"gptq"`, which also searches for each block's scale; or `"rtn"`.
      loss: `loss(result, batch)`. With it, each token counts by its gradient.
      where: as in `quantize_tree`.
      budget: bytes for Hessians. Products are taken in groups that fit, and each group sees the
        outputs of the rounded ones before it.
      progress: called with the stage, the work done and the total.

    Returns:
      The parameters, for `transform`.

    Raises:
      ValueError: if there is no batch or no weight, one Hessian exceeds the budget, or a product
        cannot be rewritten.
    """
    if method not in ("gptq", "rtn"):
        raise ValueError(f"unknown method {method!r}; use gptq or rtn")
    if not (batches := [*batches]):
        raise ValueError("batches must hold at least one batch")
    program, scheme = traced(apply, (params, batches[0])), get_scheme(scheme)
    weights = weights_of(program, where)
    order = [p.weight.leaf for p in program.products if p.flops and p.weight and method != "rtn"]
    multiplied = {leaf: weights[leaf] for leaf in order if leaf in weights}
    done = {
        i: along(program.leaves[i], a, scheme) for i, a in weights.items() if i not in multiplied
    }
    current = {i: dequantize(a) for i, a in enumerate(program.leaves) if isinstance(a, QArray)}
    if sum(map(is_packed, program.leaves)) > len(current):
        raise ValueError("calibrate takes dense parameters and QArrays")
    groups = [*_groups(program, multiplied, budget / (_COPIES * (1 + (loss is not None))))]
    advance = stages(progress)("Calibrating", sum(s.stop - s.start for g in groups for s in g))
    parts: dict[int, list[QArray]] = {leaf: [] for leaf in multiplied}
    for group in groups:
        totals = _totals(apply, program, current, batches, group, loss)
        for span in group:
            w, total = jnp.asarray(program.leaves[span.leaf]), totals.pop(0)
            matrices, name = span.axes.matrices(w), program.paths[span.leaf]
            for index in range(span.start, span.stop):
                label = f"{name}/{index}" if span.axes.stack else name
                hessian = hessians.mixed(total[:, index - span.start])
                parts[span.leaf].append(_rounded(label, matrices[index], hessian, scheme))
                advance()
            if span.stop == len(matrices):
                q = stack(parts[span.leaf]) if span.axes.stack else parts[span.leaf][0]
                done[span.leaf] = as_leaf(q, w.shape, span.axes)
                current[span.leaf] = dequantize(done[span.leaf], w.dtype)
    return program.with_parameters(done)


def searching(scheme: Scheme) -> Scheme:
    # INT8 has so little error to save that clipping costs more, on unseen data.
    gains = scheme.scale_format is not None and scheme.element != IntFormat(8)
    return get_scheme(scheme, scale="search") if gains and not is_fitted(scheme) else scheme


def _groups(program: Program, weights: dict[int, Axes], budget: float) -> Iterator[list[Span]]:
    group: list[Span] = []
    left = budget
    for leaf, axes in weights.items():
        count, _, width = (math.prod(program.avals[leaf].shape[a] for a in each) for each in axes)
        if (size := 4 * width**2) > budget:
            raise ValueError(
                f"a Hessian of {program.paths[leaf]} does not fit the budget; raise that "
                f"{math.ceil(size / budget)}-fold"
            )
        start = 0
        while start < count:
            if left < size:
                yield group
                group, left = [], budget
            stop = int(min(count, start + left // size))
            group.append(Span(leaf, axes, start, stop))
            start, left = stop, left - size * (stop - start)
    yield from [group] if group else []


def _totals(
    apply: Any, program: Program, current: dict[int, Any], batches: list, group: list, loss: Any
) -> list[jax.Array]:
    count = len(program.paths)
    arrays = {
        i: current.get(i, program.leaves[i]) for i in range(count) if program.avals[i] is not None
    }

    @jax.jit
    def of_batch(arrays: dict[int, Any], batch: Any) -> list[jax.Array]:
        own = traced(apply, (program.with_parameters(arrays), batch))
        return hessians.gathered(own, group, loss and (lambda result: loss(result, batch)))

    totals = of_batch(arrays, batches[0])
    for batch in batches[1:]:
        totals = jax.block_until_ready([*map(jnp.add, totals, of_batch(arrays, batch))])
    return totals


def _rounded(name: str, w: jax.Array, hessian: jax.Array, scheme: Scheme) -> QArray:
    cause = "its inputs are not finite"
    if np.any(jnp.diag(hessian) != 0):
        q, damping = solve(w.astype(jnp.float32), hessian, searching(scheme), DAMPING)
        if np.isfinite(damping):
            return q
    else:
        cause = "it saw no inputs, or no product takes its rows whole"
    warnings.warn(f"{name} is rounded plainly: {cause}", stacklevel=3)
    return quantize(w, scheme)
