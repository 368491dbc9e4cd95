"""Training in low precision: scaling recipes, their state, and a differentiable dot."""

from typing import TYPE_CHECKING

from numfmt import lazy
from numfmt.training.carrying import carry_over
from numfmt.training.casts import Cast, Delayed, FourOverSix, Hadamard
from numfmt.training.dot import dot_general, ragged_dot
from numfmt.training.dot_state import DotState, advance
from numfmt.training.gradients import value_and_grad
from numfmt.training.presets import (
    BlockScaling,
    CurrentScaling,
    DelayedScaling,
    FakeQuantization,
    INT8Scaling,
    MXFP4Scaling,
    MXFP8Scaling,
    NVFP4Scaling,
)
from numfmt.training.recipes import Recipe
from numfmt.training.state import ScalingState

# `transform` lives with the other transforms, which are built on this package.
if TYPE_CHECKING:
    from numfmt.transforms.train import Exempt, LowPrecision, transform
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = [
    "BlockScaling",
    "Cast",
    "CurrentScaling",
    "Delayed",
    "DelayedScaling",
    "DotState",
    "Exempt",
    "FakeQuantization",
    "FourOverSix",
    "Hadamard",
    "INT8Scaling",
    "LowPrecision",
    "MXFP4Scaling",
    "MXFP8Scaling",
    "NVFP4Scaling",
    "Recipe",
    "ScalingState",
    "advance",
    "carry_over",
    "dot_general",
    "ragged_dot",
    "transform",
    "value_and_grad",
]
