"""`transform`: an unchanged loss function, with its products in low precision."""

import dataclasses
import fnmatch
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.ops.choice import Implementation
from numfmt.quant import get_scheme
from numfmt.quant.trees import along
from numfmt.reporting import Report
from numfmt.tracing.axes import Axes, contracted_axes
from numfmt.tracing.listing import coverage
from numfmt.tracing.matrices import as_matmul, swapped, without_explicit_sharding
from numfmt.tracing.program import Program, is_packed, traced
from numfmt.tracing.rewriting import Rewriter, bound
from numfmt.tracing.walk import Product
from numfmt.training import derivatives, fake
from numfmt.training.dot import dot_general
from numfmt.training.recipes import (
    DotState,
    FakeQuantization,
    Recipe,
    check_dot_types,
    check_recipe,
)
from numfmt.training.state import with_cast

Rules = Mapping[str, Recipe | None]
State = dict[str, DotState]


def transform(
    loss: Callable[..., Any],
    recipe: Recipe | Rules,
    *,
    has_aux: bool = False,
    implementation: Implementation | None = None,
) -> "LowPrecision":
    """Give each product of `loss(params, ...)` that takes a parameter a recipe and a state.

    Args:
      loss: written for dense arrays. Its first argument is the parameters.
      recipe: one for all; or rules, from patterns such as `"head*"` to a recipe or None. The first
        that matches a name from `products` decides. `"*"` leaves out products of two activations.
      has_aux: whether `loss` returns `(value, aux)`. The result then gives `(value, state, aux)`.
      implementation: as in `matmul`.

    Returns:
      `low(params, state, ...) -> (value, state)`, for `value_and_grad`. `low.init(params, ...)`
      gives the state.

    Raises:
      ValueError: from those, if a pattern matches nothing, a product cannot be rewritten, or a
        state is of another recipe. `carry_over` moves a state to a new recipe.
    """
    rules = dict(recipe) if isinstance(recipe, Mapping) else {"*": recipe}
    if not all(isinstance(p, str) and isinstance(r, Recipe | None) for p, r in rules.items()):
        raise TypeError("give a recipe, or a dict from name patterns to a recipe or None")
    return LowPrecision(loss, rules, has_aux, implementation)


class LowPrecision:
    """What `transform` returns."""

    def __init__(self, loss: Any, rules: Rules, has_aux: bool, implementation: Any) -> None:
        self._loss, self._rules = loss, rules
        self._has_aux, self._implementation = has_aux, implementation
        self.__name__ = getattr(loss, "__name__", type(loss).__name__)

    def init(self, params: Any, *args: Any, **kwargs: Any) -> State:
        """A `DotState` for each chosen product, by name. A scanned layer's is stacked."""
        chosen = self._chosen(traced(self._loss, (params, *args), kwargs))
        return {p.name: _initial(recipe, p.name, p.stack) for p, recipe in chosen.items()}

    def __call__(self, params: Any, state: State, *args: Any, **kwargs: Any) -> tuple:
        program = traced(self._loss, (params, *args), kwargs)
        chosen = self._chosen(program)
        _check_state(state, chosen)
        program, state = _with_rounded_weights(program, chosen, state)
        rewriter = Rewriter([p for p in chosen if p.kind != "gather"], self._product)
        result, state = rewriter.run(program, {}, state)
        return (result[0], state, result[1]) if self._has_aux else (result, state)

    def export(self, params: Any, *args: Any, **kwargs: Any) -> Any:
        """The parameters, with a `QArray` for each that trains under `FakeQuantization`."""
        program = traced(self._loss, (params, *args), kwargs)
        if not (weights := _exported(program, self._chosen(program))):
            raise ValueError("no weight trains under FakeQuantization; use quantize_tree")
        return program.with_parameters(
            {i: along(program.leaves[i], *w) for i, w in weights.items()}
        )

    def coverage(self, params: Any, *args: Any, **kwargs: Any) -> Report:
        """The shares of the `flops` and `bytes` that a recipe reaches, and what is `left_alone`."""

        def why(product: Product) -> str:
            if product.kind == "gather":
                return "it only looks rows up"
            return (
                "no rule gives it a recipe" if product.weight else "neither operand is a parameter"
            )

        program = traced(self._loss, (params, *args), kwargs)
        return coverage(program, self._chosen(program), why)

    def _chosen(self, program: Program) -> dict[Product, Recipe]:
        if any(map(is_packed, program.leaves)):
            raise ValueError("the parameters must be dense; packed ones train through init_lora")
        chosen, unused = {}, dict(self._rules)
        for product in program.products:
            fitting = [pattern for pattern in self._rules if _matches(pattern, product)]
            recipe = self._rules[fitting[0]] if fitting else None
            usable = product.kind != "gather" or isinstance(recipe, FakeQuantization | None)
            for pattern in fitting if usable else ():
                unused.pop(pattern, None)
            if recipe is not None and usable:
                chosen[product] = recipe
        if unused:
            names = ", ".join([*dict.fromkeys(p.name for p in program.products if p.flops)][:12])
            raise ValueError(
                f"the pattern {next(iter(unused))!r} matches no product; these are: {names}"
            )
        if not chosen:
            raise ValueError("the rules give no product a recipe")
        Rewriter(chosen, self._product)  # which refuses what it cannot rewrite
        return chosen

    def _product(self, product: Product, operands: list[Any], state: DotState) -> tuple:
        if isinstance(state.recipe, FakeQuantization):
            run = functools.partial(_fake_product, product)
            return without_explicit_sharding(run, product, operands, state)
        if not product.in_rule or state._probe is None:
            return self._dot(product, operands, state)
        y, after = self._dot(product, operands, dataclasses.replace(state, _probe=None))
        # The function's own rule gives the gradient, but the use must still be counted.
        probe = derivatives.with_counted_gradient(jnp.zeros(0), state._probe)[1]
        return y, dataclasses.replace(after, _probe=probe)

    def _dot(self, product: Product, operands: list[Any], state: DotState) -> tuple:
        dtype = product.eqn.outvars[0].aval.dtype
        dot: Any = functools.partial(
            dot_general, preferred_element_type=dtype, implementation=self._implementation
        )
        if product.kind == "dot" and product.side == 1:
            params = product.eqn.params
            return dot(
                *operands,
                params["dimension_numbers"],
                state=state,
                out_sharding=params["out_sharding"],
            )

        def with_the_weight_on_the_right(operands: list[Any], state: DotState) -> tuple:
            inner, batch = product.eqn.params["dimension_numbers"]
            y, state = dot(*operands[::-1], (inner[::-1], batch[::-1]), state=state)
            return swapped(y, len(batch[0]), jnp.ndim(operands[1]) - len(inner[1])), state

        def as_matrices(operands: list[Any], state: DotState) -> tuple:
            form = as_matmul(product, operands)
            x, w = (a[0] if len(a) == 1 else a for a in (form.x, form.dense()))
            batch = tuple(range(x.ndim - 2))
            y, state = dot(x, w, (((x.ndim - 1,), (x.ndim - 2,)), (batch, batch)), state=state)
            return form.finish(y), state

        run = with_the_weight_on_the_right if product.kind == "dot" else as_matrices
        return without_explicit_sharding(run, product, operands, state)


