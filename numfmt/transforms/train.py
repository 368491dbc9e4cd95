"""Training an unchanged loss function with its products in low precision."""

import dataclasses
import fnmatch
import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.ops.choice import Implementation
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.trees import along
from numfmt.reporting import Report
from numfmt.tracing.axes import Axes, contracted_axes
from numfmt.tracing.listing import coverage
from numfmt.tracing.matrices import as_matmul, swapped, without_explicit_sharding
from numfmt.tracing.program import Program, is_packed, traced
from numfmt.tracing.rewriting import Rewriter, bound
from numfmt.tracing.walk import Product
from numfmt.training import derivatives, fake
from numfmt.training.dot import dot_general, ragged_dot
from numfmt.training.dot_state import DotState, check_dot_types, check_recipe, init_stack
from numfmt.training.recipes import Recipe
from numfmt.training.state import with_cast


@dataclasses.dataclass(frozen=True)
class Exempt:
    """A rule that leaves the first and the last layers of a `scan` in full precision.

    Layers count by their place in the stacked weights; under nested scans, in the outermost. The
    state is still stacked over all layers. A product outside any scan simply gets the recipe.

    Attributes:
      recipe: for the other layers.
      first: how many of the first layers are exempt.
      last: how many of the last layers are exempt.

    Raises:
      ValueError: if a count is negative, or the recipe is `FakeQuantization`.

    Examples:
      >>> import numfmt as nf
      >>> Exempt(nf.NVFP4Scaling(), first=1, last=2).layers(8)
      range(1, 6)
    """

    recipe: Recipe
    _: dataclasses.KW_ONLY
    first: int = 0
    last: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.recipe, Recipe):
            raise TypeError(f"Exempt takes a recipe, not a {type(self.recipe).__name__}")
        if not all(isinstance(count, int) and count >= 0 for count in (self.first, self.last)):
            raise ValueError(f"first and last count layers, not {self.first!r} and {self.last!r}")
        if self.recipe._stores_weights:
            raise ValueError("FakeQuantization stores a stack in one scheme, and exempts no layer")

    def layers(self, length: int) -> range:
        """Return the layers of a stack of this length that follow the recipe."""
        return range(self.first, length - self.last)


Rules = Mapping[str, Recipe | Exempt | None]
State = dict[str, DotState]
Operands = list[jax.Array]


def transform(
    loss: Callable[..., Any],
    recipe: Recipe | Exempt | Rules,
    *,
    has_aux: bool = False,
    implementation: Implementation | None = None,
) -> "LowPrecision":
    """Give each product of `loss(params, ...)` that takes a parameter a recipe and a state.

    Args:
      loss: a function that is written for dense arrays. Its first argument is the parameters.
      recipe: one recipe for all products; or rules, which map patterns such as `"head*"` to a
        recipe or None. The first pattern that matches a name from `products` decides. `"*"`
        leaves out products of two activations. An `Exempt` may stand for any recipe.
      has_aux: whether `loss` returns `(value, aux)`. The result then gives `(value, state, aux)`.
      implementation: as in `matmul`.

    Returns:
      A function `low(params, state, ...) -> (value, state)`, for `value_and_grad`. Its method
      `low.init(params, ...)` makes the state.

    Raises:
      TypeError: if `recipe` is neither a recipe nor rules.
      ValueError: from the result, if a pattern matches nothing, a product cannot be rewritten, or a
        state is of another recipe. `carry_over` moves a state to a new recipe.

    Examples:
      >>> import numfmt as nf
      >>> params, x = {"w": jnp.ones((4, 2))}, jnp.full((1, 4), 3.0)
      >>> low = transform(lambda params, x: (x @ params["w"]).sum(), nf.DelayedScaling())
      >>> value, state = low(params, low.init(params, x), x)
      >>> float(value), float(state["w"].lhs.latest_amax)
      (24.0, 3.0)
    """
    rules = dict(recipe) if isinstance(recipe, Mapping) else {"*": recipe}
    kinds = Recipe | Exempt | None
    if not all(isinstance(p, str) and isinstance(r, kinds) for p, r in rules.items()):
        raise TypeError("give a recipe, or a dict from name patterns to a recipe or None")
    return LowPrecision(loss, rules, has_aux, implementation)


