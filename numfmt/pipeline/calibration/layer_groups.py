"""A decoder block as four groups: sets of linear layers that read one input."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.llm.config import Config
from numfmt.llm.model import Block, stored_name

Tensors = dict[str, Any]  # a block's, by their names in a checkpoint less the block's prefix


class LayerGroup(NamedTuple):
    """`producer` is the module whose outputs, each times a constant, give the group's inputs."""

    layers: tuple[str, ...]
    producer: str

    @property
    def weights(self) -> list[str]:
        return [f"{layer}.weight" for layer in self.layers]


GROUPS = (
    LayerGroup(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "input_layernorm"),
    LayerGroup(("self_attn.o_proj",), "self_attn.v_proj"),
    LayerGroup(("mlp.gate_proj", "mlp.up_proj"), "post_attention_layernorm"),
    LayerGroup(("mlp.down_proj",), "mlp.up_proj"),
)


def prefix(index: int) -> str:
    return f"model.layers.{index}."


def tensors_of(block: Block) -> Tensors:
    return {
        stored_name(path): variable[...].T if path[-1] == "kernel" else variable[...]
        for path, variable in nnx.to_flat_state(nnx.state(block))
    }


def with_tensors(block: Block, tensors: Mapping[str, Any], dtype: Any = jnp.float32) -> Block:
    """A copy that holds these dense tensors."""
    copy = nnx.clone(block)
    for path, variable in nnx.to_flat_state(nnx.state(copy)):
        tensor = jnp.asarray(tensors[stored_name(path)], dtype)
        variable.set_value(tensor.T if path[-1] == "kernel" else tensor)
    return copy


@functools.partial(jax.jit, static_argnums=0)
def advance(group: int, block: Block, stream: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
    """From the inputs of the group before, the residual stream and the inputs of this one.

    Group 4 is the end of the block.
    """
    if group == 0:
        return stream, block.input_layernorm(stream)
    if group == 1:
        return stream, block.self_attn.mixed(inputs, jnp.int32(0), None)[0]
    if group == 2:
        stream += block.self_attn.o_proj(inputs)
        return stream, block.post_attention_layernorm(stream)
    if group == 3:
        return stream, block.mlp.gated(inputs)
    return stream + block.mlp.down_proj(inputs), None


def sources(group: LayerGroup, config: Config, width: int) -> np.ndarray:
    """Which output of the producer each input comes from. Query heads share value heads."""
    if group is not GROUPS[1]:
        return np.arange(width)
    values = np.arange(config.num_key_value_heads * config.head_dim).reshape(-1, config.head_dim)
    return values.repeat(config.num_attention_heads // config.num_key_value_heads, 0).reshape(-1)


def folded(tensors: Tensors, group: LayerGroup, scales: jax.Array, origins: np.ndarray) -> Tensors:
    """The group's weights times `scales`, and its producer's over them: the same function."""
    divisors = jnp.ones(origins.max() + 1, jnp.float32).at[origins].set(scales)
    name, changed = f"{group.producer}.weight", dict(tensors)
    weight = tensors[name].astype(jnp.float32)
    if weight.ndim == 1:  # a norm is stored in its own type, so the scales take up its rounding
        changed[name] = (weight / divisors).astype(tensors[name].dtype)
        exact = weight / changed[name].astype(jnp.float32)
        usable = jnp.isfinite(exact) & (exact > 0)
        changed[name] = jnp.where(usable, changed[name], tensors[name])
        scales = jnp.where(usable, exact, 1)
    else:
        changed[name] = weight / divisors[:, None]
    if (bias := f"{group.producer}.bias") in tensors:
        changed[bias] = (tensors[bias].astype(jnp.float32) / divisors).astype(tensors[bias].dtype)
    return changed | {key: tensors[key].astype(jnp.float32) * scales[None] for key in group.weights}
