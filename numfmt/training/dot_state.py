"""The state of one product, and the pytrees that hold such states."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Literal, TypeVar

import jax

from numfmt.quant.qarray import static
from numfmt.quant.serialization import serializable
from numfmt.training.state import ScalingState, advanced, check_types

if TYPE_CHECKING:
    from numfmt.training.recipes import Recipe

Tree = TypeVar("Tree")
Role = Literal["activations", "weights", "gradients"]
FIELD_OF: dict[Role, str] = {"activations": "lhs", "weights": "rhs", "gradients": "grad"}


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DotState:
    """The state of one product, which `recipe.init_dot` makes. It is a pytree.

    Attributes:
      lhs: the state of the activations.
      rhs: the state of the weights.
      grad: the state of the result's gradient.
      recipe: the recipe that made it.

    Examples:
      >>> import numfmt as nf
      >>> state = nf.DelayedScaling().init_dot()
      >>> state.lhs.element.name, state.grad.element.name
      ('e4m3', 'e5m2')
    """

    lhs: ScalingState
    rhs: ScalingState
    grad: ScalingState
    _key: jax.Array | None
    # The probe exists only inside `value_and_grad`. It holds zeros, and its cotangent brings back
    # the gradient's counts. It has a last axis of 1, by which `misuse` knows it in a jaxpr.
    _probe: jax.Array | None
    recipe: Recipe = static()

    def __repr__(self) -> str:
        parts = "".join(f"  {name}={getattr(self, name)},\n" for name in FIELD_OF.values())
        return f"DotState(\n  {self.recipe},\n{parts})"


def advance(state: Tree) -> Tree:
    """End a step for each `DotState` in a pytree, by its own recipe.

    `value_and_grad` does this itself, unless it is given `advance=False`.

    Args:
      state: a `DotState`, or any pytree that holds some.

    Returns:
      The same tree, with each state advanced.

    Raises:
      ValueError: if the tree holds no state, or one from `recipe.init`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import numfmt as nf
      >>> x, state = jnp.full(4, 896.0), nf.DelayedScaling().init_dot()
      >>> y, state = nf.training.dot_general(x, x, (([0], [0]), ([], [])), state=state)
      >>> float(state.lhs.scale), float(advance(state).lhs.scale)
      (1.0, 2.0)
    """
    return advance_each(state, None)


def advance_each(tree: Tree, recipe: Recipe | None) -> Tree:
    """Advance each state in a tree. A bare `ScalingState` needs `recipe`, as it names none."""

    def is_state(node: object) -> bool:
        return isinstance(node, DotState | ScalingState)

    def advance_one(node: object) -> object:
        if isinstance(node, DotState):
            check_recipe(node, recipe or node.recipe, "the state")
            tensors = {
                name: _advance(getattr(node, name), node.recipe, role)
                for role, name in FIELD_OF.items()
            }
            return dataclasses.replace(node, **tensors)
        if not isinstance(node, ScalingState):
            return node
        if recipe is None:
            raise ValueError("a state from recipe.init must be advanced by recipe.advance")
        return _advance(node, recipe, recipe._role_of_cast)

    if not any(map(is_state, jax.tree.leaves(tree, is_leaf=is_state))):
        raise ValueError(f"there is no scaling state to advance in this {type(tree).__name__}")
    return jax.tree.map(advance_one, tree, is_leaf=is_state)


def init_stack(recipe: Recipe, number: int, stack: tuple[int, ...]) -> DotState:
    """Make the state of a product in layers that are stacked in the shape `stack`.

    Products with different numbers, and the layers of a stack, round with different random bits.
    """
    key = jax.random.fold_in(jax.random.key(recipe.seed), number)
    if not stack:
        return recipe.init_dot(key)
    init = recipe.init_dot
    for _ in stack:
        init = jax.vmap(init)
    return init(jax.random.split(key, stack))


def is_dot_state(node: object) -> bool:
    return isinstance(node, DotState)


def dot_states_by_path(tree: object) -> dict[jax.tree_util.KeyPath, DotState]:
    """Find every `DotState` in a pytree."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_dot_state)
    return {path: node for path, node in nodes if is_dot_state(node)}


def check_recipe(state: DotState, recipe: Recipe, name: str) -> None:
    """Refuse a state of another recipe, which would run in place of the one that was named."""
    if not isinstance(state, DotState):
        raise TypeError(f"{name} must be a DotState, not a {type(state).__name__}")
    if state.recipe != recipe:
        raise ValueError(
            f"{name} was made for {state.recipe}, but the recipe here is {recipe}; "
            "nf.training.carry_over(old, new) moves its amaxes into a state of the new recipe"
        )


def check_dot_types(state: DotState) -> None:
    """Refuse a product's state if any part of it was cast to another dtype."""
    for tensor in state.lhs, state.rhs, state.grad:
        check_types(tensor)


def check_single(state: ScalingState) -> None:
    """Refuse a stack of states where one state is needed."""
    if state.amax.ndim:
        raise ValueError(f"this is a stack of {state.amax.shape} states; scan or vmap over it")


@functools.partial(jax.jit, static_argnums=(1, 2))
def _advance(state: ScalingState, recipe: Recipe, role: Role) -> ScalingState:
    recipe._check_state(state, role)
    return advanced(state, recipe._delay(role).next_amax)
