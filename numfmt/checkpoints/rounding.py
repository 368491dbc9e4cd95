"""Plain rounding of a checkpoint, with one tensor in memory at a time."""

import collections
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.native import Tensor
from numfmt.checkpoints.selection import Selection, fused_with
from numfmt.formats.widening import to_device
from numfmt.quant import QArray
from numfmt.quant.conversion import quantize_with


def rounded(
    selection: Selection, on_weight: Callable[[str, np.ndarray, QArray], None]
) -> Iterator[tuple[str, Tensor]]:
    (scheme,) = selection.schemes
    chosen, shared = set(selection.weights), _shared_maxima(selection)
    for name, stored in selection.checkpoint.tensors():
        w = sources.dense(stored)
        if name not in chosen:
            yield name, w
            continue
        amax = shared.get(fused_with(name))
        q = quantize_with(to_device(w), scheme, selection.axis, "nearest_even", None, amax)
        if q.scale is not None and np.isnan(q.scale).any():
            raise ValueError(f"{name} holds NaN or infinity")
        on_weight(name, w, q)
        yield name, q


def _shared_maxima(selection: Selection) -> dict[str, np.float32]:
    maxima: dict[str, np.float32] = collections.defaultdict(np.float32)
    if selection.schemes[0].two_level:
        fused = {name for name in selection.weights if fused_with(name) != name}
        for name, stored in selection.checkpoint.tensors(fused.__contains__):
            largest = np.float32(jnp.abs(sources.dense(stored)).max())
            maxima[fused_with(name)] = np.fmax(maxima[fused_with(name)], largest)
    return dict(maxima)
