"""Exact low-precision number formats, quantized tensors and packed matmuls for JAX."""

from typing import TYPE_CHECKING

from numfmt import lazy

__version__ = "0.4.0"

# Names load on first use, so that `nfmt --help` does not wait for JAX.
if TYPE_CHECKING:
    from numfmt import autotune as autotune
    from numfmt import bench as bench
    from numfmt import calibration as calibration
    from numfmt import checkpoints as checkpoints
    from numfmt import emulation as emulation
    from numfmt import formats as formats
    from numfmt import llm as llm
    from numfmt import lossless as lossless
    from numfmt import nn as nn
    from numfmt import ops as ops
    from numfmt import optim as optim
    from numfmt import pipeline as pipeline
    from numfmt import planner as planner
    from numfmt import ptq as ptq
    from numfmt import quant as quant
    from numfmt import testing as testing
    from numfmt import tracing as tracing
    from numfmt import training as training
    from numfmt import transforms as transforms
    from numfmt.checkpoints import infer_layout as infer_layout
    from numfmt.emulation import Accumulator as Accumulator
    from numfmt.formats import FixedFormat as FixedFormat
    from numfmt.formats import FloatFormat as FloatFormat
    from numfmt.formats import Format as Format
    from numfmt.formats import IntFormat as IntFormat
    from numfmt.formats import PositFormat as PositFormat
    from numfmt.formats import TableFormat as TableFormat
    from numfmt.formats import decode as decode
    from numfmt.formats import encode as encode
    from numfmt.formats import get_format as get_format
    from numfmt.formats import pack as pack
    from numfmt.formats import round_to as round_to
    from numfmt.formats import round_to_bits as round_to_bits
    from numfmt.formats import unpack as unpack
    from numfmt.ops import Choice as Choice
    from numfmt.ops import Prepared as Prepared
    from numfmt.ops import choose_implementation as choose_implementation
    from numfmt.ops import dot_product_attention as dot_product_attention
    from numfmt.ops import matmul as matmul
    from numfmt.ops import prepare as prepare
    from numfmt.pipeline import compare as compare
    from numfmt.pipeline import compress_checkpoint as compress_checkpoint
    from numfmt.pipeline import decompress_checkpoint as decompress_checkpoint
    from numfmt.pipeline import evaluate_checkpoint as evaluate_checkpoint
    from numfmt.pipeline import generate as generate
    from numfmt.pipeline import inspect_checkpoint as inspect_checkpoint
    from numfmt.pipeline import profile as profile
    from numfmt.pipeline import quantize_checkpoint as quantize_checkpoint
    from numfmt.planner import plan as plan
    from numfmt.quant import ErrorReport as ErrorReport
    from numfmt.quant import QArray as QArray
    from numfmt.quant import Scheme as Scheme
    from numfmt.quant import concatenate as concatenate
    from numfmt.quant import dequantize as dequantize
    from numfmt.quant import error_report as error_report
    from numfmt.quant import fake_quantize as fake_quantize
    from numfmt.quant import get_scheme as get_scheme
    from numfmt.quant import quantize as quantize
    from numfmt.quant import quantize_tree as quantize_tree
    from numfmt.quant import stack as stack
    from numfmt.quant import zeros as zeros
    from numfmt.tracing import products as products
    from numfmt.training import BlockScaling as BlockScaling
    from numfmt.training import CurrentScaling as CurrentScaling
    from numfmt.training import DelayedScaling as DelayedScaling
    from numfmt.training import FakeQuantization as FakeQuantization
    from numfmt.training import INT8Scaling as INT8Scaling
    from numfmt.training import MXFP4Scaling as MXFP4Scaling
    from numfmt.training import MXFP8Scaling as MXFP8Scaling
    from numfmt.training import NVFP4Scaling as NVFP4Scaling
    from numfmt.training import Recipe as Recipe
    from numfmt.transforms import Transformed as Transformed
    from numfmt.transforms import emulate as emulate
    from numfmt.transforms import init_lora as init_lora
    from numfmt.transforms import merge_lora as merge_lora
    from numfmt.transforms import transform as transform
    from numfmt.transforms import with_lora as with_lora
else:
    __getattr__, _names = lazy.exports(__name__)

    # A star import leaves out the subpackages, and the jobs, which would load Flax's layers.
    __all__ = [
        name
        for name, home in lazy.deferred_imports(__name__).items()
        if home not in ("numfmt", "numfmt.pipeline", "numfmt.planner")
    ]

    def __dir__() -> list[str]:
        # `help` loads every name listed here, and testing needs an extra that may be missing.
        return [name for name in _names() if name != "testing"]
