"""Running a jaxpr with every operation handed to a handler, and a state threaded to them all.

Control flow is made again through JAX's public functions.
"""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from numfmt.tracing.differentiating import differentiated_as
from numfmt.tracing.rewriting import bound
from numfmt.tracing.walk import CALLS, CUSTOM_RULES, scan_counts, scope_of

Results = tuple[list[Any], Any]  # values, and the new state
_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_LIBRARIES = _JAX, f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__


class Place(NamedTuple):
    """Where an operation stands in the user's program.

    Attributes:
      scope: the named scopes and the jitted functions that it is in, from the outermost.
      traceback: that of the operation, or of the user's call if it is inside a function of JAX's.
      in_library: whether it is inside a function of JAX's.
    """

    scope: tuple[str, ...] = ()
    traceback: Any = None
    in_library: bool = False

    @property
    def frame(self) -> Any:
        """The innermost frame of the traceback that is the user's, or None."""
        frames = self.traceback.frames if self.traceback else ()
        return next((each for each in frames if not each.file_name.startswith(_LIBRARIES)), None)


class Handler(Protocol):
    """What is done with each operation."""

    def constant(self, value: Any, eqn: Any, place: Place, state: Any) -> tuple[Any, Any]:
        """Return a literal or a captured array as `eqn`, which may be None, is to see it."""

    def operation(self, eqn: Any, operands: list[Any], place: Place, state: Any) -> Results:
        """Compute an equation that is neither a call nor control flow."""

    def takes_whole(self, eqn: Any) -> bool:
        """Say whether a call is to count as one operation."""


