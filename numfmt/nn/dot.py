"""The module that gives an NNX layer a low-precision product and its state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from numfmt import training
from numfmt.ops.choice import Implementation
from numfmt.quant.serialization import from_state_dict, serializable
from numfmt.training import DotState, Recipe
from numfmt.training.dot_state import check_recipe

_FIELDS = [field.name for field in dataclasses.fields(DotState)]


@serializable
@jax.tree_util.register_pytree_with_keys_class
class _Listed(DotState):
    """A `DotState` that is stored as a list.

    `nnx.replace_by_pure_dict` would take a dict for a path to more variables.
    """

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        *children, recipe = (getattr(self, name) for name in _FIELDS)
        return [(jax.tree_util.SequenceKey(i), child) for i, child in enumerate(children)], recipe

    @classmethod
    def tree_unflatten(cls, recipe: Any, children: Any) -> "_Listed":
        return cls(*[*children, recipe])


def _as(cls: type, state: DotState) -> DotState:
    return cls(*(getattr(state, name) for name in _FIELDS))


def _restored(value: Any, recipe: Recipe | None) -> Any:
    """Turn what Flax's checkpointing or sharding made of a `DotState` back into one."""
    if isinstance(value, DotState):
        return _as(DotState, value)
    if recipe is None or not (value is None or isinstance(value, list | tuple | Mapping)):
        return value
    one = jax.eval_shape(recipe.init_dot)
    if value is None:  # what `nnx.get_partition_spec` gives for anything that has no shape
        return jax.tree.map(lambda _: jax.P(), one)
    stack = (value["lhs"] if isinstance(value, Mapping) else value[0])["amax"].shape
    target = jax.tree.map(lambda leaf: leaf.update(shape=stack + leaf.shape), one)
    return from_state_dict(target, value)


class Scaling(nnx.Variable):
    """This variable holds a layer's `DotState`. It is no `nnx.Param`, so optimizers skip it."""

    def __init__(self, value: Any, **metadata: Any) -> None:
        super().__init__(value, **{"recipe": getattr(value, "recipe", None), **metadata})

    @classmethod
    def from_metadata(cls, value: Any, attributes: dict[str, Any]) -> nnx.Variable:
        return super().from_metadata(_restored(value, attributes.get("recipe")), attributes)

    def get_value(self, **options: Any) -> Any:
        value = self.get_raw_value()
        return _as(_Listed, value) if isinstance(value, DotState) else super().get_value(**options)

    def set_value(self, value: Any, **_: Any) -> None:
        self.set_raw_value(value)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        super().set_raw_value(_restored(value, self.recipe), **options)


class Dot(nnx.Module):
    """This module takes the place of a layer's `dot_general`.

    Either of Flax's evaluation flags freezes the state, except during a training step: people set
    them to turn off dropout while they fine-tune, too.
    """

    def __init__(self, state: DotState, implementation: Implementation | None) -> None:
        self.state = Scaling(state)
        self.recipe = state.recipe  # apart from the state, which `nnx.update` may replace
        self.implementation = implementation
        self.deterministic = False
        self.use_running_average = False
        self.viewed_within_step = False

    @property
    def evaluating(self) -> bool:
        return self.deterministic or self.use_running_average

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """Class method used by ``nnx.view``.

        Args:
          deterministic: if True, calls leave the scaling state as it is.
          use_running_average: the same.
        """
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average
        self.viewed_within_step = self._in_a_step and bool(deterministic or use_running_average)

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        check_recipe(self.state.get_raw_value(), self.recipe, "the layer's state")
        update = not self.evaluating or (self._in_a_step and not self.viewed_within_step)
        options = {"update": update, "implementation": self.implementation, **kwargs}
        y, state = training.dot_general(*args, state=self.state.get_raw_value(), **options)
        if update:
            self.state.set_value(state)
        return y

    @property
    def _in_a_step(self) -> bool:
        return self.state.get_raw_value()._probe is not None
