"""Plain rounding of a checkpoint, with one tensor in memory at a time."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.native import Tensor
from numfmt.checkpoints.selection import Selection, fused_with
from numfmt.formats.widening import to_device
from numfmt.quant import QArray, Scheme
from numfmt.quant.conversion import quantize_with


def rounded(
    selection: Selection, on_weight: Callable[[str, np.ndarray, QArray], None]
) -> Iterator[tuple[str, Tensor]]:
    (scheme,) = selection.schemes
    chosen, shared = set(selection.weights), _shared_maxima(selection)
    for name, stored in selection.checkpoint.tensors():
        w = sources.dense(stored)
        if name not in chosen:
            yield name, as_selected(selection, name, w)
            continue
        q = _checked(name, w, scheme, selection.axis, shared.get(fused_with(name)))
        on_weight(name, w, q)
        yield name, q


def as_selected(selection: Selection, name: str, w: np.ndarray) -> Tensor:
    """A tensor that is not a layer's weight: rounded if it is a chosen embedding or head."""
    scheme = selection.embeddings.get(name)
    return w if scheme is None else _checked(name, w, scheme, 1, None)


def _checked(name: str, w: np.ndarray, scheme: Scheme, axis: int, amax: Any) -> QArray:
    q = quantize_with(to_device(w), scheme, axis, "nearest_even", None, amax)
    if q.scale is not None and np.isnan(q.scale).any():
        raise ValueError(f"{name} holds NaN or infinity")
    return q


def _shared_maxima(selection: Selection) -> dict[str, np.float32]:
    maxima: dict[str, np.float32] = collections.defaultdict(np.float32)
    if selection.schemes[0].two_level:
        fused = {name for name in selection.weights if fused_with(name) != name}
        for name, stored in selection.checkpoint.tensors(fused.__contains__):
            largest = np.float32(jnp.abs(sources.dense(stored)).max())
            maxima[fused_with(name)] = np.fmax(maxima[fused_with(name)], largest)
    return dict(maxima)
