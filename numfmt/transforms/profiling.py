"""Where a function breaks in each format."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.native.launch import in_mesh_order, varying, varying_like
from numfmt.quant import Scheme, dequantize, error_report, get_scheme, quantize
from numfmt.quant.scheme import SchemeLike
from numfmt.reporting import Parts, Progress, Record, Report, Rows, Table, printable, stages
from numfmt.tracing.listing import coverage
from numfmt.tracing.matrices import as_matmul
from numfmt.tracing.program import Program, is_packed, traced
from numfmt.tracing.rewriting import Rewriter
from numfmt.tracing.walk import Product

dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
_FIGURES = {
    "error": "Output error",
    "saturation": "Saturated",
    "underflow": "Underflow",
    "effect": "Effect",
}


class Profile(Rows):
    """A row for each product and scheme. `coverage` says what share of the function they are."""

    coverage: Report

    def _columns(self) -> dict[str, str]:
        of_gradients = {
            f"gradient_{key}": f"Gradient: {text.lower()}" for key, text in _FIGURES.items()
        }
        return {key: text for key, text in (_FIGURES | of_gradients).items() if key in self[0]}

    def _parts(self) -> Parts:
        columns = self._columns()
        rows = ([row.name, row.scheme, *(f"{row[key]:.2%}" for key in columns)] for row in self)
        yield Table(["Product", "Scheme", *columns.values()], rows, left=2)
        yield "Errors are relative. The effect is on the function's result, of that product alone."

    def plot(self, figure: str = "effect") -> Any:
        """A matplotlib figure, with a heat map of one column by product and scheme."""
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure

        if figure not in (columns := self._columns()):
            raise ValueError(f"there is no column {figure!r}; these are: {', '.join(columns)}")
        names = [*dict.fromkeys(row.name for row in self)]
        values = np.reshape([row[figure] for row in self], (-1, len(names))).T
        schemes = [row.scheme for row in self[:: len(names)]]
        drawing = Figure(
            figsize=(5 + 0.6 * len(schemes), 1.4 + 0.2 * len(names)), layout="constrained"
        )
        axes, usable = drawing.subplots(), (values > 0) & np.isfinite(values)
        scale = LogNorm() if usable.any() else None
        image = axes.imshow(np.ma.array(values, mask=~usable), "magma_r", norm=scale, aspect="auto")
        axes.set_xticks(range(len(schemes)), map(printable, schemes), parse_math=False)
        axes.set_yticks(range(len(names)), map(printable, names), parse_math=False, fontsize=8)
        drawing.colorbar(image, label=columns[figure])
        return drawing


def profile(
    function: Callable[..., Any],
    schemes: SchemeLike | Sequence[SchemeLike],
    *args: Any,
    activations: bool = True,
    gradients: bool = False,
    progress: Progress | None = None,
) -> Profile:
    """Round each product of `function(*args)` alone, in each scheme, and measure the harm.

    It takes one run for each product and scheme. Each layer of a scan is a product of its own.

    Args:
      function: its first argument is the parameters, which are dense.
      schemes: one or several.
      *args: its arguments.
      activations: whether both operands are rounded, or only weights.
      gradients: whether to round each product's incoming gradient too, and measure that alone. A
        result that is no scalar is given a seeded random gradient.
      progress: called with the stage, the work done and the total.

    Returns:
      Rows with `name`, `scheme`, the relative `error` of the product's output, the shares of its
      operands' values under `saturation` and `underflow`, and the relative `effect` on the result.
      The same figures for gradients start with `gradient_`; that effect is on the parameters'.
      `plot()` draws a heat map.

    Raises:
      ValueError: if there is no product, or one cannot be rewritten.
    """
    if isinstance(schemes, str | Scheme):
        schemes = [schemes]
    formats = [get_scheme(scheme) for scheme in schemes]
    program = traced(function, args)
    floats = [
        p
        for p in program.products
        if p.flops and jnp.issubdtype(p.eqn.outvars[0].aval.dtype, jnp.floating)
    ]
    chosen = [product for product in floats if product.weight or activations]
    if not chosen or not formats or any(map(is_packed, program.leaves)):
        raise ValueError("profile needs a scheme, dense parameters and a product that takes one")
    stacks = {product.name: product.stack for product in chosen}
    places = [(name, index) for name, stack in stacks.items() for index in np.ndindex(stack)]
    advance = stages(progress)("Profiling", len(places) * len(formats))
    arrays = {i: leaf for i, leaf in enumerate(program.leaves) if program.avals[i] is not None}

    def switches(place: Any = None, forward: bool = True) -> dict[str, np.ndarray]:
        on = {name: np.zeros((*stack, 2), bool) for name, stack in stacks.items()}
        if place:
            on[place[0]][(*place[1], 0 if forward else 1)] = True
        return on

    rows = Profile()
    for scheme in formats:
        run = jax.jit(functools.partial(_run, program, chosen, scheme, activations, gradients))
        result, grads, *totals = run(arrays, switches(), True)
        for name, index in places:
            effects = [_distance(run(arrays, switches((name, index)), False)[0], result)]
            if gradients:
                effects.append(
                    _distance(run(arrays, switches((name, index), False), False)[1], grads)
                )
            row = Record(name="/".join([name, *map(str, index)]), scheme=scheme.name)
            for prefix, effect, sums in zip(("", "gradient_"), effects, totals, strict=False):
                noise, signal, saturated, flushed, count = np.asarray(sums[name][index], float)
                figures = (
                    math.sqrt(noise / (signal or 1)),
                    saturated / (count or 1),
                    flushed / (count or 1),
                    effect,
                )
                row |= {prefix + key: float(x) for key, x in zip(_FIGURES, figures, strict=True)}
            rows.append(row)
            advance()
    rows.coverage = coverage(
        program, chosen, lambda p: "it has no weight" if p.flops else "it only looks rows up"
    )
    return rows


def _run(
    program: Program,
    chosen: list[Product],
    scheme: Scheme,
    activations: bool,
    gradients: bool,
    arrays: dict[int, Any],
    switches: dict[str, jax.Array],
    measures: jax.Array,
) -> tuple:
    """The result and the parameters' gradient; and, if it `measures`, the sums for each."""

    def handler(product: Product, operands: list[Any], state: tuple) -> tuple:
        (on, sums, probe), form = state, as_matmul(product, operands)
        x, w = form.x.astype(jnp.float32), form.dense().astype(jnp.float32)
        y = dot(x, w)
        change, seen = _when(
            on[0] | measures, functools.partial(_forward, scheme, activations), x, w
        )
        y += lax.stop_gradient(jnp.where(on[0], change, 0))
        if gradients:
            y = _tapped(scheme, y, w, probe, on[1], measures)
        return form.finish(y), (on, sums + lax.stop_gradient(seen), probe)

    def results(params: dict[int, Any], probes: dict[str, jax.Array]) -> tuple[list, dict]:
        leaves = [*map((arrays | params).get, range(len(program.leaves)), program.leaves)]
        state = {name: (on, zeros[name], probes[name]) for name, on in switches.items()}
        result, state = Rewriter(chosen, handler).run(
            dataclasses.replace(program, leaves=leaves), {}, state
        )
        return [*filter(_is_float, jax.tree.leaves(result))], {n: s[1] for n, s in state.items()}

    zeros = {name: jnp.zeros((*on.shape[:-1], 5), jnp.float32) for name, on in switches.items()}
    params = {i: a for i, a in arrays.items() if i < len(program.paths) and _is_float(a)}
    if not gradients:
        result, sums = results(params, zeros)
        return result, None, sums
    result, pull_back, sums = jax.vjp(results, params, zeros, has_aux=True)
    seeds = [
        jax.random.normal(jax.random.key(i), y.shape, y.dtype) if y.ndim else jnp.ones_like(y)
        for i, y in enumerate(result)
    ]
    grads, of_gradients = pull_back(seeds)
    return result, grads, sums, of_gradients


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _when(wanted: jax.Array, measure: Callable[..., tuple], *operands: jax.Array) -> tuple:
    """A change and its sums over all devices; zeros, at no cost, unless they are `wanted`."""
    operands = lax.stop_gradient(operands)
    shapes = jax.eval_shape(measure, *operands)

    def nothing(*_: Any) -> Any:
        return varying_like(operands, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes))

    change, sums = lax.cond(wanted, lambda *a: varying_like(a, measure(*a)), nothing, *operands)
    return change, lax.psum(sums, axes) if (axes := in_mesh_order(varying(sums))) else sums


