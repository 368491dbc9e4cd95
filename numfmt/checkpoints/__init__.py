"""Files of tensors: ours, other tools', and those whose layout is unknown."""

from numfmt.checkpoints.buffers import from_buffers, to_buffers
from numfmt.checkpoints.inference import InferredLayout, infer_layout
from numfmt.checkpoints.layout import Layout
from numfmt.checkpoints.native import save
from numfmt.checkpoints.packing import Packing
from numfmt.checkpoints.reading import load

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
