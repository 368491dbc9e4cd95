"""GPTQ for any NNX model."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.nn.swap import Model, replace_layers, swap_linears, unshared
from numfmt.ptq.gptq import DAMPING, FALLBACK, solve
from numfmt.ptq.statistics import as_floats, dot
from numfmt.quant import QArray, get_scheme, quantize, stack
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.where import Where


class _Recording(nnx.Module):
    """A linear layer that hands its inputs' Hessian to the host, from under any transform."""

    def __init__(self, layer: nnx.Linear, slots: np.ndarray, record: Callable[..., None]) -> None:
        self.layer, self.record = layer, record
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.slot = nnx.Param(jnp.asarray(slots))  # a scan slices it along with the kernel

    def __call__(self, inputs: jax.Array) -> jax.Array:
        rows = as_floats(inputs).reshape(-1, self.in_features)
        jax.debug.callback(self.record, self.slot[...], dot(rows.T, rows))
        return self.layer(inputs)


def gptq_model(
    model: Model,
    scheme: SchemeLike,
    batches: Iterable[Any],
    *,
    where: Where | None = None,
    activations: SchemeLike | None = None,
    call: Callable[[Model, Any], Any] = lambda model, batch: model(batch),
    copy: bool = True,
) -> Model:
    """As `quantize_model`, with each layer rounded by GPTQ for the inputs that it sees.

    `call(model, batch)` runs once for each of `batches`, on a copy of the dense model. A layer that
    it never reaches is rounded plainly, with a warning.

    Returns:
      The quantized model.

    Raises:
      ValueError: if no layer is chosen, or none was called.
    """
    scheme = get_scheme(scheme)
    slots: dict[str, np.ndarray] = {}
    hessians: dict[int, np.ndarray] = {}

    def record(slot: jax.Array, hessian: jax.Array) -> None:
        hessians[int(slot)] = hessians.get(int(slot), 0) + np.asarray(hessian)

    def recording(path: str, layer: nnx.Linear) -> _Recording:
        shape, first = layer.kernel.shape[:-2], sum(each.size for each in slots.values())
        slots[path] = first + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        return _Recording(layer, slots[path], record)

    observed = replace_layers(nnx.clone(model), (nnx.Linear,), recording, where)
    for batch in batches:
        jax.block_until_ready(call(observed, batch))
    jax.effects_barrier()
    if not hessians:
        raise ValueError("no linear layer was called; batches must hold at least one batch")

    def quantized(path: str, kernel: jax.Array, slot: np.ndarray) -> QArray:
        if slot.ndim:
            layers = [quantized(path, *each) for each in zip(kernel, slot, strict=True)]
            return stack(layers)
        w, hessian = as_floats(kernel.T), hessians.pop(int(slot), np.zeros((len(kernel),) * 2))
        q, damping = solve(w, as_floats(hessian), scheme, DAMPING)
        if np.isinf(damping):
            warnings.warn(f"{path}: {FALLBACK}", stacklevel=2)
            return quantize(w, scheme).T
        return q.T

    swapped = swap_linears(model, lambda p, k: quantized(p, k, slots[p]), where, activations)
    return unshared(swapped, model) if copy else swapped
