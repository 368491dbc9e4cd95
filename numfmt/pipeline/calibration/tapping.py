"""Reading, and rounding, the inputs of a block's layers, by rewriting its products."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats.hadamard import hadamard
from numfmt.llm.evaluation import through
from numfmt.ops.activations import rounded_inputs
from numfmt.ptq import Statistics
from numfmt.ptq.hessians import with_slots
from numfmt.ptq.rotations import block_for
from numfmt.quant import Scheme
from numfmt.tracing.axes import Axes
from numfmt.tracing.matrices import Matmul, as_matmul
from numfmt.tracing.program import traced
from numfmt.tracing.rewriting import Rewriter

# From a layer's name, its product and its state, to `[1, rows, outputs]` and that state.
Tap = Callable[[str, Matmul, Any], tuple[jax.Array, Any]]


class InputRounding(NamedTuple):
    """Its static scale, if it has one. `rotates` is an array, so that blocks compile once."""

    scale: jax.Array | None
    rotates: jax.Array | None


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


def with_rounded_inputs(form: Matmul, activations: Scheme, rounding: InputRounding) -> Matmul:
    def turned(x: jax.Array) -> jax.Array:
        if rounding.rotates is None:
            return x
        return jnp.where(rounding.rotates, hadamard(x, block_for(x.shape[-1])), x)

    return form._replace(x=turned(rounded_inputs(turned(form.x), activations, rounding.scale)))


def output_of(shared: tuple, stream: jax.Array, activations: Scheme | None) -> jax.Array:
    """Of a dense block, with an `InputRounding` for each layer that rounds its inputs."""
    block, roundings = shared
    if activations is None:
        return through(block, stream)

    def tap(layer: str, form: Matmul, _: None) -> tuple[jax.Array, None]:
        return product(with_rounded_inputs(form, activations, roundings[layer])), None

    return tapped(block, stream, dict.fromkeys(roundings), tap)[0]


@functools.cache
def runner(activations: Scheme | None) -> Any:
    return jax.jit(functools.partial(output_of, activations=activations))


def product(form: Matmul) -> jax.Array:
    return jnp.matmul(form.x, form.dense().astype(form.x.dtype), precision=lax.Precision.HIGHEST)


class Watch(NamedTuple):
    """What to read of the inputs of these layers.

    Attributes:
      rows: whether the inputs themselves are wanted, beside their statistics.
      rounded: whether they are taken as the layers will round them, but for their maxima.
      output: whether the block's output is wanted.
      power: as in `tempered`.
    """

    layers: tuple[str, ...]
    rows: bool = False
    rounded: bool = False
    output: bool = False
    power: float = 1


class Found(NamedTuple):
    """`statistics` has a row for each expert. `errors` is what rounding took from `x`."""

    statistics: Statistics
    x: jax.Array
    errors: jax.Array


@functools.cache
def observer(watch: Watch, activations: Scheme | None) -> Any:
    """A function of a window, which gives a `Found` for each watched layer, and any output."""

    @jax.jit
    def observe(shared: tuple, stream: jax.Array, weights: jax.Array) -> Any:
        block, roundings = shared

        def tap(layer: str, form: Matmul, state: Any) -> tuple[jax.Array, Any]:
            given = form.x[0].astype(jnp.float32)
            if activations is not None and (layer in roundings or watch.rounded):
                rounding = roundings.get(layer, InputRounding(None, None))
                form = with_rounded_inputs(form, activations, rounding)
            if layer not in watch.layers:
                return product(form), state
            x = form.x[0].astype(jnp.float32)
            is_expert = len(state.statistics.amax) > 1  # whose rows are not the window's tokens
            own = (
                None if is_expert else tempered(weights[watch.layers.index(layer)], x, watch.power)
            )
            seen = Statistics.init(x.shape[1]).update(x, own)
            seen = seen._replace(amax=jnp.abs(given).max(0)) if watch.rounded else seen
            state = state._replace(statistics=_added(state.statistics, _slot(form), seen))
            if watch.rows and not is_expert:
                state = state._replace(x=x, errors=given - x if watch.rounded else state.errors)
            return product(form), state

        states = dict.fromkeys(roundings) | {
            name: _empty(kernel_of(block, name), stream.shape[1] * watch.rows, watch.rounded)
            for name in watch.layers
        }
        output, states = tapped(block, stream, states, tap)
        return [states[layer] for layer in watch.layers], output if watch.output else None

    return observe


def tempered(weights: jax.Array, x: jax.Array, power: float) -> jax.Array:
    """A row far over the median size counts by only this power of its squared norm."""
    if power == 1:
        return weights
    sizes = jnp.square(x).sum(1)
    excess = jnp.nan_to_num(sizes / jnp.median(sizes), nan=1, posinf=1)
    return weights * jnp.maximum(excess, 1) ** (power - 1)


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


def _empty(kernel: jax.Array, rows: int, rounded: bool) -> Found:
    count, width = (1, *kernel.shape)[-3:-1]
    zeros = jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), Statistics.init(width))
    return Found(zeros, *(jnp.zeros((n, width), jnp.float32) for n in (rows, rows * rounded)))


def _added(total: Statistics, slot: jax.Array, seen: Statistics) -> Statistics:
    if len(total.amax) == 1:
        return summed(total, jax.tree.map(lambda a: a[None], seen))
    sums = (a.at[slot].add(b) for a, b in zip(total[:2], seen[:2], strict=True))
    return Statistics(*sums, total.amax.at[slot].max(seen.amax))  # type: ignore[call-arg]
