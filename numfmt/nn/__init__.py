"""Flax layers, and swapping them into a model."""

from numfmt.nn.calibration import gptq_model
from numfmt.nn.dot import Scaling
from numfmt.nn.embed import QuantizedEmbed
from numfmt.nn.gradients import value_and_grad
from numfmt.nn.linear import QuantizedLinear
from numfmt.nn.linen import LinenDot
from numfmt.nn.swap import quantize_model
from numfmt.nn.training import (
    LowPrecisionLinear,
    advance,
    convert_for_training,
    scaling_states,
)

__all__ = [
    "LinenDot",
    "LowPrecisionLinear",
    "QuantizedEmbed",
    "QuantizedLinear",
    "Scaling",
    "advance",
    "convert_for_training",
    "gptq_model",
    "quantize_model",
    "scaling_states",
    "value_and_grad",
]
