"""`QArray`s from and to the buffers that a `Layout` describes. Nothing is requantized."""

import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from numfmt.checkpoints.layouts.layout import NESTED_BLOCKS, Layout
from numfmt.checkpoints.layouts.packing import Shape, bytes_of, fields_of, gather, scatter
from numfmt.formats.registry import E8M0, native_dtype
from numfmt.quant import QArray, get_scheme
from numfmt.quant.blocks import block_shape

Buffers = Mapping[str, Any]


def from_buffers(layout: Layout, buffers: Buffers, shape: tuple[int, ...]) -> QArray:
    """The matrix of this `shape` that the buffers hold. Only their bytes count, not their types.

    Args:
      layout: such as `infer_layout` found.
      buffers: by role. `codes`; then, as the layout needs, `scale`, `zero_point` and
        `tensor_scale`; `groups`, if int32 indices say which block each input is in; and for nested
        scales `scale_table`, `scale_scale` and the JSON `state` that holds their offset.
      shape: of the matrix.

    Returns:
      A `QArray` with the stored codes and scales.

    Raises:
      ValueError: if a buffer is missing, or its size does not fit the layout.
    """
    if len(shape) != 2:
        raise ValueError(f"a layout describes a matrix, not the shape {shape}")
    size = (shape[0], shape[1]) if layout.axis == -1 else (shape[1], shape[0])
    raw = _checked(layout, buffers, size)
    codes = gather(fields_of(raw["codes"], layout.bits), layout.code_places(size))
    scale = gather(scale_items(layout, raw), layout.scale_places(size))
    parts: dict[str, Any] = {}
    if not layout.scheme.symmetric:
        stored = gather(fields_of(raw["zero_point"], layout.bits), layout.zero_places(size))
        parts["zero_point"] = zero_codes(layout, stored)
        if (parts["zero_point"] < stored).any():
            message = "a zero point stored as -1 is read as 0; other decoders may differ there"
            warnings.warn(message, stacklevel=2)
    if layout.scheme.two_level:
        parts["tensor_scale"] = tensor_scale(layout, raw)
    if "groups" in raw and (order := group_order(layout, raw["groups"], size)) is not None:
        codes, parts["permutation"] = codes.take(order, 1), order
    if layout.finite_scales:
        scale = _without_nan(layout, scale, codes)
    q = QArray.from_codes(codes, scale, layout.scheme, **parts)
    return q if layout.axis == -1 else q.T


