"""A block's tensors by name, and the groups of layers that read one input."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from numfmt.llm import Config, LayerGroup
from numfmt.llm.files.naming import own_name
from numfmt.llm.models import ARCHITECTURES
from numfmt.quant import QArray, dequantize

Tensors = dict[str, Any]  # by the decoder's own names. Linear weights are `[..., out, in]`.


def groups_of(config: Config, block: int) -> list[LayerGroup]:
    return ARCHITECTURES[config.model_type].groups(config, block)


def tensors_of(block: Any) -> Tensors:
    return {
        own_name(path): variable[...].mT if path[-1] == "kernel" else variable[...]
        for path, variable in nnx.to_flat_state(nnx.state(block))
    }


def with_tensors(block: Any, tensors: Mapping[str, Any], dtype: Any = jnp.float32) -> Any:
    """A copy that holds these dense tensors."""
    copy = nnx.clone(block)
    for path, variable in nnx.to_flat_state(nnx.state(copy)):
        tensor = jnp.asarray(tensors[own_name(path)], dtype)
        variable.set_value(tensor.mT if path[-1] == "kernel" else tensor)
    return copy


def joined(tensors: Tensors, names: list[str]) -> jax.Array:
    return jnp.concatenate([tensors[name].astype(jnp.float32) for name in names], -2)


def as_dense(tensors: Tensors) -> Tensors:
    return {name: dequantize(t) if isinstance(t, QArray) else t for name, t in tensors.items()}
