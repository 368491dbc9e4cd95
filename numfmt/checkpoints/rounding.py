"""Plain rounding of a checkpoint, with one tensor in memory at a time."""

import collections
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.native import Tensor
from numfmt.checkpoints.selection import Selection, fused_with
from numfmt.formats.widening import to_device
from numfmt.quant.conversion import quantize_with


def rounded(selection: Selection, on_weight: Callable[[], None]) -> Iterator[tuple[str, Tensor]]:
    chosen, shared = set(selection.weights), _shared_maxima(selection)
    for name, stored in selection.checkpoint.tensors():
        tensor = sources.dense(stored)
        if name in chosen:
            amax = shared.get(fused_with(name))
            options = selection.scheme, selection.axis, "nearest_even", None
            tensor = quantize_with(to_device(tensor), *options, amax)
            if jnp.isnan(tensor.scale if tensor.scale is not None else 0).any():
                raise ValueError(f"{name} holds NaN or infinity")
            on_weight()
        yield name, tensor


def _shared_maxima(selection: Selection) -> dict[str, np.float32]:
    maxima: dict[str, np.float32] = collections.defaultdict(np.float32)
    if selection.scheme.two_level:
        fused = {name for name in selection.weights if fused_with(name) != name}
        for name, stored in selection.checkpoint.tensors(fused.__contains__):
            largest = np.float32(jnp.abs(sources.dense(stored)).max())
            maxima[fused_with(name)] = np.fmax(maxima[fused_with(name)], largest)
    return dict(maxima)
