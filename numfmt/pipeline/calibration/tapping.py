"""Reading, and rounding, the inputs of a block's layers, by rewriting its products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.llm.evaluation import through
from numfmt.ops.activations import rounded_inputs
from numfmt.ptq import Statistics
from numfmt.ptq.hessians import with_slots
from numfmt.quant import Scheme
from numfmt.tracing.axes import Axes
from numfmt.tracing.matrices import Matmul, as_matmul
from numfmt.tracing.program import traced
from numfmt.tracing.rewriting import Rewriter

# From a layer's name, its product and its state, to `[1, rows, outputs]` and that state.
Tap = Callable[[str, Matmul, Any], tuple[jax.Array, Any]]


def tapped(
    block: Any, stream: jax.Array, states: dict[str, Any], tap: Tap
) -> tuple[jax.Array, dict]:
    """The block's output, with `tap` in place of the product of each layer that has a state."""
    program = traced(through, (block, stream))
    leaves = {
        i: name for i, path in enumerate(program.paths) if (name := _layer_of(path)) in states
    }
    layers = {
        p: leaves[p.weight.leaf] for p in program.products if p.weight and p.weight.leaf in leaves
    }

    def handler(product: Any, operands: list[Any], state: Any) -> tuple[jax.Array, Any]:
        form = as_matmul(product, operands)
        y, state = tap(layers[product], form, state)
        return form.finish(y), state

    def numbered(kernel: jax.Array) -> Any:
        return with_slots(kernel, Axes((0,) * (kernel.ndim > 2), (), ()))

    substitutes = {index: numbered(program.leaves[index]) for index in leaves}
    return Rewriter(layers, handler, layers).run(program, substitutes, states)


def product(form: Matmul) -> jax.Array:
    return jnp.matmul(form.x, form.dense().astype(form.x.dtype), precision=lax.Precision.HIGHEST)


@functools.cache
def observer(watched: tuple[str, ...], activations: Scheme | None, samples: bool = False) -> Any:
    """A function of a window. It gives statistics of the watched layers' inputs, with one row for
    each expert; or, if none is watched, the block's output."""

    @jax.jit
    def observe(shared: tuple, stream: jax.Array, weights: jax.Array) -> Any:
        block, scales = shared  # which has each layer that rounds its inputs

        def tap(layer: str, form: Matmul, state: Any) -> tuple[jax.Array, Any]:
            if layer in watched:
                (total, rows), x = state, form.x[0].astype(jnp.float32)
                is_expert = len(total.amax) > 1  # whose rows are not the window's tokens
                seen = Statistics.init(x.shape[1]).update(
                    x, None if is_expert else weights[watched.index(layer)]
                )
                state = _added(total, _slot(form), seen), rows if is_expert or not samples else x
            if activations is not None and layer in scales:
                form = form._replace(x=rounded_inputs(form.x, activations, scales[layer]))
            return product(form), state

        states = dict.fromkeys(scales) | {
            n: _empty(kernel_of(block, n), stream.shape[1] * samples) for n in watched
        }
        output, states = tapped(block, stream, states, tap)
        return [states[layer] for layer in watched] if watched else output

    return observe


def kernel_of(block: Any, layer: str) -> jax.Array:
    return functools.reduce(getattr, layer.split("."), block).kernel[...]


@functools.partial(jax.jit, donate_argnums=0)
def summed(a: Statistics, b: Statistics) -> Statistics:
    return Statistics(a.hessian + b.hessian, a.magnitude + b.magnitude, jnp.maximum(a.amax, b.amax))


def _layer_of(path: str) -> str:
    return path.rpartition("/kernel")[0].replace("/", ".")


def _slot(form: Matmul) -> jax.Array:
    weight: Any = form.weight
    return weight.parts[1].array.reshape(())


def _empty(kernel: jax.Array, rows: int) -> tuple[Statistics, jax.Array]:
    count, width = (1, *kernel.shape)[-3:-1]
    zeros = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), Statistics.init(width))
    return zeros, jnp.zeros((rows, width), jnp.float32)


def _added(total: Statistics, slot: jax.Array, seen: Statistics) -> Statistics:
    if len(total.amax) == 1:
        return summed(total, jax.tree.map(lambda a: a[None], seen))
    sums = (a.at[slot].add(b) for a, b in zip(total[:2], seen[:2], strict=True))
    return Statistics(*sums, total.amax.at[slot].max(seen.amax))  # type: ignore[call-arg]
