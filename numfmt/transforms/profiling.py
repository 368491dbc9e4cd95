"""`profile`: finding the products of a function that each scheme harms most."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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

_Change = tuple[jax.Array, jax.Array]  # what rounding added to an array, and the `_sums` for that
_State = tuple[jax.Array, jax.Array, jax.Array]  # a product's switches, its sums and its probe
_OPERANDS, _GRADIENT = range(2)  # a product's two switches
_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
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
        """Draw one column as a heat map by product and scheme, and return the matplotlib figure.

        Raises:
          ValueError: if the rows have no column of that name.
        """
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure

        columns = self._columns()
        if figure not in columns:
            raise ValueError(f"there is no column {figure!r}; these are: {', '.join(columns)}")
        names = [*dict.fromkeys(row.name for row in self)]
        values = np.reshape([row[figure] for row in self], (-1, len(names))).T
        schemes = [row.scheme for row in self[:: len(names)]]
        drawing = Figure(
            figsize=(5 + 0.6 * len(schemes), 1.4 + 0.2 * len(names)), layout="constrained"
        )
        axes = drawing.subplots()
        usable = (values > 0) & np.isfinite(values)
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

    Examples:
      >>> rows = profile(lambda w, x: x @ w, "mxfp4", jnp.full((32, 2), 5.0), jnp.ones((1, 32)))
      >>> round(rows[0].effect, 2)  # 5 rounds to 4
      0.2
    """
    if isinstance(schemes, str | Scheme):
        schemes = [schemes]
    formats = [get_scheme(scheme) for scheme in schemes]
    program = traced(function, args)
    chosen = [
        product
        for product in program.products
        if product.flops
        and _is_float(product.eqn.outvars[0].aval)
        and (product.weight or activations)
    ]
    if not chosen or not formats or any(map(is_packed, program.leaves)):
        raise ValueError("profile needs a scheme, dense parameters and a product that takes one")
    stacks = {product.name: product.stack for product in chosen}
    places = [(name, index) for name, stack in stacks.items() for index in np.ndindex(stack)]
    advance = stages(progress)("Profiling", len(places) * len(formats))

    def switches() -> dict[str, np.ndarray]:
        """Give each product two switches, both off: for its operands, and for its gradient."""
        return {name: np.zeros((*stack, 2), bool) for name, stack in stacks.items()}

    def only(name: str, index: tuple[int, ...], which: int) -> dict[str, np.ndarray]:
        on = switches()
        on[name][(*index, which)] = True
        return on

    rows = Profile()
    for scheme in formats:
        # The switches are arguments, so that one compilation serves every product.
        run = jax.jit(functools.partial(_run, program, chosen, scheme, activations, gradients))
        exact = run(program.arrays, switches(), True)
        for name, index in places:
            row = Record(name="/".join([name, *map(str, index)]), scheme=scheme.name)
            rounded = run(program.arrays, only(name, index, _OPERANDS), False)
            row |= _figures(exact.sums[name][index], _distance(rounded.result, exact.result))
            if gradients:
                rounded = run(program.arrays, only(name, index, _GRADIENT), False)
                effect = _distance(rounded.gradient, exact.gradient)
                figures = _figures(exact.gradient_sums[name][index], effect)
                row |= {f"gradient_{key}": figure for key, figure in figures.items()}
            rows.append(row)
            advance()
    rows.coverage = coverage(
        program, chosen, lambda p: "it has no weight" if p.flops else "it only looks rows up"
    )
    return rows


def _figures(sums: jax.Array, effect: float) -> dict[str, float]:
    """Turn one product's `_sums` into the columns of its row."""
    noise, signal, saturated, flushed, count = np.asarray(sums, float).tolist()
    return {
        "error": math.sqrt(noise / (signal or 1)),
        "saturation": saturated / (count or 1),
        "underflow": flushed / (count or 1),
        "effect": effect,
    }


class _Measured(NamedTuple):
    """One run's float results and parameters' gradient, and each product's `_sums` for both."""

    result: list[jax.Array]
    sums: dict[str, jax.Array]
    gradient: dict[int, jax.Array] | None
    gradient_sums: dict[str, jax.Array]


