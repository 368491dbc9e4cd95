"""Files of tensors: ours, other tools', and those whose layout is unknown."""

from numfmt.checkpoints.layouts.buffers import from_buffers, to_buffers
from numfmt.checkpoints.layouts.inference import InferredLayout, infer_layout
from numfmt.checkpoints.layouts.layout import Layout
from numfmt.checkpoints.layouts.packing import Packing
from numfmt.checkpoints.saving import load, save

__all__ = [
    "InferredLayout",
    "Layout",
    "Packing",
    "from_buffers",
    "infer_layout",
    "load",
    "save",
    "to_buffers",
]
