"""Schemes, quantized tensors and the rules that choose their scales."""

from numfmt.quant.conversion import dequantize, fake_quantize, quantize, zeros
from numfmt.quant.joining import concatenate, stack
from numfmt.quant.qarray import QArray
from numfmt.quant.report import ErrorReport, error_report
from numfmt.quant.scheme import Scheme, get_scheme
from numfmt.quant.trees import quantize_tree

__all__ = [
    "ErrorReport",
    "QArray",
    "Scheme",
    "concatenate",
    "dequantize",
    "error_report",
    "fake_quantize",
    "get_scheme",
    "quantize",
    "quantize_tree",
    "stack",
    "zeros",
]