class Interpreter:
    """With `keeps_rules`, a function with a custom derivative is still differentiated by it."""

    def __init__(self, handler: Handler, keeps_rules: bool = True) -> None:
        self.handler = handler
        self.keeps_rules = keeps_rules

    def run(self, closed: Any, args: Sequence[Any], place: Place, state: Any) -> Results:
        """Evaluate a jaxpr, which may be closed over constants."""
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, args, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[var], state = self.handler.constant(constant, None, place, state)

        def read(variables: Sequence[Any], eqn: Any, place: Place, state: Any) -> Results:
            found = []
            for var in variables:
                value = var.val if isinstance(var, Literal) else values[var]
                if isinstance(var, Literal):
                    value, state = self.handler.constant(value, eqn, place, state)
                found.append(value)
            return found, state

        outer = source_info_util.current_name_stack()
        for eqn in jaxpr.eqns:
            info = eqn.source_info
            traceback = place.traceback if place.in_library else info.traceback
            here = Place(place.scope + scope_of(eqn), traceback, place.in_library)
            with source_info_util.user_context(info.traceback, name_stack=outer + info.name_stack):
                operands, state = read(eqn.invars, eqn, here, state)
                results, state = self.step(eqn, operands, here, state)
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars, None, place, state)

    def step(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        name = eqn.primitive.name
        kind = "call" if name in CALLS else "rule" if name in CUSTOM_RULES else name
        through = getattr(self, f"through_{kind}", None)
        if through is None or self.handler.takes_whole(eqn):
            return self.handler.operation(eqn, args, place, state)
        return through(eqn, args, place, state)

    def through_call(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        body, inside = _entered(eqn, place)
        return self.run(body, args, inside, state)

    through_custom_vmap_call = through_call

    def through_rule(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        body, inside = _entered(eqn, place)
        return self.with_own_derivative(body, args, eqn, args, inside, state)

    def through_call_hi_primitive(
        self, eqn: Any, args: list[Any], place: Place, state: Any
    ) -> Results:
        """From jax 0.11 on, some of JAX's functions are one primitive until they are lowered."""
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return self.with_own_derivative(
            jax.make_jaxpr(expand)(*args), args, eqn, args, place, state
        )

    def with_own_derivative(
        self, body: Any, operands: list[Any], eqn: Any, args: list[Any], place: Place, state: Any
    ) -> Results:
        """Run `body` on `operands` for the values, and differentiate them as `eqn` of `args`."""
        if not self.keeps_rules:
            return self.run(body, operands, place, state)
        values, state = self.run(body, lax.stop_gradient(operands), place, state)
        return differentiated_as(values, functools.partial(bound, eqn), args), state

    def through_custom_linear_solve(
        self, eqn: Any, args: list[Any], place: Place, state: Any
    ) -> Results:
        """Run the solver. Its derivative stays that of the exact solution, for any solver."""
        lengths = eqn.params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        operands = [*args[first : first + lengths.solve], *args[sum(lengths) :]]
        return self.with_own_derivative(
            eqn.params["jaxprs"].solve, operands, eqn, args, place, state
        )

    def through_remat2(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        def run(args: list[Any], state: Any) -> Results:
            return self.run(eqn.params["jaxpr"], args, place, state)

        prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
        return jax.checkpoint(run, prevent_cse=prevent_cse, policy=eqn.params["policy"])(
            args, state
        )

    def through_cond(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        index, *operands = args
        branches = [
            functools.partial(self.run, each, operands, place) for each in eqn.params["branches"]
        ]
        platforms = eqn.params.get("branches_platforms")
        if platforms is None:
            return lax.switch(index, branches, state)
        pairs = zip(platforms, branches, strict=True)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(state, **named)

    def through_while(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        """The condition is computed in the body, so that it too can pass the state on."""
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]

        def tested(values: list[Any], state: Any) -> tuple[jax.Array, list[Any], Any]:
            operands = [*args[:first], *values]
            (goes_on,), state = self.run(eqn.params["cond_jaxpr"], operands, place, state)
            return goes_on, values, state

        def step(carry: tuple) -> tuple:
            goes_on, old, state = carry
            operands = [*args[first:last], *old]
            new, state = self.run(eqn.params["body_jaxpr"], operands, place, state)
            if jnp.ndim(goes_on):  # Under `vmap`, a lane that has ended keeps its values.
                new = [_selected(goes_on, *pair) for pair in zip(new, old, strict=True)]
            return tested(new, state)

        start = tested(args[last:], state)
        _, values, state = lax.while_loop(lambda carry: jnp.any(carry[0]), step, start)
        return values, state

    def through_scan(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        first, count = scan_counts(eqn)
        last = first + count

        def step(carry: Results, slices: list[Any]) -> tuple[Results, list[Any]]:
            operands = [*args[:first], *carry[0], *slices]
            values, state = self.run(eqn.params["jaxpr"], operands, place, carry[1])
            return (values[:count], state), values[count:]

        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        (values, state), ys = lax.scan(step, (args[first:last], state), args[last:], **options)
        return [*values, *ys], state

    def through_shard_map(self, eqn: Any, args: list[Any], place: Place, state: Any) -> Results:
        params = eqn.params
        return jax.shard_map(
            lambda args, state: self.run(params["jaxpr"], args, place, state),
            mesh=params["mesh"],
            in_specs=([*params["in_specs"]], jax.P()),
            out_specs=([*params["out_specs"]], jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(args, state)


def defined_in(body: Any) -> str:
    """Return the name and the file of the function that was traced to a jaxpr."""
    return getattr(body, "jaxpr", body).debug_info.func_src_info


def _entered(eqn: Any, place: Place) -> tuple[Any, Place]:
    """Return the body of a call, and the place of the operations in it."""
    params = eqn.params
    body = params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
    scope = (*place.scope, params["name"]) if "name" in params else place.scope
    # JAX traces its own functions once, so their operations bear the first caller's line.
    in_library = place.in_library or _JAX in defined_in(body)
    return body, Place(scope, place.traceback, in_library)


def _selected(lanes: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(lax.expand_dims(lanes, range(lanes.ndim, new.ndim)), new, old)
