"""A module's tensors by name, with linear weights as `[..., out, in]`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from numfmt.calibration.network import Tensors
from numfmt.llm.files.naming import own_name


def tensors_of(module: nnx.Module) -> Tensors:
    return {
        own_name(path): variable[...].mT if path[-1] == "kernel" else variable[...]
        for path, variable in nnx.to_flat_state(nnx.state(module))
    }


def with_tensors(
    module: Any, tensors: Mapping[str, Any], dtype: DTypeLike | None = jnp.float32
) -> Any:
    """Gives a copy of `module` that holds these dense tensors."""
    copy = nnx.clone(module)
    for path, variable in nnx.to_flat_state(nnx.state(copy)):
        tensor = jnp.asarray(tensors[own_name(path)], dtype)
        variable.set_value(tensor.mT if path[-1] == "kernel" else tensor)
    return copy
