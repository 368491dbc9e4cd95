"""Training in low precision: scaling recipes, their state, and a differentiable dot."""

from numfmt.training.dot import dot_general
from numfmt.training.gradients import value_and_grad
from numfmt.training.recipes import (
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    DotState,
    MXFP8Scaling,
    NVFP4Scaling,
    Recipe,
    advance,
)
from numfmt.training.state import ScalingState

__all__ = [
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "DotState",
    "MXFP8Scaling",
    "NVFP4Scaling",
    "Recipe",
    "ScalingState",
    "advance",
    "dot_general",
    "value_and_grad",
]
