"""Exact low-precision number formats, quantized tensors and packed matmuls for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `nfmt --help` does not wait for JAX.
if TYPE_CHECKING:
    from numfmt import bench as bench
    from numfmt import checkpoints as checkpoints
    from numfmt import llm as llm
    from numfmt import lossless as lossless
    from numfmt import nn as nn
    from numfmt import ptq as ptq
    from numfmt import testing as testing
    from numfmt import training as training
    from numfmt.checkpoints import infer_layout as infer_layout
    from numfmt.formats import *  # noqa: F403
    from numfmt.ops import *  # noqa: F403
    from numfmt.quant import *  # noqa: F403
    from numfmt.training import BlockScaling as BlockScaling
    from numfmt.training import CurrentScaling as CurrentScaling
    from numfmt.training import DelayedScaling as DelayedScaling
    from numfmt.training import MXFP8Scaling as MXFP8Scaling
    from numfmt.training import NVFP4Scaling as NVFP4Scaling

__version__ = "0.2.0"

_EXPORTS = {
    "checkpoints": "infer_layout",
    "formats": "FloatFormat Format IntFormat TableFormat decode encode get_format pack round_to"
    " unpack",
    "quant": "ErrorReport QArray Scheme dequantize error_report fake_quantize get_scheme quantize"
    " quantize_tree",
    "ops": "Choice Prepared choose_implementation matmul prepare",
    "training": "BlockScaling CurrentScaling DelayedScaling MXFP8Scaling NVFP4Scaling",
}
_HOME = {name: package for package, names in _EXPORTS.items() for name in names.split()}
_SUBPACKAGES = (*_EXPORTS, "bench", "llm", "lossless", "nn", "ptq")

if not TYPE_CHECKING:
    __all__ = sorted(_HOME)

    def __getattr__(name: str) -> Any:
        # `dir` leaves out testing, or `help` would fail where its extra is not installed.
        if name in (*_SUBPACKAGES, "testing"):
            return importlib.import_module(f"numfmt.{name}")
        if name not in _HOME:
            raise AttributeError(f"module 'numfmt' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"numfmt.{_HOME[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, *_SUBPACKAGES]
