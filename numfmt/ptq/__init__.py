"""Calibrated quantization: arrays in, arrays out. Weights are `[out, in]`."""

from numfmt.ptq.awq import awq, awq_scales
from numfmt.ptq.calibration import calibrate
from numfmt.ptq.gptq import gptq
from numfmt.ptq.mixed_precision import Mixed, keep_salient
from numfmt.ptq.smoothquant import smoothquant_scales, static_scale
from numfmt.ptq.statistics import Statistics

__all__ = [
    "Mixed",
    "Statistics",
    "awq",
    "awq_scales",
    "calibrate",
    "gptq",
    "keep_salient",
    "smoothquant_scales",
    "static_scale",
]
