"""The module that gives an NNX layer a low-precision product and its state."""

from typing import Any

import jax
from flax import nnx

from numfmt import training
from numfmt.ops.choice import Implementation
from numfmt.training import DotState


class Scaling(nnx.Variable):
    """Holds a layer's `DotState`. It is no `nnx.Param`, so optimizers never see it."""


class Dot(nnx.Module):
    """Takes the place of a layer's `dot_general`."""

    def __init__(self, state: DotState, implementation: Implementation | None) -> None:
        self.state = Scaling(state)
        self.implementation = implementation
        self.use_running_average = False  # the attribute that `model.eval()` sets

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        update = not self.use_running_average
        options = {"update": update, "implementation": self.implementation, **kwargs}
        y, state = training.dot_general(*args, state=self.state.get_value(), **options)
        if update:
            self.state.set_value(state)
        return y
