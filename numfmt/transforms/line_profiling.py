"""`emulation.profile`: the lines on which a function breaks in a format."""

import linecache
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from numfmt.emulation.arithmetic import Arithmetic
from numfmt.emulation.operations import Outcome
from numfmt.formats.bits import MAGNITUDE, to_bits
from numfmt.formats.registry import FormatLike
from numfmt.formats.rounding import Rounding
from numfmt.native.launch import in_mesh_order, varying
from numfmt.quant.report import limits
from numfmt.reporting import Parts, Record, Rows, Table
from numfmt.reporting.tables import printable
from numfmt.tracing.interpreting import Place
from numfmt.transforms.emulating import Emulator, Precision, Rules, Traced

Line = tuple[str, int]  # a file and a line number
_ARGUMENTS: Line = "", 0
_PROBES = 16  # the directions along which the change in a larger result is measured
_VALUES, _OVERFLOWS, _UNDERFLOWS, _NANS, _LOST = range(
    5
)  # The last are overflows that do not clamp.


class LineProfile(Rows):
    """A row for each source line, in the order in which they first run."""

    def _parts(self) -> Parts:
        def cells(row: Record) -> list[str]:
            nan = "first" if row.first_nan else "yes" if row.nan else ""
            shares = f"{row.overflow:.2%}", f"{row.underflow:.2%}"
            return [_label(row), row.source[:60], *shares, nan, f"{row.effect:.1e}"]

        headers = ["Line", "Source", "Overflow", "Underflow", "New NaN", "Effect"]
        yield Table(headers, map(cells, self), left=2)
        yield "The effect is the relative change in the result from that line's rounding alone."

    def plot(self) -> Any:
        """Draw each line's effect, overflow and underflow, and return the matplotlib figure."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 1.4 + 0.3 * len(self)), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        places = np.arange(len(self))
        effects = np.array([row.effect for row in self])
        is_finite = np.isfinite(effects)
        left.barh(places, np.where(is_finite, effects, 0), log=bool((effects[is_finite] > 0).any()))
        for place in places[~is_finite]:
            left.text(0.01, place, "not finite", va="center", transform=left.get_yaxis_transform())
        for offset, name in (-0.2, "overflow"), (0.2, "underflow"):
            right.barh(places + offset, [100 * row[name] for row in self], 0.4, label=name)
        labels = [printable(f"{_label(row)}  {row.source[:40]}") for row in self]
        left.set_yticks(places, labels, parse_math=False, fontsize=8)
        left.invert_yaxis()
        left.set_xlabel("Relative change in the result")
        right.set_xlabel("Share of the line's values (%)")
        right.legend(frameon=False)
        return figure


def profile(
    function: Callable[..., Any],
    fmt: FormatLike,
    *args: Any,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    accumulator: Any = None,
    rules: Rules | None = None,
    key: jax.Array | None = None,
) -> LineProfile:
    """Find the source lines on which `emulate(function, fmt)(*args)` loses range or precision.

    One run counts what each line's values do. A second run is differentiated with respect to each
    line's rounding errors, which gives their effect on the result to first order. That run goes on
    in float32 from a value that left the range, so that one such line does not hide the others.

    Args:
      function: any function that `emulate` takes.
      fmt: a format, or its name or dtype.
      *args: the function's arguments.
      rounding: as in `emulate`.
      saturate: as in `emulate`.
      accumulator: as in `emulate`.
      rules: as in `emulate`.
      key: a random key, for stochastic rounding only.

    Returns:
      Rows that print as a table, and have a method `plot`. Each has `file`, `line` and `source`;
      the number of `values` that the line rounded, and the shares of those that `overflow`,
      `underflow` to zero, or are a `nan` though no operand held one; whether the `first_nan` arose
      there; and the `effect`. That is infinite for a line that overflows to infinity or NaN. For a
      result of over 16 values it is an estimate, typically within 20%. Line 0 stands for the
      arguments and the captured arrays.

    Raises:
      ValueError: as `emulate` does.

    Examples:
      >>> def softplus(x):
      ...     return jnp.log(1 + jnp.exp(x))
      >>> rows = profile(softplus, "fp16", jnp.array([1.0, 20.0]))
      >>> rows[-1].overflow > 0, rows[-1].effect
      (True, inf)
    """
    precision = Precision.of(Arithmetic(fmt, rounding, saturate, accumulator), rules)
    seed = precision.seed(key)
    program = Traced.of(function, args, {})
    lister = _Lister(precision)
    jax.eval_shape(lambda: lister.run(program, seed))
    lines = lister.lines
    if not lines:
        raise ValueError("the function rounds no floating-point value")

    def run(arrays: dict[int, jax.Array]) -> tuple:
        """Only device arrays are arguments here, since the host's may be wider than float32."""
        given = program._replace(arrays=[arrays.get(i, a) for i, a in enumerate(program.arrays)])
        notes = jnp.zeros((len(lines), 5), jnp.float32), jnp.int32(-1)
        counts, first_nan = _Counter(precision, lines).run(given, seed, notes)[1]
        return counts, first_nan, _effects(given, precision, lines, seed)

    on_device = {i: each for i, each in enumerate(program.arrays) if isinstance(each, jax.Array)}
    counts, first_nan, effects = jax.device_get(jax.jit(run)(on_device))
    shares = counts / np.maximum(counts[:, _VALUES, None], 1)
    return LineProfile(
        Record(
            file=file,
            line=number,
            source=linecache.getline(file, number).strip() if file else "",
            values=int(counts[index, _VALUES]),
            overflow=float(shares[index, _OVERFLOWS]),
            underflow=float(shares[index, _UNDERFLOWS]),
            nan=float(shares[index, _NANS]),
            first_nan=bool(first_nan == index),
            effect=np.inf if counts[index, _LOST] else float(effects[index]),
        )
        for (file, number), index in lines.items()
    )