def _run(
    program: Program,
    chosen: list[Product],
    scheme: Scheme,
    activations: bool,
    gradients: bool,
    arrays: dict[int, Any],
    switches: dict[str, jax.Array],
    measures: jax.Array,
) -> _Measured:
    """Run the program, rounding where a switch is on. If it `measures`, every product is summed."""

    def handler(product: Product, operands: list[Any], state: _State) -> tuple[jax.Array, _State]:
        on, sums, probe = state
        form = as_matmul(product, operands)
        x = form.x.astype(jnp.float32)
        w = form.dense().astype(jnp.float32)
        y = _dot(x, w)
        measure = functools.partial(_forward, scheme, activations)
        change, seen = _when(on[_OPERANDS] | measures, measure, x, w)
        y += lax.stop_gradient(jnp.where(on[_OPERANDS], change, 0))
        if gradients:
            y = _with_rounded_gradient(scheme, y, w, probe, on[_GRADIENT], measures)
        return form.finish(y), (on, sums + lax.stop_gradient(seen), probe)

    def results(
        params: dict[int, Any], probes: dict[str, jax.Array]
    ) -> tuple[list[jax.Array], dict[str, jax.Array]]:
        state = {name: (on, zeros[name], probes[name]) for name, on in switches.items()}
        rewriter = Rewriter(chosen, handler)
        result, state = rewriter.run(program.with_leaves(arrays | params), {}, state)
        floats = [leaf for leaf in jax.tree.leaves(result) if _is_float(leaf)]
        return floats, {name: sums for name, (_, sums, _) in state.items()}

    zeros = {name: jnp.zeros((*on.shape[:-1], 5), jnp.float32) for name, on in switches.items()}
    params = {i: a for i, a in arrays.items() if i < len(program.paths) and _is_float(a)}
    if not gradients:
        result, sums = results(params, zeros)
        return _Measured(result, sums, None, {})
    result, pull_back, sums = jax.vjp(results, params, zeros, has_aux=True)
    cotangents = [
        jax.random.normal(jax.random.key(seed), y.shape, y.dtype) if y.ndim else jnp.ones_like(y)
        for seed, y in enumerate(result)
    ]
    gradient, gradient_sums = pull_back(cotangents)
    return _Measured(result, sums, gradient, gradient_sums)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _when(wanted: jax.Array, measure: Callable[..., _Change], *operands: jax.Array) -> _Change:
    """Measure a change, with its sums over all devices. Unless `wanted`, give zeros at no cost."""
    operands = lax.stop_gradient(operands)
    shapes = jax.eval_shape(measure, *operands)

    def measured(*operands: jax.Array) -> _Change:
        return varying_like(operands, measure(*operands))

    def nothing(*_: jax.Array) -> _Change:
        return varying_like(operands, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes))

    change, sums = lax.cond(wanted, measured, nothing, *operands)
    mesh_axes = in_mesh_order(varying(sums))
    return change, lax.psum(sums, mesh_axes) if mesh_axes else sums


def _rounded(x: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Round `x`, and count its values: those that saturated, those that flushed, and all."""
    q = quantize(x, scheme, implementation="xla")
    report = error_report(x, q)
    return dequantize(q), jnp.stack([report.clipped, report.flushed, 1]) * float(x.size)


def _sums(change: jax.Array, exact: jax.Array, counts: jax.Array) -> jax.Array:
    """Gather five sums: the squared change, the squared exact value, and `_rounded`'s counts."""
    return jnp.concatenate([jnp.stack([jnp.square(change).sum(), jnp.square(exact).sum()]), counts])


def _forward(scheme: Scheme, activations: bool, x: jax.Array, w: jax.Array) -> _Change:
    """Measure what rounding its operands does to a product."""
    right, weight_counts = jax.vmap(lambda w: _rounded(w.T, scheme))(w)
    left, input_counts = _rounded(x, scheme) if activations else (x, 0)
    exact = _dot(x, w)
    change = _dot(left, right.mT) - exact
    return change, _sums(change, exact, weight_counts.sum(0) + input_counts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_rounded_gradient(
    scheme: Scheme, y: jax.Array, w: jax.Array, probe: jax.Array, on: jax.Array, measures: jax.Array
) -> jax.Array:
    """Return `y`, and round its gradient if `on`. The sums for that leave as `probe`'s gradient."""
    return y


def _backward(
    scheme: Scheme, saved: tuple[jax.Array, ...], dy: jax.Array
) -> tuple[jax.Array | None, ...]:
    def measure(dy: jax.Array, w: jax.Array) -> _Change:
        rounded, counts = _rounded(dy, scheme)
        change = rounded - dy
        return change, _sums(_dot(change, w.mT), _dot(dy, w.mT), counts)

    w, on, measures = saved
    change, sums = _when(on | measures, measure, dy, w)
    return dy + jnp.where(on, change, 0), None, sums, None, None


_with_rounded_gradient.defvjp(lambda _, y, w, probe, *flags: (y, (w, *flags)), _backward)


def _distance(found: Any, expected: Any) -> float:
    """Compute the relative L2 distance between two pytrees, in float64."""
    noise = signal = 0.0
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        exact = np.asarray(b, np.float64)
        noise += np.square(np.asarray(a, np.float64) - exact).sum()
        signal += np.square(exact).sum()
    return math.sqrt(noise / (signal or 1))
