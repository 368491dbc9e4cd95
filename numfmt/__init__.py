"""Exact low-precision number formats, quantized tensors and packed matmuls for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `nfmt --help` does not wait for JAX.
if TYPE_CHECKING:
    from numfmt import autotune as autotune
    from numfmt import bench as bench
    from numfmt import calibration as calibration
    from numfmt import checkpoints as checkpoints
    from numfmt import llm as llm
    from numfmt import lossless as lossless
    from numfmt import nn as nn
    from numfmt import optim as optim
    from numfmt import pipeline as pipeline
    from numfmt import planner as planner
    from numfmt import ptq as ptq
    from numfmt import testing as testing
    from numfmt import training as training
    from numfmt.checkpoints import infer_layout as infer_layout
    from numfmt.formats import *  # noqa: F403
    from numfmt.ops import *  # noqa: F403
    from numfmt.pipeline import compare as compare
    from numfmt.pipeline import compress_checkpoint as compress_checkpoint
    from numfmt.pipeline import decompress_checkpoint as decompress_checkpoint
    from numfmt.pipeline import evaluate_checkpoint as evaluate_checkpoint
    from numfmt.pipeline import generate as generate
    from numfmt.pipeline import inspect_checkpoint as inspect_checkpoint
    from numfmt.pipeline import profile as profile
    from numfmt.pipeline import quantize_checkpoint as quantize_checkpoint
    from numfmt.planner import plan as plan
    from numfmt.quant import *  # noqa: F403
    from numfmt.tracing import products as products
    from numfmt.training import BlockScaling as BlockScaling
    from numfmt.training import CurrentScaling as CurrentScaling
    from numfmt.training import DelayedScaling as DelayedScaling
    from numfmt.training import FakeQuantization as FakeQuantization
    from numfmt.training import MXFP8Scaling as MXFP8Scaling
    from numfmt.training import NVFP4Scaling as NVFP4Scaling

__version__ = "0.2.0"

_EXPORTS = {
    "checkpoints": "infer_layout",
    "formats": "FloatFormat Format IntFormat TableFormat decode encode get_format pack round_to"
    " unpack",
    "quant": "ErrorReport QArray Scheme concatenate dequantize error_report fake_quantize"
    " get_scheme quantize quantize_tree stack",
    "ops": "Choice Prepared Transformed choose_implementation init_lora matmul prepare transform"
    " with_lora",
    "tracing": "products",
    "training": "BlockScaling CurrentScaling DelayedScaling FakeQuantization MXFP8Scaling"
    " NVFP4Scaling",
    "pipeline": "compare compress_checkpoint decompress_checkpoint evaluate_checkpoint"
    " generate inspect_checkpoint profile quantize_checkpoint",
    "planner": "plan",
}
_HOME = {name: package for package, names in _EXPORTS.items() for name in names.split()}
_SUBPACKAGES = (
    *_EXPORTS,
    "autotune",
    "bench",
    "calibration",
    "llm",
    "lossless",
    "nn",
    "optim",
    "ptq",
)

if not TYPE_CHECKING:
    # A star import loads no Flax.
    __all__ = sorted(name for name in _HOME if _HOME[name] not in ("pipeline", "planner"))

    def __getattr__(name: str) -> Any:
        # `dir` leaves out testing, or `help` would fail where its extra is not installed.
        if name in (*_SUBPACKAGES, "testing"):
            return importlib.import_module(f"numfmt.{name}")
        if name not in _HOME:
            raise AttributeError(f"module 'numfmt' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"numfmt.{_HOME[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_HOME, *_SUBPACKAGES]