class LowPrecision:
    """A loss whose products run in low precision, which `transform` makes.

    Call it as `low(params, state, ...)`. Its methods take the arguments of the original loss, and
    raise a `ValueError` if the rules do not fit that function.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        rules: Rules,
        has_aux: bool,
        implementation: Implementation | None,
    ) -> None:
        self._loss = loss
        self._rules = rules
        self._has_aux = has_aux
        self._implementation = implementation
        self.__name__ = getattr(loss, "__name__", type(loss).__name__)

    def init(self, params: Any, *args: Any, **kwargs: Any) -> State:
        """Make the state that a call takes.

        Returns:
          A `DotState` for each product that has a recipe, by name. Under a scan it is stacked.
        """
        chosen = self._chosen(traced(self._loss, (params, *args), kwargs))
        return {
            product.name: init_stack(recipe, zlib.crc32(product.name.encode()), product.stack)
            for product, recipe in chosen.items()
        }

    def __call__(self, params: Any, state: State, *args: Any, **kwargs: Any) -> tuple:
        program = traced(self._loss, (params, *args), kwargs)
        chosen = self._chosen(program)
        _check_state(state, chosen)
        program, state = _with_rounded_weights(program, chosen, state)
        multiplied = [product for product in chosen if product.kind != "gather"]
        rewriter = Rewriter(multiplied, self._product, layers=self._layers(chosen))
        result, state = rewriter.run(program, {}, state)
        if self._has_aux:
            return result[0], state, result[1]
        return result, state

    def export(self, params: Any, *args: Any, **kwargs: Any) -> Any:
        """Quantize the weights that train under `FakeQuantization`, as the forward pass does.

        Returns:
          The parameters, with a `QArray` for each such weight.

        Raises:
          ValueError: if there is no such weight, or the rules give one two schemes.

        Examples:
          >>> import numfmt as nf
          >>> low = transform(lambda w, x: (x @ w).sum(), nf.FakeQuantization("int8"))
          >>> low.export(jnp.ones((4, 2)), jnp.ones((1, 4))).scheme.name
          'int8'
        """
        program = traced(self._loss, (params, *args), kwargs)
        weights = _fake_quantized_weights(program, self._chosen(program))
        if not weights:
            raise ValueError("no weight trains under FakeQuantization; use quantize_tree")
        quantized = {
            index: along(program.leaves[index], axes, scheme)
            for index, (axes, scheme) in weights.items()
        }
        return program.with_parameters(quantized)

    def coverage(self, params: Any, *args: Any, **kwargs: Any) -> Report:
        """Report how much of the function runs in low precision.

        Returns:
          The shares of the `flops` and the `bytes` that a recipe reaches, and the products that
          are `left_alone`, each with its reason.
        """
        program = traced(self._loss, (params, *args), kwargs)
        return coverage(program, self._chosen(program), _why_left_alone)

    def _chosen(self, program: Program) -> dict[Product, Recipe]:
        """Apply the rules, and return the recipe of each product that gets one."""
        if any(map(is_packed, program.leaves)):
            raise ValueError("the parameters must be dense; packed ones train through init_lora")
        chosen = {}
        used_patterns = set()
        for product in program.products:
            matching = [pattern for pattern in self._rules if _matches(pattern, product)]
            rule = self._rule(product)
            recipe = rule.recipe if isinstance(rule, Exempt) else rule
            if product.kind == "gather" and recipe and not recipe._stores_weights:
                continue  # a lookup multiplies nothing, so only its stored table can be rounded
            used_patterns.update(matching)
            if recipe is not None:
                chosen[product] = recipe
        for pattern in self._rules:
            if pattern not in used_patterns:
                names = dict.fromkeys(product.name for product in program.products if product.flops)
                listed = ", ".join(list(names)[:12])
                raise ValueError(f"the pattern {pattern!r} matches no product; these are: {listed}")
        if not chosen:
            raise ValueError("the rules give no product a recipe")
        Rewriter(chosen, self._product)  # which refuses what it cannot rewrite
        self._layers(chosen)  # which refuses an exemption that cannot hold
        return chosen

    def _rule(self, product: Product) -> Recipe | Exempt | None:
        """Return what the first pattern that matches a product gives it."""
        return next((r for pattern, r in self._rules.items() if _matches(pattern, product)), None)

    def _layers(self, chosen: dict[Product, Recipe]) -> dict[Product, range]:
        """Find the layers that follow their recipe, for each product that has exempt ones."""
        rules = {product: self._rule(product) for product in chosen if product.stack}
        layers = {}
        for product, rule in rules.items():
            if isinstance(rule, Exempt):
                layers[product] = rule.layers(product.stack[0])
                if not layers[product]:
                    raise ValueError(
                        f"{product.name} has {product.stack[0]} layers, so exempting the first "
                        f"{rule.first} and the last {rule.last} leaves none to the recipe"
                    )
        for pattern, rule in self._rules.items():
            if isinstance(rule, Exempt) and rule not in rules.values():
                raise ValueError(f"the pattern {pattern!r} exempts layers, but decides no scan's")
        return layers

    def _product(
        self, product: Product, operands: Operands, state: DotState
    ) -> tuple[jax.Array, DotState]:
        """Compute one product under its state's recipe, and return it with the new state."""
        if state.recipe._stores_weights:
            run = functools.partial(_fake_product, product)
            return without_explicit_sharding(run, product, operands, state)
        if not product.in_rule or state._probe is None:
            return self._dot(product, operands, state)
        y, after = self._dot(product, operands, dataclasses.replace(state, _probe=None))
        # The function's own rule gives the gradient, but the use must still be counted.
        probe = derivatives.with_counted_gradient(jnp.zeros(0), state._probe)[1]
        return y, dataclasses.replace(after, _probe=probe)

    def _dot(
        self, product: Product, operands: Operands, state: DotState
    ) -> tuple[jax.Array, DotState]:
        """Express a product of any kind as one of ours, which has the weight on the right."""
        dtype = product.eqn.outvars[0].aval.dtype
        dot = functools.partial(
            dot_general, preferred_element_type=dtype, implementation=self._implementation
        )
        if product.kind == "dot" and product.side == 1:
            x, w = operands
            params = product.eqn.params
            return dot(
                x,
                w,
                params["dimension_numbers"],
                state=state,
                out_sharding=params["out_sharding"],
            )

        def with_the_weight_on_the_right(
            operands: Operands, state: DotState
        ) -> tuple[jax.Array, DotState]:
            w, x = operands
            inner, batch = product.eqn.params["dimension_numbers"]
            y, state = dot(x, w, (inner[::-1], batch[::-1]), state=state)
            return swapped(y, len(batch[0]), jnp.ndim(x) - len(inner[1])), state

        def by_groups(operands: Operands, state: DotState) -> tuple[jax.Array, DotState]:
            x, w, sizes = operands
            numbers = product.eqn.params["ragged_dot_dimension_numbers"]
            contracted = numbers.dot_dimension_numbers[0][1]
            w = jnp.moveaxis(w, (*numbers.rhs_group_dimensions, *contracted), (0, 1))
            stack = w.reshape(*w.shape[:2], math.prod(w.shape[2:]))
            y, state = ragged_dot(
                x, stack, sizes, dtype, state=state, implementation=self._implementation
            )
            return y.reshape(len(x), *w.shape[2:]), state

        def as_matrices(operands: Operands, state: DotState) -> tuple[jax.Array, DotState]:
            form = as_matmul(product, operands)
            # The kernels take no batch axis, so one of length 1 is dropped.
            x, w = (stack[0] if len(stack) == 1 else stack for stack in (form.x, form.dense()))
            batch = tuple(range(x.ndim - 2))
            contracted = (x.ndim - 1,), (x.ndim - 2,)
            y, state = dot(x, w, (contracted, (batch, batch)), state=state)
            return form.finish(y), state

        forms = {"dot": with_the_weight_on_the_right, "ragged_dot": by_groups, "conv": as_matrices}
        return without_explicit_sharding(forms[product.kind], product, operands, state)


