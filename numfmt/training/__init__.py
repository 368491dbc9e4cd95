"""Training in low precision: scaling recipes, their state, and a differentiable dot."""

from typing import TYPE_CHECKING

from numfmt import lazy
from numfmt.training.carrying import carry_over
from numfmt.training.dot import dot_general
from numfmt.training.gradients import value_and_grad
from numfmt.training.recipes import (
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    DotState,
    FakeQuantization,
    MXFP8Scaling,
    NVFP4Scaling,
    Recipe,
    advance,
)
from numfmt.training.state import ScalingState

# `transform` lives with the other transforms, which are built on this package.
if TYPE_CHECKING:
    from numfmt.transforms.train import LowPrecision, transform
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = [
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "DotState",
    "FakeQuantization",
    "LowPrecision",
    "MXFP8Scaling",
    "NVFP4Scaling",
    "Recipe",
    "ScalingState",
    "advance",
    "carry_over",
    "dot_general",
    "transform",
    "value_and_grad",
]