def to_buffers(layout: Layout, q: QArray) -> dict[str, np.ndarray]:
    """Undo `from_buffers`. What the layout cannot hold exactly is refused.

    A tensor scale that divides is stored as the nearest float32 to the reciprocal.

    Returns:
      NumPy arrays, by role.

    Raises:
      ValueError: if the layout cannot hold the scheme, or one of the values.
    """
    q = q if layout.axis == -1 else q.T
    if q.ndim != 2 or q.axis != -1:
        raise ValueError(f"the layout takes a matrix with blocks along axis {layout.axis}")
    if get_scheme(q.scheme, scale=layout.scheme.scale) != layout.scheme or layout.nested:
        raise ValueError(f"the layout ({layout}) cannot hold the scheme of {q}")
    if q.rotation > 1 or q.channel_scale is not None:
        raise ValueError(f"no layout has a place for the rotation or the channel scales of {q}")
    size = q.shape[0], q.shape[1]
    types, codes = layout.buffer_types(size), np.asarray(q.codes)
    buffers = {}
    if q.permutation is not None:
        position = np.argsort(q.permutation)
        codes = codes.take(position, 1)
        buffers["groups"] = (position // block_shape(q.scheme.block, size)[1]).astype("<i4")

    def packed(role: str, places: Any, matrix: np.ndarray) -> np.ndarray:
        item, shape = types[role]
        fields = np.zeros(math.prod(shape) * item * 8 // layout.bits, np.uint8)
        scatter(fields, places, matrix)
        return bytes_of(fields, layout.bits).view("<i4" if item == 4 else "u1").reshape(shape)

    buffers["codes"] = packed("codes", layout.code_places(size), codes)
    scale = np.asarray(q.scale)
    if layout.finite_scales and np.isnan(scale).any():
        raise ValueError("the layout has no NaN, and the tensor holds one")
    if not layout.inline:
        buffers["scale"] = np.zeros(types["scale"][1], f"u{scale.itemsize}").view(scale.dtype)
    holder = buffers["codes" if layout.inline else "scale"]
    scatter(holder.reshape(-1).view(scale.dtype), layout.scale_places(size), scale)
    if q.zero_point is not None:
        stored = np.asarray(q.zero_point, np.int32) - layout.zero_offset
        if (stored < q.scheme.element.min).any():
            raise ValueError(
                f"the layout stores each zero point less {layout.zero_offset}, "
                f"so it cannot hold a zero point of {np.min(q.zero_point)}"
            )
        stored &= 2**layout.bits - 1
        buffers["zero_point"] = packed("zero_point", layout.zero_places(size), stored)
    if q.tensor_scale is not None:
        factor = np.asarray(q.tensor_scale, np.float32).reshape(1)
        buffers["tensor_scale"] = 1 / factor if layout.divides else factor
    return buffers


def as_bytes(array: Any) -> np.ndarray:
    array = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else np.asarray(array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def buffer_bytes(layout: Layout, shape: Shape) -> dict[str, int]:
    return {role: item * math.prod(s) for role, (item, s) in layout.buffer_types(shape).items()}


def scale_items(layout: Layout, raw: Buffers) -> np.ndarray:
    """The flat array that `Layout.scale_places` indexes."""
    if not layout.nested:
        return raw["codes" if layout.inline else "scale"].view(native_dtype(layout.scale_format))
    table, factors = raw["scale_table"].view("<f4"), raw["scale_scale"].view("<f4")
    spread = factors.repeat(NESTED_BLOCKS)[: raw["scale"].size]
    return table[raw["scale"]] * spread + np.float32(state_entry(raw["state"], "nested_offset"))


def state_entry(state: np.ndarray, key: str) -> Any:
    """From a JSON object that is stored as bytes."""
    try:
        return json.loads(state.tobytes())[key]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"its state is not a JSON object with {key}") from error


def zero_codes(layout: Layout, stored: np.ndarray) -> np.ndarray:
    return stored + np.uint8(layout.zero_offset) & np.uint8(2**layout.bits - 1)


def tensor_scale(layout: Layout, raw: Buffers) -> np.float32:
    (stored,) = raw["tensor_scale"].view("<f4")
    with np.errstate(all="ignore"):
        return 1 / stored if layout.divides else stored


def group_order(layout: Layout, groups: np.ndarray, shape: Shape) -> np.ndarray | None:
    """The permutation that gathers each group's inputs, or None if they are in order."""
    index = groups.view("<i4")
    plain = np.arange(shape[1]) // block_shape(layout.scheme.block, shape)[1]
    if not np.array_equal(np.sort(index), plain):
        raise ValueError(
            f"its group indices do not give {layout.scheme.block} inputs to each group"
        )
    return None if np.array_equal(index, plain) else np.argsort(index, kind="stable")


def _checked(layout: Layout, buffers: Buffers, shape: Shape) -> dict[str, np.ndarray]:
    raw = {role: as_bytes(buffer) for role, buffer in buffers.items()}
    sizes = buffer_bytes(layout, shape) | ({"groups": 4 * shape[1]} if "groups" in raw else {})
    roles = {*sizes, *["state"] * layout.nested}
    if raw.keys() != roles:
        raise ValueError(f"the layout takes the buffers {sorted(roles)}, not {sorted(raw)}")
    for role, size in sizes.items():
        if raw[role].size != size:
            raise ValueError(
                f"its {role} buffer has {raw[role].size} bytes, and a {shape[0]}x{shape[1]} "
                f"matrix needs {size}"
            )
    return raw


def _without_nan(layout: Layout, scale: np.ndarray, codes: np.ndarray) -> np.ndarray:
    marked = np.isnan(scale)
    if marked.any() and layout.scale_format == E8M0:
        # There the code means 2^128, under which only zeros are numbers.
        magnitudes = codes.reshape(*scale.shape, -1) & 2 ** (layout.bits - 1) - 1
        marked &= ~magnitudes.any(-1)
    return np.where(marked, 0, scale.view(f"u{scale.itemsize}")).view(scale.dtype)
