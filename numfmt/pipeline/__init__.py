"""Whole jobs, from a checkpoint to a result that prints as a table.

Each takes the options of its command, by the same names. `progress(stage, done, total)` is called
as the work goes on. A result is a dict, or a list of them, with the keys that `--json` writes.
Keys are attributes too.
"""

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
from numfmt.pipeline.comparing import compare
from numfmt.pipeline.compressing import compress_checkpoint, decompress_checkpoint
from numfmt.pipeline.evaluating import evaluate_checkpoint
from numfmt.pipeline.generating import generate
from numfmt.pipeline.inspecting import inspect_checkpoint
from numfmt.pipeline.quantizing import quantize_checkpoint
from numfmt.transforms import Profile, profile

__all__ = [
    "AWQ",
    "GPTQ",
    "Clipping",
    "Distillation",
    "Equalization",
    "ErrorCorrection",
    "OwnSamples",
    "Profile",
    "Rotation",
    "ScaleSearch",
    "SmoothQuant",
    "TokenWeights",
    "TwoSided",
    "compare",
    "compress_checkpoint",
    "decompress_checkpoint",
    "evaluate_checkpoint",
    "generate",
    "inspect_checkpoint",
    "profile",
    "quantize_checkpoint",
]