def _matches(pattern: str, product: Product) -> bool:
    """Tell whether a rule names a product. A bare `"*"` names only those that have a weight."""
    if product.weight is None and not pattern.strip("*"):
        return False
    return pattern == product.name or fnmatch.fnmatchcase(product.name, pattern)


def _check_state(state: State, chosen: dict[Product, Recipe]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError("the second argument is the state, from init")
    mismatched = {product.name for product in chosen} ^ state.keys()
    if mismatched:
        name = min(mismatched)
        fault = "has an unused entry for" if name in state else "lacks"
        raise ValueError(f"the state {fault} {name}; make it with init, from the same rules")
    for product, recipe in chosen.items():
        check_recipe(state[product.name], recipe, f"the state of {product.name}")
        check_dot_types(state[product.name])


def _why_left_alone(product: Product) -> str:
    if product.kind == "gather":
        return "it only looks rows up"
    return "no rule gives it a recipe" if product.weight else "neither operand is a parameter"


def _fake_quantized_weights(
    program: Program, chosen: dict[Product, Recipe]
) -> dict[int, tuple[Axes, Scheme]]:
    """Find the axes and the scheme of each weight under `FakeQuantization`, by its leaf's index."""
    scheme_of = {
        product: get_scheme(recipe.weights)  # type: ignore[arg-type]
        for product, recipe in chosen.items()
        if recipe._stores_weights and product.weight
    }
    weights = {}
    for index, axes in contracted_axes(program, list(scheme_of)).items():
        uses = [p for p in program.products if p.weight and p.weight.leaf == index]
        if axes is None or len({scheme_of.get(use) for use in uses}) > 1:
            cause = "rules treat its uses differently" if axes else "it is not multiplied as it is"
            raise ValueError(f"cannot store {program.paths[index]} in one scheme: {cause}")
        weights[index] = axes, scheme_of[uses[0]]
    return weights


def _with_rounded_weights(
    program: Program, chosen: dict[Product, Recipe], state: State
) -> tuple[Program, State]:
    """Round each weight under `FakeQuantization` once, and note its counts in its uses' states."""
    leaves = list(program.leaves)
    state = dict(state)
    for index, (axes, scheme) in _fake_quantized_weights(program, chosen).items():
        leaves[index], counts = fake.parameter(jnp.asarray(leaves[index]), axes, scheme)
        uses = {p.name: p.stack for p in chosen if p.weight and p.weight.leaf == index}
        for name, layers in uses.items():
            rhs = with_cast(state[name].rhs, fake.by_layer(counts, layers))
            state[name] = dataclasses.replace(state[name], rhs=rhs)
    return dataclasses.replace(program, leaves=leaves), state


def _fake_product(
    product: Product, operands: Operands, state: DotState
) -> tuple[jax.Array, DotState]:
    """Compute a product under `FakeQuantization`. A weight arrives already rounded."""
    recipe: Any = state.recipe
    rhs = state.rhs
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
