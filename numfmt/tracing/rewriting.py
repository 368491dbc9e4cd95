"""Running a traced program with some of its products replaced, and a state threaded to them."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal

from numfmt.tracing.differentiating import differentiated_as
from numfmt.tracing.program import Program
from numfmt.tracing.substitutes import Held, Substitute, arranged, conformed
from numfmt.tracing.views import View, gather_indices, gathered_axis
from numfmt.tracing.walk import (
    CALLS,
    CUSTOM_RULES,
    Body,
    Product,
    Step,
    scan_counts,
    unchanged,
    ways,
)

State = dict[str, Any]  # by product name. A scanned layer's has the scan's axis first.
# From a product, its operands and its state or None, to its result and that state. The weight is
# `Held` if it has a substitute that could be followed all the way.
Handler = Callable[[Product, list[Any], Any], tuple[jax.Array, Any]]


class Rewriter:
    """`decoded` says why a substitute did not reach its use, by leaf. `looked_up` has the gathers
    that one did reach."""

    def __init__(
        self,
        chosen: Collection[Product],
        handler: Handler,
        shared: Mapping[Product, str] = {},
        layers: Mapping[Product, range] = {},
    ) -> None:
        """`shared` has the key of each product whose state is not its own, and is never stacked.

        A product in `layers` is replaced only in those steps of its outermost scan.
        """
        self.shared = shared
        self.layers = layers
        self.chosen, self.handler = {*chosen}, handler
        self.decoded: dict[int, str] = {}
        self.looked_up: list[Product] = []
        for product in chosen:
            if product.obstacle:
                raise ValueError(f"cannot rewrite the product {product.name}: {product.obstacle}")

    def run(
        self, program: Program, substitutes: Mapping[int, Substitute], state: State
    ) -> tuple[Any, State]:
        indices = [index for index, aval in enumerate(program.avals) if aval is not None]
        args = [
            self.held(substitutes[index], role, program.avals[index])
            if index in substitutes and isinstance(role, View)
            else program.leaves[index]
            for index, role in zip(indices, program.body.inputs, strict=True)
        ]
        state = dict(state)
        return program.results.unflatten(self.results(program.body, args, state)), state

    def key(self, product: Product) -> str:
        return self.shared.get(product, product.name)

    def held(self, substitute: Substitute, view: View, aval: Any) -> Any:
        return Held(substitute, view) if aval.size else jnp.zeros(aval.shape, aval.dtype)

    def results(self, body: Body, args: Sequence[Any], state: State) -> list[Any]:
        return all_dense(self.body(body, args, state), body.jaxpr.outvars)

    def body(self, body: Body, args: Sequence[Any], state: State) -> list[Any]:
        jaxpr = body.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*body.consts, *args], strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        outer = source_info_util.current_name_stack()
        for step in body.steps:
            eqn, info = step.eqn, step.eqn.source_info
            with source_info_util.user_context(info.traceback, name_stack=outer + info.name_stack):
                results = self.step(step, [*map(read, eqn.invars)], state)
            values.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def step(self, step: Step, args: list[Any], state: State) -> Sequence[Any]:
        eqn, name = step.eqn, step.eqn.primitive.name
        if step.product in self.chosen:
            return [self.product(step.product, args, state)]
        if step.views and isinstance(args[0], Held) and (results := self.followed(step, args)):
            return results
        inner = [each for body in step.bodies for each in body.products if each in self.chosen]
        if inner or (step.bodies and any(isinstance(arg, Held) for arg in args)):
            method = "call" if name in CALLS else "rule" if name in CUSTOM_RULES else name
            if run := getattr(self, f"through_{method}", None):
                own = {key: state[key] for key in map(self.key, inner) if key in state}
                results, own = run(step, args, own)
                state.update(own)
                return results
        return bound(eqn, args)

    def product(self, product: Product, args: list[Any], state: State) -> jax.Array:
        variables = enumerate(zip(args, product.eqn.invars, strict=True))
        operands = [
            a if i == product.side and product.weight else dense(a, v) for i, (a, v) in variables
        ]
        try:
            y, own = self.handler(product, operands, state.get(key := self.key(product)))
        except ValueError as error:
            raise ValueError(f"cannot rewrite the product {product.name}: {error}") from error
        if key in state:
            state[key] = own
        return conformed(y, product.eqn.outvars[0].aval)

    def followed(self, step: Step, args: list[Any]) -> list[Any] | None:
        eqn, substitute = step.eqn, args[0].substitute
        if eqn.primitive.name == "stop_gradient":
            substitute = lax.stop_gradient(substitute)
        results = [self.taken(substitute, view, args) for view in step.views or ()]
        if any(each is None for each in results):
            return None
        if step.product is None:
            return results
        self.looked_up.append(step.product)
        return [_filled(eqn, args, dense(results[0], eqn.outvars[0]))]

    def taken(self, substitute: Substitute, view: View, operands: Any) -> Held | None:
        try:
            if view.factors is None:
                raise ValueError("a reshape or a slice mixes its axes")
            for factors, position, index in view.takes:
                index = index(operands) if callable(index) else index
                substitute = substitute.taken(factors, position, index)
        except ValueError as error:
            self.decoded[view.leaf] = str(error)
            return None
        return Held(substitute, view)

    def through_call(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        params = step.eqn.params
        args = _constrained(args, params.get("in_shardings"))
        return _constrained(
            self.body(step.bodies[0], args, state), params.get("out_shardings")
        ), state

    def through_remat2(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        def run(arrays: list[Any], state: State) -> tuple[list, State]:
            return self.results(step.bodies[0], _merged(args, arrays), state), state

        params = step.eqn.params
        prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
        run = jax.checkpoint(run, prevent_cse=prevent_cse, policy=params["policy"])
        return run(_arrays(args), state)

    def through_rule(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        """The value is the rewritten one, and the derivative is the rule's."""
        values = self.results(
            step.bodies[0], _merged(args, lax.stop_gradient(_arrays(args))), state
        )
        original = functools.partial(bound, step.eqn)
        operands = all_dense(args, step.eqn.invars)
        return differentiated_as(lax.stop_gradient(values), original, operands), state

    def through_cond(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        if "branches_platforms" in step.eqn.params:
            raise ValueError(
                "cannot rewrite a product, or pass a weight, inside platform_dependent"
            )

        def branch(body: Body, state: State) -> tuple[list, State]:
            return self.results(body, args[1:], state), state

        return lax.switch(args[0], [functools.partial(branch, each) for each in step.bodies], state)

    def through_while(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        test, body = step.bodies
        first = step.eqn.params["cond_nconsts"]
        last = first + step.eqn.params["body_nconsts"]
        start, restored = _loop_values(body, last - first, args[last:], step.eqn.invars[last:])

        def goes_on(carry: tuple) -> Any:
            return self.results(test, [*args[:first], *restored(carry[0])], {})[0]

        def run(carry: tuple) -> tuple:
            values = self.body(body, [*args[first:last], *restored(carry[0])], state := carry[1])
            return _like(start, values, body), state

        if test.jaxpr.outvars[0].aval.shape:
            raise ValueError("cannot rewrite a while loop whose condition is batched by vmap")
        values, state = lax.while_loop(goes_on, run, (start, state))
        return restored(values), state

    def through_scan(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        """Run a scan, as one scan for each range of steps that replace the same products."""
        length = step.eqn.params["length"]
        limited = {p: r for p, r in self.layers.items() if p.scans[0][0] == step.number}
        cuts = sorted({0, length}.union(*((each.start, each.stop) for each in limited.values())))
        if len(cuts) <= 2:
            return self.scanned(step, args, state, range(length))
        ranges = [range(*ends) for ends in itertools.pairwise(cuts)]
        first, count = scan_counts(step.eqn)
        last = first + count
        stacked = {name: state.pop(name) for name in self.stacked(step) & state.keys()}
        parts = _split((all_dense(args[last:], step.eqn.invars[last:]), stacked), ranges)
        carried = args[first:last]
        order = reversed(range(len(ranges))) if step.eqn.params["reverse"] else range(len(ranges))
        for index in order:
            steps = ranges[index]
            xs, own = parts[index]
            rewriter = copy.copy(self)
            rewriter.chosen = self.chosen - {p for p in limited if steps.start not in limited[p]}
            operands = [*args[:first], *carried, *xs]
            results, state = rewriter.scanned(step, operands, state | own, steps)
            carried = results[:count]
            parts[index] = results[count:], {name: state.pop(name) for name in stacked}
        ys, stacked = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
        return [*carried, *ys], state | stacked

    def stacked(self, step: Step) -> set[str]:
        """Name the states that have an entry for each step of a scan."""
        scan = step.number, step.eqn.params["length"]
        return {p.name for p in step.bodies[0].products if p not in self.shared and scan in p.scans}

    def scanned(
        self, step: Step, args: list[Any], state: State, steps: range
    ) -> tuple[list, State]:
        (body,), params, variables = step.bodies, step.eqn.params, step.eqn.invars
        first, count = scan_counts(step.eqn)
        last = first + count
        start, restored = _loop_values(body, first, args[first:last], variables[first:last])
        stacked = self.stacked(step)
        views: list[Any] = [*body.inputs[last:]]

        def indexable(x: Any, view: View) -> bool:
            return isinstance(x, Held) and self.taken(x.substitute, view, 0) is not None

        # A substitute stays outside, and each step indexes it.
        xs = [
            None if indexable(x, view) else dense(x, var)
            for x, view, var in zip(args[last:], views, variables[last:], strict=True)
        ]
        indices = jnp.arange(steps.start, steps.stop) if any(x is None for x in xs) else None

        def run(carry: tuple, each: tuple) -> tuple[tuple, tuple]:
            (values, shared), (index, slices, own) = carry, each
            slices = [
                self.taken(whole.substitute, view, index) if x is None else x
                for x, whole, view in zip(slices, args[last:], views, strict=True)
            ]
            values = self.body(
                body, [*args[:first], *restored(values), *slices], state := shared | own
            )
            ys = all_dense(values[count:], body.jaxpr.outvars[count:])
            shared, own = ({name: state[name] for name in part} for part in (shared, own))
            return (_like(start, values, body), shared), (ys, own)

        shared, own = (
            {n: s for n, s in state.items() if (n in stacked) == kind} for kind in (False, True)
        )
        options = {key: params[key] for key in ("reverse", "unroll")}
        options["length"] = len(steps)
        (values, shared), (ys, own) = lax.scan(run, (start, shared), (indices, xs, own), **options)
        return [*restored(values), *ys], shared | own

    def through_shard_map(self, step: Step, args: list[Any], state: State) -> tuple[list, State]:
        (body,), params = step.bodies, step.eqn.params
        args, specs = [*args], [*params["in_specs"]]
        views: list[Any] = [*body.inputs]
        for index, (arg, view) in enumerate(zip(args, views, strict=True)):
            if not isinstance(arg, Held):
                continue
            try:
                substitute, specs[index] = _sharded(arg, view, specs[index], params["mesh"])
                args[index] = Held(substitute, view)
            except ValueError as error:
                self.decoded[view.leaf] = str(error)
                args[index] = dense(arg, step.eqn.invars[index])

        def run(arrays: list[Any], state: State) -> tuple[list, State]:
            return self.results(body, _merged(args, arrays), state), state

        return jax.shard_map(
            run,
            mesh=params["mesh"],
            in_specs=(specs, jax.P()),
            out_specs=([*params["out_specs"]], jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(_arrays(args), state)


def bound(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """The equation as it was traced."""
    operands = all_dense(args, eqn.invars)
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return [*results] if eqn.primitive.multiple_results else [results]


def dense(value: Any, var: Any) -> Any:
    if not isinstance(value, Held):
        return value
    assert value.view.factors is not None
    return arranged(value.substitute.dense(value.view.factors), value.view, var.aval)


def all_dense(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    return [*map(dense, values, variables)]


def _split(tree: Any, ranges: Sequence[range]) -> list[Any]:
    """Cut each leaf along its first axis. Unlike slices, this has a transpose that sums nothing."""
    leaves, structure = jax.tree.flatten(tree)
    pieces = [lax.split(leaf, [*map(len, ranges)]) for leaf in leaves]
    return [jax.tree.unflatten(structure, [p[i] for p in pieces]) for i in range(len(ranges))]


def _arrays(args: list[Any]) -> list[Any]:
    return [arg.substitute if isinstance(arg, Held) else arg for arg in args]


def _merged(args: list[Any], arrays: list[Any]) -> list[Any]:
    each = zip(args, arrays, strict=True)
    return [Held(array, arg.view) if isinstance(arg, Held) else array for arg, array in each]


def _loop_values(body: Body, first: int, args: list[Any], variables: Any) -> tuple[list, Any]:
    """What a loop carries, with None for a substitute that it leaves alone; and the way back."""
    same = unchanged(body.jaxpr, first, len(args))
    start = [
        None if stays and isinstance(arg, Held) else dense(arg, var)
        for arg, stays, var in zip(args, same, variables, strict=True)
    ]
    return start, lambda values: [a if v is None else v for a, v in zip(args, values, strict=True)]


def _like(start: list[Any], values: list[Any], body: Body) -> list[Any]:
    each = zip(start, values, body.jaxpr.outvars, strict=False)
    return [None if first is None else dense(value, var) for first, value, var in each]


def _constrained(values: list[Any], shardings: Any) -> list[Any]:
    """A `jit` is inlined, so its shardings become constraints."""
    return [
        lax.with_sharding_constraint(value, sharding)
        if isinstance(sharding, jax.NamedSharding)
        and sharding.mesh.auto_axes
        and not isinstance(value, Held)
        else value
        for value, sharding in zip(values, shardings or [None] * len(values), strict=True)
    ]


def _sharded(held: Held, inside: View, spec: Any, mesh: Any) -> tuple[Any, Any]:
    if inside.factors is None or (factors := held.view.factors) is None:
        raise ValueError("shard_map splits one of its axes unevenly")
    names: list[Any] = [None] * len(factors)
    for axis, each in zip(held.view.axes, spec, strict=False):
        if ways(mesh, each) > 1:
            names[axis[0]] = each
    return held.substitute.sharded(factors, names, [ways(mesh, each) for each in names])


def _filled(eqn: Any, args: list[Any], rows: jax.Array) -> jax.Array:
    """With the gather's own value where an index is out of range."""
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return rows
    indices, size = gather_indices(eqn, args), eqn.invars[0].aval.shape[gathered_axis(eqn)]
    inside = jnp.expand_dims(
        (indices >= 0) & (indices < size), eqn.params["dimension_numbers"].offset_dims
    )
    return jnp.where(inside, rows, eqn.params["fill_value"])
