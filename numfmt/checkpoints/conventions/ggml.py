"""The GGML types of GGUF files. Each is one buffer, with the scales inside."""

from collections.abc import Mapping

import numpy as np

from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.conventions.assembly import Parts, stacked
from numfmt.checkpoints.conventions.tool import layout_of
from numfmt.checkpoints.layouts.buffers import from_buffers
from numfmt.checkpoints.layouts.packing import Packing
from numfmt.quant import QArray

_HALVES = Packing("halves")
LAYOUTS = {
    "Q4_0": layout_of(
        "int4", _HALVES, block=32, scale_format="fp16", symmetric=True, scales="before"
    ),
    "Q8_0": layout_of("int8", block=32, scale_format="fp16", scales="before"),
    "MXFP4": layout_of("mxfp4", _HALVES, scales="before", finite_scales=True),
    "NVFP4": layout_of(
        "nvfp4", Packing("halves", span=16), scales="before", together=4, finite_scales=True
    ),
}


def built(kind: str, parts: Parts) -> QArray:
    layout, parts = LAYOUTS[kind], dict(parts)
    vector = parts["codes"].ndim == 1
    *stack, rows, row_bytes = np.atleast_2d(parts["codes"]).shape
    assert isinstance(layout.scheme.block, int)
    length = layout.together * layout.scheme.block
    columns = row_bytes // layout.buffer_types((1, length))["codes"][1][1] * length
    if layout.scheme.two_level:
        parts["tensor_scale"] = np.asarray(parts.get("tensor_scale", 1), np.float32)
    q = stacked(lambda each: from_buffers(layout, each, (rows, columns)), parts, tuple(stack))
    return q[0] if vector else q


def type_of(entry: Entry, metadata: Mapping[str, str]) -> str | None:
    """A payload may also be a byte tensor in safetensors, with its type in the metadata."""
    kind = metadata.get("ggml_type") if entry.dtype == "U8" else None
    return kind or (entry.dtype if metadata.get("format") == "gguf" else None)
