"""Calibrated quantization: arrays in, arrays out. Weights are `[out, in]`."""

from typing import TYPE_CHECKING

from numfmt import lazy
from numfmt.formats.hadamard import hadamard
from numfmt.ptq.awq import awq, awq_scales
from numfmt.ptq.distillation import distill
from numfmt.ptq.gptq import gptq
from numfmt.ptq.mixed_precision import Mixed, keep_salient
from numfmt.ptq.rotations import rotated
from numfmt.ptq.smoothquant import smoothquant_scales, static_scale
from numfmt.ptq.statistics import Statistics
from numfmt.ptq.two_sided import two_sided

# `calibrate` lives with the engine, which is built on this package.
if TYPE_CHECKING:
    from numfmt.calibration import calibrate
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = [
    "Mixed",
    "Statistics",
    "awq",
    "awq_scales",
    "calibrate",
    "distill",
    "gptq",
    "hadamard",
    "keep_salient",
    "rotated",
    "smoothquant_scales",
    "static_scale",
    "two_sided",
]