def _rounded(x: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    report = error_report(x, q := quantize(x, scheme, implementation="xla"))
    return dequantize(q), jnp.stack([report.clipped, report.flushed, 1]) * float(x.size)


def _sums(change: jax.Array, exact: jax.Array, counts: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.stack([jnp.square(change).sum(), jnp.square(exact).sum()]), counts])


def _forward(scheme: Scheme, activations: bool, x: jax.Array, w: jax.Array) -> tuple:
    right, counts = jax.vmap(lambda w: _rounded(w.T, scheme))(w)
    left, more = _rounded(x, scheme) if activations else (x, 0)
    change = dot(left, right.mT) - (exact := dot(x, w))
    return change, _sums(change, exact, counts.sum(0) + more)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tapped(scheme: Scheme, y: jax.Array, w: Any, probe: Any, on: Any, measures: Any) -> jax.Array:
    """`y`, whose gradient is rounded if `on`. The probe's cotangent is the sums for that."""
    return y


def _backward(scheme: Scheme, saved: tuple, dy: jax.Array) -> tuple:
    def measure(dy: jax.Array, w: jax.Array) -> tuple:
        rounded, counts = _rounded(dy, scheme)
        return rounded - dy, _sums(dot(rounded - dy, w.mT), dot(dy, w.mT), counts)

    w, on, measures = saved
    change, sums = _when(on | measures, measure, dy, w)
    return dy + jnp.where(on, change, 0), None, sums, None, None


_tapped.defvjp(lambda _, y, w, probe, *flags: (y, (w, *flags)), _backward)


def _distance(found: Any, expected: Any) -> float:
    pairs = zip(*(jax.tree.leaves(each) for each in (found, expected)), strict=True)
    noise, signal = sum(
        (
            np.square([np.float64(a) - np.float64(b), np.float64(b)]).reshape(2, -1).sum(1)
            for a, b in pairs
        ),
        np.zeros(2),
    )
    return math.sqrt(noise / (signal or 1))
