"""`emulate`: any function, with every floating-point result rounded to a format."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.emulation import accumulators, arithmetic, exact, operations
from numfmt.emulation.arithmetic import Arithmetic
from numfmt.emulation.operations import Outcome
from numfmt.formats.encoding import straight_through
from numfmt.formats.registry import FP32, FormatLike, get_format
from numfmt.formats.rounding import Rounding, check_rounding
from numfmt.formats.widening import is_wide, widen
from numfmt.native.launch import in_mesh_order
from numfmt.tracing.differentiating import differentiated_as
from numfmt.tracing.interpreting import Interpreter, Place, Results
from numfmt.tracing.rewriting import bound
from pallas_kernels.block_scaled.random import random_bits, seed_of

Rules = Mapping[str, Arithmetic | FormatLike | None]
ARGUMENTS = "arguments"  # the kind by which rules name arguments and captured arrays
_INPUTS = "inputs"  # and that by which they name what a tensor core takes


def emulate(
    function: Callable[..., Any],
    fmt: FormatLike,
    *,
    rounding: Rounding = "nearest_even",
    saturate: bool = False,
    accumulator: Any = None,
    rules: Rules | None = None,
) -> Callable[..., Any]:
    """Make a version of `function` that rounds every floating-point result to a format.

    Arguments and constants are rounded first. Sums, differences, products, quotients and square
    roots are correctly rounded. Other functions are computed in float32, and then rounded. A
    derivative that `function` takes is emulated too, and one that is taken of the result passes
    straight through each rounding.

    Args:
      function: any function that JAX can trace.
      fmt: a format, or its name or dtype.
      rounding: one of the modes that `encode` lists. If any result is rounded stochastically, the
        new function takes `key=` as well.
      saturate: whether a result out of range is clamped, or else overflows as the format does.
      accumulator: how sums and products of many values are formed, as `emulation.matmul` takes it.
        With None they are formed in float32, and rounded once.
      rules: for mixed precision, a dict from pattern to a format, an `emulation.Arithmetic`, or
        None to leave an operation to XLA. A pattern names a kind of operation, such as `"exp"`; a
        `jax.named_scope`; or a path of both, such as `"layer*/dot_general"`. The first that matches
        decides.

    Returns:
      The new function. Its floating-point results are float32.

    Raises:
      ValueError: if an option is not valid. The new function raises it if it meets an operation
        that it cannot emulate, or if a pattern matches nothing.

    Examples:
      >>> float(emulate(lambda x, y: x + y, "bf16", rounding="up")(1.0, 2.0**-40))
      1.0078125
      >>> float(emulate(jnp.square, "fp16")(300.0))
      inf
    """
    precision = Precision.of(Arithmetic(fmt, rounding, saturate, accumulator), rules)

    @functools.wraps(function)
    def emulated(*args: Any, **kwargs: Any) -> Any:
        seed = precision.seed(kwargs.pop("key", None) if precision.is_stochastic else None)
        program = Traced.of(function, args, kwargs)
        results, _ = Emulator(precision).run(program, seed)
        return jax.tree.unflatten(program.structure, results)

    return emulated


@dataclasses.dataclass(frozen=True)
class Precision:
    """The arithmetic of each operation: that of the first rule which names it, or the default."""

    default: Arithmetic
    rules: Mapping[str, Arithmetic | None]

    @classmethod
    def of(cls, default: Arithmetic, rules: Rules | None) -> "Precision":
        """Complete the rules that give only a format, with the default's other fields."""

        def completed(rule: Arithmetic | FormatLike | None) -> Arithmetic | None:
            if isinstance(rule, Arithmetic | None):
                return rule
            return dataclasses.replace(default, format=get_format(rule))

        by_pattern = {pattern: completed(rule) for pattern, rule in (rules or {}).items()}
        for each in default, *by_pattern.values():
            if each and each.accumulator is not None:
                accumulators.resolved(each.accumulator)  # which refuses an unknown name
        return cls(default, by_pattern)

    @property
    def is_stochastic(self) -> bool:
        kinds = self.default, *self.rules.values()
        return any(each and each.rounding == "stochastic" for each in kinds)

    def seed(self, key: jax.Array | None) -> jax.Array | None:
        """Return the seed of the first rounding, or refuse a key that is missing or not used."""
        check_rounding("stochastic" if self.is_stochastic else self.default.rounding, key)
        return None if key is None else seed_of(key)

    def matching(self, kind: str, scope: tuple[str, ...]) -> list[str]:
        """List the patterns that name an operation: any run of the parts of its path."""
        path = f"/{'/'.join((*scope, kind))}/"
        return [each for each in self.rules if fnmatch.fnmatchcase(path, f"*/{each}/*")]


