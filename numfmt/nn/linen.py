"""Low-precision training for Flax Linen."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen

from numfmt import training
from numfmt.ops.choice import Implementation
from numfmt.quant.serialization import from_state_dict
from numfmt.training.dot_state import check_recipe

COLLECTION = "scaling"


class LinenDot(linen.Module):
    """A `dot_general` for `Dense` and `DenseGeneral`, with its state in the `"scaling"` collection.

    Pass `dot_general_cls=functools.partial(LinenDot, recipe)`. The state is frozen unless `apply`
    makes the collection mutable.
    """

    recipe: training.Recipe = training.DelayedScaling()
    implementation: Implementation | None = None

    @linen.compact
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        key = jax.random.key(zlib.crc32("/".join(self.path).encode()))  # differs between layers
        variable = self.variable(COLLECTION, "state", self.recipe.init_dot, key)
        state = variable.value
        if isinstance(state, Mapping):  # restored with no target
            state = from_state_dict(self.recipe.init_dot(key), state)
        check_recipe(state, self.recipe, f"the state of {'/'.join(self.path)}")
        # Never update=False: training with an immutable collection should raise, not stall.
        y, state = training.dot_general(
            *args, state=state, implementation=self.implementation, **kwargs
        )
        if variable.is_mutable() and not self.is_initializing():
            variable.value = state
        return y
