"""A weight that is not a number is a damaged model, which no score should hide."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from numfmt.formats import Format, TableFormat, decode
from numfmt.lossless.entropy import code_counts
from numfmt.quant import QArray

_AT_ONCE = 2**20


def is_parameter(name: str) -> bool:
    return name.endswith(("weight", "proj.bias", "norm.bias", "scale"))


def is_finite(name: str, tensor: Any) -> bool:
    """A tensor that is no layer's parameter, such as an attention mask, may hold infinity."""
    if isinstance(tensor, QArray):
        return _decodes_finitely(tensor)
    flat = np.asarray(tensor).reshape(-1)
    if not jnp.issubdtype(flat.dtype, jnp.floating):
        return True
    pieces = (_extremes(flat[start : start + _AT_ONCE]) for start in range(0, flat.size, _AT_ONCE))
    if is_parameter(name):
        return all(np.isfinite(piece).all() for piece in pieces)
    return not any(np.isnan(piece).any() for piece in pieces)


def check_finite(name: str, tensor: Any) -> None:
    if not is_finite(name, tensor):
        raise ValueError(f"{name} holds NaN or infinity")


def _extremes(piece: np.ndarray) -> np.ndarray:
    """NumPy is slow on 16-bit floats, whose NaNs and infinities have the largest patterns."""
    if piece.itemsize != 2:
        return piece
    return (piece.view(np.uint16) & 0x7FFF).max(keepdims=True).view(piece.dtype)


def _decodes_finitely(q: QArray) -> bool:
    """By its parts, which are far smaller than its values."""
    parts = [
        np.asarray(s, np.float32) for s in (q.scale, q.offset, q.tensor_scale) if s is not None
    ]
    if (element := q.scheme.element).has_nan and element.bits > 16:
        parts.append(np.asarray(q))
    elif element.has_nan or _has_spare_codes(element):
        values = np.asarray(decode(np.arange(2**element.bits, dtype=np.uint32), element))
        parts.append(values[code_counts(q)[0] > 0])
    return all(np.isfinite(part).all() for part in parts)


def _has_spare_codes(element: Format) -> bool:
    return isinstance(element, TableFormat) and len(element.values) < 2**element.bits
