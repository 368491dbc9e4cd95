"""Projections that share an input, as one product and so one launch."""

from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

from numfmt.llm.layers.block import Projections
from numfmt.nn import QuantizedLinear
from numfmt.ops import Prepared, prepare
from numfmt.ops.prepared import why_not_side_by_side

Module = TypeVar("Module", bound=nnx.Module)


def pair_projections(model: Module) -> Module:
    """A copy in which quantized q, k and v, and gate and up, each run as one product.

    Layers that are dense, stacked, or that differ in scheme, stay as they are.
    """
    model = nnx.clone(model)
    for module in [each for _, each in nnx.iter_modules(model) if isinstance(each, Projections)]:
        _pair(module)
    return model


def _input_scale(layer: QuantizedLinear) -> float | None:
    return None if layer.input_scale is None else float(layer.input_scale[...])


def _pair(module: Projections) -> None:
    layers: list[Any] = [getattr(module, name) for name in module.sharing_an_input]
    if len(layers) < 2 or not all(type(layer) is QuantizedLinear for layer in layers):
        return
    first, kernels = layers[0], [layer.kernel.get_value() for layer in layers]
    kinds = {(a.activations, a.rotation, _input_scale(a), a.bias is None) for a in layers}
    if (
        len(kinds) > 1
        or not all(isinstance(w, Prepared) for w in kernels)
        or why_not_side_by_side(kernels)
    ):
        return
    module.paired = nnx.data(
        QuantizedLinear(
            prepare(kernels),
            None if first.bias is None else jnp.concatenate([layer.bias[...] for layer in layers]),
            activations=first.activations,
            input_scale=_input_scale(first),
            dtype=first.dtype,
            param_dtype=first.param_dtype,
        )
    )
    module.paired.rotation = first.rotation
    module.widths = tuple(layer.out_features for layer in layers)
    for name in module.sharing_an_input:
        setattr(module, name, None)