def _matches(pattern: str, product: Product) -> bool:
    if product.weight is None and not pattern.strip("*"):
        return False
    return pattern == product.name or fnmatch.fnmatchcase(product.name, pattern)


def _check_state(state: State, chosen: dict[Product, Recipe]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError("the second argument is the state, from init")
    if odd := {product.name for product in chosen} ^ state.keys():
        fault = "has an unused entry for" if min(odd) in state else "lacks"
        raise ValueError(f"the state {fault} {min(odd)}; make it with init, from the same rules")
    for product, recipe in chosen.items():
        check_recipe(state[product.name], recipe, f"the state of {product.name}")
        check_dot_types(state[product.name])


def _initial(recipe: Recipe, name: str, stack: tuple[int, ...]) -> DotState:
    """Each product, and each layer of a stack, rounds with its own random bits."""
    key = jax.random.fold_in(jax.random.key(getattr(recipe, "seed", 0)), zlib.crc32(name.encode()))
    init = recipe.init_dot
    for _ in stack:
        init = jax.vmap(init)
    return init(jax.random.split(key, stack) if stack else key)


def _exported(program: Program, chosen: dict[Product, Recipe]) -> dict[int, tuple[Axes, Any]]:
    """By leaf, the axes and the scheme of each weight under `FakeQuantization`."""
    fake = {p: r for p, r in chosen.items() if isinstance(r, FakeQuantization) and p.weight}
    found = {}
    for index, axes in contracted_axes(program, [*fake]).items():
        uses = (p for p in program.products if p.weight and p.weight.leaf == index)
        schemes = {get_scheme(fake[p].scheme) if p in fake else None for p in uses}
        if axes is None or len(schemes) > 1:
            cause = "rules treat its uses differently" if axes else "it is not multiplied as it is"
            raise ValueError(f"cannot store {program.paths[index]} in one scheme: {cause}")
        found[index] = axes, schemes.pop()
    return found


def _with_rounded_weights(
    program: Program, chosen: dict[Product, Recipe], state: State
) -> tuple[Program, State]:
    """Round each weight under `FakeQuantization` once, and note its counts in its uses' states."""
    leaves, state = [*program.leaves], dict(state)
    for index, (axes, scheme) in _exported(program, chosen).items():
        leaves[index], counts = fake.parameter(jnp.asarray(leaves[index]), axes, scheme)
        uses = {p.name: p.stack for p in chosen if p.weight and p.weight.leaf == index}
        for name, layers in uses.items():
            rhs = with_cast(state[name].rhs, fake.by_layer(counts, layers))
            state[name] = dataclasses.replace(state[name], rhs=rhs)
    return dataclasses.replace(program, leaves=leaves), state


def _fake_product(product: Product, operands: list[Any], state: DotState) -> tuple:
    """A product under `FakeQuantization`. An operand that is a parameter is already rounded."""
    recipe, rhs = state.recipe, state.rhs
    assert isinstance(recipe, FakeQuantization)
    if product.weight and recipe.activations is None:
        x_counts = fake.activations(jnp.asarray(operands[1 - product.side]), None)[1]
        y = bound(product.eqn, operands)[0]
    else:
        form = as_matmul(product, operands)
        x, x_counts = fake.activations(form.x, recipe.activations)
        w = form.dense()
        if not product.weight:
            w, w_counts = fake.weights(w, recipe.scheme)
            rhs = with_cast(rhs, w_counts)
        dtype = product.eqn.outvars[0].aval.dtype
        y = form.finish(jnp.matmul(x, w, preferred_element_type=dtype))
    y, probe = derivatives.with_counted_gradient(y, state._probe)
    return y, dataclasses.replace(state, lhs=with_cast(state.lhs, x_counts), rhs=rhs, _probe=probe)
