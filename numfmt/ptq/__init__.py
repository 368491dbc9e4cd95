"""Calibrated quantization: arrays in, arrays out. Weights are `[out, in]`."""

import importlib
from typing import TYPE_CHECKING, Any

from numfmt.formats.hadamard import hadamard
from numfmt.ptq.awq import awq, awq_scales
from numfmt.ptq.distillation import distill
from numfmt.ptq.gptq import gptq
from numfmt.ptq.mixed_precision import Mixed, keep_salient
from numfmt.ptq.rotations import rotated
from numfmt.ptq.smoothquant import smoothquant_scales, static_scale
from numfmt.ptq.statistics import Statistics
from numfmt.ptq.two_sided import two_sided

if TYPE_CHECKING:
    from numfmt.calibration import calibrate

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


def __getattr__(name: str) -> Any:
    """`calibrate` lives with the engine, which is built on this package."""
    if name != "calibrate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("numfmt.calibration").calibrate