class _Lister(Emulator):
    """This handler numbers the lines that round."""

    def __init__(self, precision: Precision) -> None:
        super().__init__(precision)
        self.lines: dict[Line, int] = {}

    def observed(
        self, outcome: Outcome, operands: list[Any], using: Arithmetic, place: Place, notes: Any
    ) -> tuple[jax.Array, None, Any]:
        self.lines.setdefault(_line_of(place), len(self.lines))
        return outcome.rounded, None, notes


class _Counter(Emulator):
    """Its notes are the counts of each line, and the line of the first NaN, or -1."""

    def __init__(self, precision: Precision, lines: dict[Line, int]) -> None:
        super().__init__(precision)
        self.lines = lines

    def observed(
        self, outcome: Outcome, operands: list[Any], using: Arithmetic, place: Place, notes: Any
    ) -> tuple[jax.Array, None, Any]:
        counts, first_nan = notes
        index = self.lines[_line_of(place)]
        rounded = outcome.rounded
        new_nans = jnp.isnan(rounded) & ~_in_operands(jnp.isnan, operands, rounded.shape)
        overflows = _overflows(outcome, operands, using)
        lost = overflows & ~jnp.isfinite(rounded)
        masks = jnp.ones_like(lost), overflows, _flushed(outcome), new_nans, lost
        seen = _over_devices(jnp.stack([each.sum(dtype=jnp.float32) for each in masks]))
        first_nan = jnp.where((first_nan < 0) & (seen[_NANS] > 0), index, first_nan)
        return rounded, None, (counts.at[index].add(seen), first_nan)


class _Perturber(Emulator):
    """This handler adds each line's rounding errors again, times a weight of zero for that line."""

    keeps_rules = False  # A custom rule knows nothing of the weights.

    def __init__(self, precision: Precision, lines: dict[Line, int], weights: jax.Array) -> None:
        super().__init__(precision)
        self.lines = lines
        self.weights = weights

    def observed(
        self, outcome: Outcome, operands: list[Any], using: Arithmetic, place: Place, notes: Any
    ) -> tuple[jax.Array, jax.Array, Any]:
        index = self.lines[_line_of(place)]
        rounded, unrounded = outcome
        overflows = _overflows(outcome, operands, using)
        error = jnp.nan_to_num(rounded - unrounded, nan=0, posinf=0, neginf=0)
        value = jnp.where(overflows | _flushed(outcome), unrounded, rounded)
        return value, self.weights[index] * error, notes


def _effects(
    program: Traced, precision: Precision, lines: dict[Line, int], seed: jax.Array | None
) -> jax.Array:
    """Find the norm of the change that each line's errors make in the result, over its norm."""
    zeros = jnp.zeros(len(lines), jnp.float32)

    def projected(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        results, _ = _Perturber(precision, lines, weights).run(program, seed)
        floats = [x.ravel() for x in map(jnp.asarray, results) if x.dtype == jnp.float32]
        result = jnp.concatenate([zeros[:0], *floats])
        result = jnp.where(jnp.isfinite(result), result, 0)
        # Dividing first keeps the squares within float32's range.
        result /= lax.stop_gradient(jnp.abs(result).max(initial=2.0**-120))
        size = jnp.linalg.norm(lax.stop_gradient(result))
        if result.size <= _PROBES:
            return result, size
        signs = jax.random.rademacher(jax.random.key(0), (_PROBES, result.size), jnp.float32)
        return signs @ result / _PROBES**0.5, size

    # JAX cannot differentiate a while loop in reverse.
    differentiate = jax.jacfwd if _has_while(program.jaxpr.jaxpr) else jax.jacrev
    changes, size = differentiate(projected, has_aux=True)(zeros)
    change = jnp.linalg.norm(changes, axis=0)
    return jnp.where(change == 0, 0, change / size)


def _overflows(outcome: Outcome, operands: list[Any], using: Arithmetic) -> jax.Array:
    """Mark the results beyond the format's range whose operands were finite."""
    rounded, unrounded = outcome
    largest = float(np.finfo(np.float32).max)
    low, high = np.clip(limits(using.format), -largest, largest).astype(np.float32)
    beyond = (unrounded < low) | (unrounded > high) | jnp.isinf(rounded)
    return beyond & ~_in_operands(jnp.isinf, operands, rounded.shape)


def _flushed(outcome: Outcome) -> jax.Array:
    rounded, unrounded = (to_bits(each) & MAGNITUDE for each in outcome)
    return (rounded == 0) & (unrounded != 0)


def _in_operands(
    test: Callable[[Any], jax.Array], operands: list[Any], shape: tuple[int, ...]
) -> jax.Array:
    """Mark the results whose operands pass a test: in the same place, or else anywhere."""
    found = jnp.zeros(shape, bool)
    for each in operands:
        if jnp.issubdtype(jnp.result_type(each), jnp.floating):
            passes = test(each)
            found |= passes if passes.shape == shape else passes.any()
    return found


def _over_devices(counts: jax.Array) -> jax.Array:
    axes = in_mesh_order(varying(counts))
    return lax.psum(counts, axes) if axes else counts


def _has_while(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name == "while" or any(map(_has_while, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _line_of(place: Place) -> Line:
    frame = place.frame
    return (frame.file_name, frame.line_num) if frame else _ARGUMENTS


def _label(row: Record) -> str:
    return f"{Path(row.file).name}:{row.line}" if row.file else "arguments"
