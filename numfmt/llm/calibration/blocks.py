"""A decoder's blocks and their folds, in the engine's terms."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from numfmt.calibration.network import Block, Fold, Group, Tensors
from numfmt.llm.calibration.tensors import tensors_of, with_tensors
from numfmt.llm.config import Config
from numfmt.llm.evaluation import through
from numfmt.llm.layers.block import Attention
from numfmt.llm.models import ARCHITECTURES
from numfmt.llm.models.architecture import LayerGroup
from numfmt.tracing.axes import Axes

_MATRIX, _STACK = Axes((), (0,), (1,)), Axes((0,), (1,), (2,))


def layer_groups(config: Config, index: int) -> list[LayerGroup]:
    return ARCHITECTURES[config.model_type].groups(config, index)


def as_block(module: Any, config: Config, index: int, rotates_experts: bool = True) -> Block:
    """Gives block number `index` of a decoder, whose dense module is `module`."""
    tensors = tensors_of(module)
    groups = [
        _group(each, tensors, config, rotates_experts) for each in layer_groups(config, index)
    ]
    # The module's structure is all that the function needs, and is equal for blocks that are alike.
    structure = jax.tree.map(lambda _: np.float32(0), module)
    for _, layer in nnx.iter_graph(structure):
        if isinstance(layer, Attention):
            layer.reverse_only = True
    apply = jax.tree_util.Partial(_apply, structure)
    return Block(apply, tensors, groups, jnp.float32, quick=True)


def _apply(structure: Any, tensors: Tensors, stream: jax.Array) -> jax.Array:
    return through(with_tensors(structure, tensors), stream)


def _group(group: LayerGroup, tensors: Tensors, config: Config, rotates_experts: bool) -> Group:
    is_stack = tensors[group.weights[0]].ndim > 2
    fold = None
    if group.producer is not None:
        bias = f"{group.producer}.bias"
        fold = Fold(
            f"{group.producer}.weight",
            bias if bias in tensors else None,
            group.sources,
            group.head,
            plus_one=config.norm == "rms+1",
            readers=tuple(f"{reader}.weight" for reader in group.readers),
        )
    # Correcting a dense block's inner layers would undo the block's own repair of its input.
    makes_up_for: Any = "inputs" if is_stack else "block" if group.is_last else None
    return Group(
        tuple(group.weights),
        (_STACK if is_stack else _MATRIX,) * len(group.weights),
        fold,
        may_rotate=rotates_experts or not is_stack,
        fused=True,
        makes_up_for=makes_up_for,
        routed=is_stack,
        # Attention, or the first half of an MLP, is behind the inputs that no norm gives.
        keeps_inputs=fold is None or tensors[fold.producer].ndim > 1,
    )
