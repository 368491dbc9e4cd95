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


@functools.cache
def input_reader(watched: tuple[str, ...]) -> Any:
    """A function of a dense block and a window: its output, and the watched layers' inputs."""

    @jax.jit
    def read(block: Any, stream: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        states = {name: _empty(kernel_of(block, name), stream.shape[1])[1] for name in watched}
        return tapped(
            block,
            stream,
            states,
            lambda _, form, __: (product(form), form.x[0].astype(jnp.float32)),
        )

    return read


def product(form: Matmul) -> jax.Array:
    return jnp.matmul(form.x, form.dense().astype(form.x.dtype), precision=lax.Precision.HIGHEST)


@functools.cache
def observer(watched: tuple[str, ...], activations: Scheme | None, samples: bool = False) -> Any:
    """A function of a window. It gives statistics of the watched layers' inputs, with one row for
    each expert; and with `samples`, those inputs."""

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
                form = with_rounded_inputs(form, activations, scales[layer])
            return product(form), state

        states = dict.fromkeys(scales) | {
            n: _empty(kernel_of(block, n), stream.shape[1] * samples) for n in watched
        }
        states = tapped(block, stream, states, tap)[1]
        return [states[layer] for layer in watched]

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