class Traced(NamedTuple):
    """A function's jaxpr for float32 arguments, and the arguments as they were given."""

    jaxpr: Any
    arrays: list[Any]
    structure: Any

    @classmethod
    def of(cls, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> "Traced":
        """Arrays and Python floats are traced. Any other leaf, such as a count, is a constant."""
        leaves, given = jax.tree.flatten((args, kwargs))
        kinds = jax.Array | np.ndarray | np.generic | float | complex
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

        def flat(*values: Any) -> Any:
            traced = dict(zip(arrays, values, strict=True))
            every = [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(given, every)
            return function(*args, **kwargs)

        def as_traced(leaf: Any) -> Any:
            if not _is_real_float(leaf):
                return leaf
            if isinstance(leaf, jax.Array):
                return leaf.astype(jnp.float32)
            return jax.ShapeDtypeStruct(np.shape(leaf), jnp.float32)

        jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*map(as_traced, arrays.values()))
        return cls(jaxpr, list(arrays.values()), jax.tree.structure(shapes))


class State(NamedTuple):
    """What passes from operation to operation: the next seed, and what an observer has noted."""

    seed: jax.Array | None
    notes: Any = None


class Emulator:
    """This handler rounds each operation's result. A subclass may watch it in `observed`."""

    keeps_rules = True

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.matched: set[str] = set()

    def run(self, program: Traced, seed: jax.Array | None, notes: Any = None) -> Results:
        """Run a program. Return its flat results, and the notes."""
        state = State(seed, notes)
        arguments = []
        for array in program.arrays:
            if _is_real_float(array):
                array, state = self._entered(array, ARGUMENTS, Place(), state)
            arguments.append(array)
        interpreter = Interpreter(self, self.keeps_rules)
        results, state = interpreter.run(program.jaxpr, arguments, Place(), state)
        for pattern in self.precision.rules:
            if pattern not in self.matched:
                raise ValueError(f"the pattern {pattern!r} matches no operation that rounds")
        as_float32 = [jnp.asarray(x, jnp.float32) if _is_real_float(x) else x for x in results]
        return as_float32, state.notes

    def observed(
        self, outcome: Outcome, operands: list[Any], using: Arithmetic, place: Place, notes: Any
    ) -> tuple[jax.Array, jax.Array | None, Any]:
        """Return the value to go on with, what to add to it for its derivative, and the notes."""
        return outcome.rounded, None, notes

    def takes_whole(self, eqn: Any) -> bool:
        return operations.is_one_operation(eqn)

    def constant(self, value: Any, eqn: Any, place: Place, state: State) -> tuple[Any, State]:
        if not _is_real_float(value):
            return value, state
        kind = ARGUMENTS if eqn is None else operations.kind_of(eqn)
        using = self._arithmetic(kind, place, counts=False)
        is_scalar = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
        if using is None or (is_scalar and _needs_no_rounding(float(value), using)):
            return value, state
        rounded, state = self._entered(value, kind, place, state)
        return operations.as_declared(rounded, jax.typeof(value).dtype), state

    def operation(self, eqn: Any, operands: list[Any], place: Place, state: State) -> Results:
        kind = operations.kind_of(eqn)
        if not operations.computes(eqn) or (using := self._arithmetic(kind, place)) is None:
            return bound(eqn, operands), state
        seed, state = _drawn(state, using, eqn.outvars[0].aval)
        feeding = self._arithmetic(_INPUTS, place, counts=using.accumulator is not None)
        inputs = feeding.format if feeding else FP32
        try:
            outcome = operations.apply(eqn, lax.stop_gradient(operands), using, inputs, seed)
        except ValueError as error:
            raise ValueError(
                f"cannot emulate {kind}{_at(place)}: {error}. To leave it to XLA in float32, "
                f"pass rules={{{kind!r}: None}}"
            ) from None
        value, change, notes = self.observed(outcome, operands, using, place, state.notes)
        result = operations.as_declared(value, eqn.outvars[0].aval.dtype)
        (result,) = differentiated_as([result], functools.partial(bound, eqn), operands)
        return [_changed(result, change)], state._replace(notes=notes)

    def _entered(self, x: Any, kind: str, place: Place, state: State) -> tuple[jax.Array, State]:
        """Round an argument or a constant once, from its own precision, to float32 values."""
        using = self._arithmetic(kind, place)
        if using is None:
            return jnp.asarray(x, jnp.float32), state
        seed, state = _drawn(state, using, jax.typeof(x))
        if not isinstance(x, jax.Array):
            value = exact.of_host(np.asarray(x))
        elif is_wide(x) and using.format == FP32:
            value = exact.of(jnp.asarray(lax.stop_gradient(x), jnp.float32))
        else:
            value = exact.of(widen(jnp.asarray(lax.stop_gradient(x))))
        outcome = Outcome(*operations.unfused(arithmetic.round_both, (using,), value, seed))
        rounded, change, notes = self.observed(outcome, [x], using, place, state.notes)
        if isinstance(x, jax.Array):
            rounded = straight_through(lambda _, values: values, x.astype(jnp.float32), rounded)
        return _changed(rounded, change), state._replace(notes=notes)

    def _arithmetic(self, kind: str, place: Place, counts: bool = True) -> Arithmetic | None:
        patterns = self.precision.matching(kind, place.scope)
        if counts:
            self.matched.update(patterns)
        return self.precision.rules[patterns[0]] if patterns else self.precision.default


def _drawn(state: State, using: Arithmetic, result: Any) -> tuple[jax.Array | None, State]:
    """Take a seed for one rounding. `shard_map` devices with different values get their own."""
    if using.rounding != "stochastic":
        return None, state
    assert state.seed is not None
    pair = jnp.arange(2, dtype=jnp.uint32)
    seed = random_bits(state.seed, pair)
    for axis in in_mesh_order(result.manual_axis_type.varying):
        seed = random_bits(seed, 2 * lax.axis_index(axis).astype(jnp.uint32) + pair)
    # The state counts in 64 bits, past the two counters that this seed took.
    first = state.seed[0] + 2
    second = state.seed[1] + (first < 2).astype(jnp.uint32)
    return seed, state._replace(seed=jnp.stack([first, second]))


@functools.lru_cache(maxsize=1024)
def _needs_no_rounding(value: float, using: Arithmetic) -> bool:
    """Say whether a literal is a value of the format, or one such as a mask's -inf, which stays."""
    if not np.isfinite(value):
        return True
    toward_zero = Arithmetic(using.format, "toward_zero")
    with jax.ensure_compile_time_eval():
        return float(arithmetic.round_values(toward_zero, np.float32(value), None)) == value


def _changed(x: jax.Array, change: jax.Array | None) -> jax.Array:
    return x if change is None else x + change.astype(x.dtype)


def _is_real_float(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", None) or np.asarray(x).dtype, jnp.floating)


def _at(place: Place) -> str:
    frame = place.frame
    return f" at {frame.file_name}:{frame.line_num}" if frame else ""
