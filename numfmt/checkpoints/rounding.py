"""Plain rounding of a checkpoint, with one tensor in memory at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from numfmt.checkpoints import sources
from numfmt.checkpoints.conventions import roles
from numfmt.checkpoints.conventions.own import Tensor
from numfmt.checkpoints.finite import check_finite
from numfmt.checkpoints.selection import Selection
from numfmt.formats.widening import to_device
from numfmt.quant import QArray, Scheme, get_scheme, stack
from numfmt.quant.conversion import quantize_with

_LEAST_SCALE = np.finfo(np.float32).smallest_normal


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
        q = weight_in(selection, name, w, scheme, shared.get(name))
        on_weight(name, w, q)
        yield name, q


def weight_in(
    selection: Selection, name: str, w: np.ndarray, scheme: Scheme, amax: Any = None
) -> QArray:
    scheme = selection.scheme_for(name, scheme)
    if (axis := selection.stacks.get(name)) is not None:
        return stack([_checked(name, expert, scheme, axis - 1, None) for expert in w])
    return _checked(name, w, scheme, selection.axis, amax)


def as_selected(selection: Selection, name: str, w: np.ndarray) -> Tensor:
    """A tensor that is not a layer's weight: rounded if it is a chosen embedding or head."""
    if (scheme := selection.embeddings.get(name)) is not None:
        return _checked(name, w, scheme, 1, None)
    check_finite(name, w)
    return w


def _checked(name: str, w: np.ndarray, scheme: Scheme, axis: int, amax: Any) -> QArray:
    check_finite(name, w)
    only_scale = None
    if amax and not scheme.two_level:
        only_scale = np.maximum(amax / np.float32(scheme.element.max), _LEAST_SCALE)
    return quantize_with(to_device(w), scheme, axis, "nearest_even", None, amax, only_scale)


def _shared_maxima(selection: Selection) -> dict[str, np.float32]:
    """For each weight that a server joins to others, the largest magnitude in them all.

    The server keeps one scale for the joined tensor, and would round again any part with another.
    """
    (scheme,) = selection.schemes
    is_fp8_tensor = scheme == get_scheme("fp8-tensor")
    if not scheme.two_level and not is_fp8_tensor:
        return {}
    modules = roles.fused_sets(name.removesuffix(".weight") for name in selection.weights)
    partners = {f"{one}.weight": [f"{m}.weight" for m in each] for each in modules for one in each}
    maxima = {
        name: np.float32(jnp.abs(sources.dense(stored)).max())
        for name, stored in selection.checkpoint.tensors(partners.__contains__)
    }
    return {name: np.fmax.reduce([maxima[n] for n in each]) for name, each in partners.items()}
