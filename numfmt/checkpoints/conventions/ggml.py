"""The GGML types of GGUF files. Each is one buffer, with the scales inside."""

import warnings
from collections.abc import Mapping

import numpy as np

from numfmt.checkpoints.containers.safetensors_file import Entry
from numfmt.checkpoints.conventions import ggml_blocks
from numfmt.checkpoints.conventions.assembly import Parts, stacked
from numfmt.checkpoints.conventions.tool import layout_of
from numfmt.checkpoints.layouts.buffers import from_buffers, to_buffers
from numfmt.checkpoints.layouts.packing import Packing
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.scheme import GGML_SCHEMES, without_rule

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


# What each type with sub-blocks gives way to where 256 does not divide a width: the smallest type
# with blocks of 32 that has no fewer bits.
_NARROW = dict.fromkeys(["Q2_K", "Q3_K", "IQ4_XS", "Q4_K"], "iq4_nl") | {
    "Q5_K": "q5_0",
    "Q6_K": "q8_0",
}
_WRITTEN = {without_rule(scheme): name.upper() for name, scheme in GGML_SCHEMES.items()}
_WRITTEN |= {get_scheme("mxfp4"): "MXFP4", get_scheme("fp16"): "F16", get_scheme("bf16"): "BF16"}


def type_for(scheme: Scheme) -> str:
    if (kind := _WRITTEN.get(without_rule(scheme))) is None:
        names = ", ".join(each.name for each in _WRITTEN)
        raise ValueError(f"GGUF has no type for {scheme.name}; use one of {names}")
    return kind


def fitted(scheme: Scheme, width: int) -> Scheme:
    """The scheme itself, if rows of this width are whole blocks of it."""
    kind = type_for(scheme)
    if width % 32 and scheme.scale_format:
        return get_scheme("fp16")
    return get_scheme(_NARROW[kind]) if kind in _NARROW and width % 256 else scheme


def payload(q: QArray) -> np.ndarray:
    """Rows of bytes, for a tensor whose blocks run along its last axis."""
    if (kind := type_for(q.scheme)) in ggml_blocks.BLOCKS:
        return ggml_blocks.to_bytes(kind, q)
    if kind not in LAYOUTS:
        return np.asarray(q.codes).view(np.uint8)
    return to_buffers(LAYOUTS[kind], q.reshape(-1, q.shape[-1]))["codes"].reshape(*q.shape[:-1], -1)


def built(kind: str, parts: Parts) -> QArray | np.ndarray:
    if kind in ggml_blocks.BLOCKS:
        return ggml_blocks.from_bytes(kind, parts["codes"])
    if kind not in LAYOUTS:
        return _dense(kind, parts["codes"])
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


def _dense(kind: str, rows: np.ndarray) -> np.ndarray:
    import gguf

    try:
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])
    except (NotImplementedError, KeyError) as error:
        raise ValueError(
            f"its GGML type is {kind}, which the gguf package cannot decode"
        ) from error
    warnings.warn(
        f"tensors of type {kind} have no packed form here, and load as float32", stacklevel=2
    )
    return values
