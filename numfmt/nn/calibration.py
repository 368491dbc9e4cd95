"""An NNX model that any Python code runs, as a client of the calibration engine."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.calibration import GPTQ, Layers
from numfmt.calibration.rounding import best_rounding
from numfmt.nn.swap import Model, replace_layers, swap_linears, unshared
from numfmt.ptq.statistics import Statistics, as_floats
from numfmt.quant import QArray, get_scheme, stack
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.where import Where


class _Observed(nnx.Module):
    """A linear layer that hands its inputs to the host, from under any transform."""

    def __init__(self, layer: nnx.Linear, slots: np.ndarray, record: Callable[..., None]) -> None:
        self.layer, self.record = layer, record
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.slot = nnx.Param(jnp.asarray(slots))  # a scan slices it along with the kernel

    def __call__(self, inputs: jax.Array) -> jax.Array:
        seen = Statistics.init(self.in_features).update(inputs)
        jax.debug.callback(self.record, self.slot[...], seen)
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

    `call(model, batch)` runs once for each of `batches`, on a copy of the dense model. It is not
    traced, and so may be any Python. A layer that it never reaches is rounded plainly, with a
    warning. For the other methods, give the model to `ptq.calibrate` as its parameters.

    Returns:
      The quantized model.

    Raises:
      ValueError: if no layer is chosen, or none was called.
    """
    scheme = get_scheme(scheme)
    slots: dict[str, np.ndarray] = {}
    totals: dict[int, Statistics] = {}

    def record(slot: jax.Array, seen: Statistics) -> None:
        seen = jax.device_get(seen)  # a callback must not start work on the device
        if (old := totals.get(int(slot))) is not None:
            sums = old.hessian + seen.hessian, old.magnitude + seen.magnitude
            seen = Statistics(*sums, np.maximum(old.amax, seen.amax))  # type: ignore[arg-type]
        totals[int(slot)] = seen

    def observed(path: str, layer: nnx.Linear) -> _Observed:
        shape, first = layer.kernel.shape[:-2], sum(each.size for each in slots.values())
        slots[path] = first + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        return _Observed(layer, slots[path], record)

    copied = replace_layers(nnx.clone(model), (nnx.Linear,), observed, where)
    for batch in batches:
        jax.block_until_ready(call(copied, batch))
    jax.effects_barrier()
    if not totals:
        raise ValueError("no linear layer was called; batches must hold at least one batch")

    def quantized(path: str, kernel: jax.Array, slot: np.ndarray) -> QArray:
        if slot.ndim:
            return stack([quantized(path, *each) for each in zip(kernel, slot, strict=True)])
        statistics = totals.pop(int(slot), None) or Statistics.init(len(kernel))
        rounded = best_rounding(Layers(as_floats(kernel.T), scheme, statistics), [GPTQ()])
        if rounded.note is not None:
            warnings.warn(f"{path}: {rounded.note}", stacklevel=2)
        return rounded.q.T

    swapped = swap_linears(model, lambda p, k: quantized(p, k, slots[p]), where, activations)
    return unshared(swapped, model) if copy else swapped
