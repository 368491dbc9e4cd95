"""The calibration engine: it gathers what passes need from any function, and runs them.

`calibrate` is the way in for your own function. A `Pass` is one step of a method, and the passes
here make up the named methods and efforts.
"""

from numfmt.calibration.function import calibrate
from numfmt.calibration.network import Fold
from numfmt.calibration.passes import (
    AWQ,
    GPTQ,
    Clipping,
    Distillation,
    Equalization,
    ErrorCorrection,
    OwnSamples,
    Rotation,
    ScaleSearch,
    SmoothQuant,
    TokenWeights,
    TwoSided,
)
from numfmt.calibration.protocol import InputTransform, Layers, Needs, Pass

__all__ = [
    "AWQ",
    "GPTQ",
    "Clipping",
    "Distillation",
    "Equalization",
    "ErrorCorrection",
    "Fold",
    "InputTransform",
    "Layers",
    "Needs",
    "OwnSamples",
    "Pass",
    "Rotation",
    "ScaleSearch",
    "SmoothQuant",
    "TokenWeights",
    "TwoSided",
    "calibrate",
]
