"""Projections that share an input, as one product and so one launch."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from numfmt.llm.model import Llama, Projections
from numfmt.nn import QuantizedLinear
from numfmt.ops import Prepared, prepare
from numfmt.ops.prepared import why_not_side_by_side


def pair_projections(model: Llama) -> Llama:
    """A copy in which quantized q, k and v, and gate and up, each run as one product.

    Layers that are dense, or that differ in scheme, stay as they are.
    """
    model = nnx.clone(model)
    for block in model.layers:
        _pair(block.self_attn)
        _pair(block.mlp)
    return model


def _input_scale(layer: QuantizedLinear) -> float | None:
    return None if layer.input_scale is None else float(layer.input_scale[...])


def _pair(module: Projections) -> None:
    layers: list[Any] = [getattr(module, name) for name in module.sharing_an_input]
    if not all(type(layer) is QuantizedLinear for layer in layers):
        return
    first, kernels = layers[0], [layer.kernel.get_value() for layer in layers]
    alike = len({(each.activations, _input_scale(each), each.bias is None) for each in layers}) == 1
    if (
        not alike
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
    module.widths = tuple(layer.out_features for layer in layers)
    for name in module.sharing_an_input:
        setattr(module, name, None)
