"""The Hessian of each weight of any function, gathered by rewriting its products."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.native.launch import in_mesh_order, varying, varying_like
from numfmt.ptq.statistics import dot
from numfmt.tracing.axes import Axes
from numfmt.tracing.matrices import Matmul, as_matmul
from numfmt.tracing.program import Program
from numfmt.tracing.rewriting import Rewriter, all_dense, bound
from numfmt.tracing.substitutes import Along, Held, Together, whole
from numfmt.tracing.walk import Product

# Gradients are noisy, so a token counts by a power under 1 of its own; and every token a little.
TRUST, _UNWEIGHTED_SHARE = 0.75, 0.02


class Span(NamedTuple):
    """Matrices `start` to `stop` of a parameter's stack."""

    leaf: int
    axes: Axes
    start: int
    stop: int


def gathered(
    program: Program, spans: Sequence[Span], loss: Callable[[Any], jax.Array] | None
) -> list[jax.Array]:
    """For each span, `[1 or 2, matrices, inputs, inputs]`: plain, and with token weights."""
    by_leaf = {span.leaf: span for span in spans}
    chosen = [p for p in program.products if p.flops and p.weight and p.weight.leaf in by_leaf]
    zeros = {leaf: _zeros(program.avals[leaf].shape, span) for leaf, span in by_leaf.items()}
    leaf_of = {p.name: p.weight.leaf for p in chosen if p.weight}
    # Every use of a leaf adds to one total, which scans carry whole.
    chosen_as = {product: str(leaf_of[product.name]) for product in chosen}

    def run(probes: Mapping[int, jax.Array]) -> tuple[Any, dict[str, jax.Array]]:
        def handler(product: Product, operands: list[Any], total: jax.Array) -> tuple:
            held, span = operands[product.side], by_leaf[leaf_of[product.name]]
            form: Any = as_matmul(product, operands) if isinstance(held, Held) else None
            if form is None or not _takes_whole_rows(form, span, total.shape[-1]):
                return bound(product.eqn, all_dense(operands, product.eqn.invars))[0], total
            x, slots = form.x.astype(jnp.float32), _slots(form, span)
            y = dot(x, form.dense().astype(jnp.float32))
            if loss is not None:
                y = _weighing(y, x, slots, varying_like((x, y), probes[span.leaf]))
            return form.finish(y), total + _summed(
                _added(jnp.zeros_like(total), slots, dot(x.mT, x))
            )

        substitutes = {
            leaf: with_slots(program.leaves[leaf], s.axes) for leaf, s in by_leaf.items()
        }
        state = {str(leaf): each for leaf, each in zeros.items()}
        return Rewriter(chosen, handler, chosen_as).run(program, substitutes, state)

    if loss is None:
        totals = run({})[1]
        return [totals[str(span.leaf)][None] for span in spans]

    def with_loss(probes: Mapping[int, jax.Array]) -> tuple[jax.Array, Any]:
        result, totals = run(probes)
        return loss(result), totals

    weighted, totals = jax.grad(with_loss, has_aux=True)(zeros)
    return [jnp.stack([totals[str(span.leaf)], weighted[span.leaf]]) for span in spans]


def mixed(hessians: jax.Array) -> jax.Array:
    """One matrix's, from `gathered`."""
    if len(hessians) == 1:
        return hessians[0]
    plain, weighted = (jnp.nan_to_num(each / jnp.trace(each)) for each in hessians)
    return weighted + _UNWEIGHTED_SHARE * plain


def _zeros(shape: tuple[int, ...], span: Span) -> jax.Array:
    width = math.prod(shape[axis] for axis in span.axes.inputs)
    return jnp.zeros((span.stop - span.start, width, width), jnp.float32)


def with_slots(w: Any, axes: Axes) -> Together:
    """Each matrix's number goes wherever the matrix does."""
    count = math.prod(w.shape[axis] for axis in axes.stack)
    return Together((whole(w), Along(jnp.arange(count)[:, None], frozenset(axes.stack))))


def _takes_whole_rows(form: Matmul, span: Span, width: int) -> bool:
    return form.origins(form.inputs) <= {*span.axes.inputs} and form.x.shape[-1] == width


def _slots(form: Matmul, span: Span) -> jax.Array:
    """`[batch, matrices that see those rows]`. Those outside the span are out of range."""
    weight: Any = form.weight
    numbers = weight.parts[1].dense(form.factors)
    shape = [form.factors[i].size if i in form.batch else n for i, n in enumerate(numbers.shape)]
    numbers = form.matrices(jnp.broadcast_to(numbers, shape))[:, 0] - span.start
    return jnp.where(numbers < 0, span.stop, numbers)


def _added(total: jax.Array, slots: jax.Array, hessians: jax.Array) -> jax.Array:
    total = varying_like((slots, hessians), total)
    each = jnp.broadcast_to(hessians[:, None], slots.shape + total.shape[1:])
    return total.at[slots].add(each, mode="drop")


def _summed(x: jax.Array) -> jax.Array:
    return lax.psum(x, axes) if (axes := in_mesh_order(varying(x))) else x


@jax.custom_vjp
def _weighing(y: jax.Array, x: jax.Array, slots: jax.Array, probe: jax.Array) -> jax.Array:
    """`y`. The probe's cotangent is the Hessian, with each row counted by its gradient."""
    return y


def _weighted(saved: tuple, dy: jax.Array) -> tuple:
    x, slots, probe = saved
    weights = jnp.square(dy).sum(-1, keepdims=True) ** TRUST
    return dy, None, None, _added(jnp.zeros_like(probe), slots, dot((x * weights).mT, x))


_weighing.defvjp(lambda y, *saved: (y, saved), _weighted)
