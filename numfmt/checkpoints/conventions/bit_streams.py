"""Weights whose rows are little-endian streams of codes of any width, which no `Layout` describes.

compressed-tensors stores integers so in 32-bit words, with no bits left between codes, and MXFP6
in bytes. An integer is stored plus half its range, so that it is never negative.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numfmt.formats import Format, IntFormat, pack, unpack
from numfmt.quant import QArray, Scheme

_WORD = np.dtype("<i4")


def to_parts(q: QArray) -> dict[str, np.ndarray]:
    """Gives the stored arrays of an `[out, in]` weight, by role."""
    element = q.scheme.element
    parts = {"codes": _packed(np.asarray(q.codes), element), "scale": np.asarray(q.scale)}
    if q.zero_point is not None:  # zero points are packed along the outputs
        parts["zero_point"] = _packed(np.asarray(q.zero_point).T, element).T.copy()
    return parts


def from_parts(scheme: Scheme, parts: Mapping[str, np.ndarray]) -> QArray:
    """Undoes `to_parts`."""
    element, codes = scheme.element, parts["codes"]
    if codes.ndim != 2:
        raise ValueError(f"its codes have shape {codes.shape}, which is no matrix")
    if "shape" in parts:
        rows, columns = parts["shape"].tolist()
    else:
        rows, columns = len(codes), codes.shape[1] * 8 * codes.itemsize // element.bits
    extras: dict[str, Any] = {}
    if "zero_point" in parts:
        extras["zero_point"] = _unpacked(parts["zero_point"].T, element, rows).T
    return QArray.from_codes(_unpacked(codes, element, columns), parts["scale"], scheme, **extras)


def _packed(codes: np.ndarray, element: Format) -> np.ndarray:
    stream = np.asarray(pack(codes.view(np.uint8) ^ _sign_bit(element), element.bits))
    if not isinstance(element, IntFormat):
        return stream
    spare_bytes = -stream.shape[1] % _WORD.itemsize
    return np.ascontiguousarray(np.pad(stream, [(0, 0), (0, spare_bytes)])).view(_WORD)


def _unpacked(stream: np.ndarray, element: Format, count: int) -> np.ndarray:
    needed = -(-count * element.bits // (8 * stream.itemsize))
    if stream.shape[-1] != needed:
        # Older releases of compressed-tensors let no code straddle two words.
        raise ValueError(
            f"it packs {count} codes of {element.bits} bits in {stream.shape[-1]} items of "
            f"{stream.dtype}, and a stream with no gaps takes {needed}"
        )
    as_bytes = np.ascontiguousarray(stream).view(np.uint8)
    return np.asarray(unpack(as_bytes, element.bits, length=count)) ^ _sign_bit(element)


def _sign_bit(element: Format) -> np.uint8:
    """Flipping this bit of a signed integer adds half its range. Other codes need nothing."""
    is_signed_integer = isinstance(element, IntFormat) and element.signed
    return np.uint8(1 << element.bits - 1 if is_signed_integer else 0)
