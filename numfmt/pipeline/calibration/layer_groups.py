"""A block's tensors by name, and folding scales between them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.llm import Config, LayerGroup
from numfmt.llm.files.naming import own_name
from numfmt.llm.models import ARCHITECTURES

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


def sources(group: LayerGroup, width: int) -> np.ndarray:
    return np.arange(width) if group.sources is None else np.asarray(group.sources)


def folded(tensors: Tensors, group: LayerGroup, scales: jax.Array, config: Config) -> Tensors:
    """The group's weights times `scales`, and its producer's over them: the same function."""
    name, changed = f"{group.producer}.weight", dict(tensors)
    weight = tensors[name].astype(jnp.float32)
    divisors = jnp.ones(len(weight), jnp.float32).at[sources(group, len(scales))].set(scales)
    if weight.ndim == 1:  # a norm is stored in its own type, so the scales take up its rounding
        one = float(config.norm == "rms+1")
        changed[name] = ((one + weight) / divisors - one).astype(tensors[name].dtype)
        exact = (one + weight) / (one + changed[name].astype(jnp.float32))
        usable = jnp.isfinite(exact) & (exact > 0)
        changed[name] = jnp.where(usable, changed[name], tensors[name])
        scales = divisors = jnp.where(usable, exact, 1)
    else:
        changed[name] = weight / divisors[:, None]
    if (bias := f"{group.producer}.bias") in tensors:
        changed[bias] = (tensors[bias].astype(jnp.float32) / divisors).astype(tensors[bias].dtype)
    return changed | {key: tensors[key].astype(jnp.float32) * scales[None] for key in group.weights}
