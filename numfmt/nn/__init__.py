"""Flax NNX layers, and swapping them into a model."""

from numfmt.nn.linear import QuantizedLinear
from numfmt.nn.swap import quantize_model

__all__ = ["QuantizedLinear", "quantize_model"]
