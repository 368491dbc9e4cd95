"""A block's first stage: while it is dense, each pass may scale or rotate its layers' inputs."""

import collections
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration import folding, gathering, schedule
from numfmt.calibration.block_state import BlockState
from numfmt.calibration.gathering import Extras, Gathered
from numfmt.calibration.protocol import InputTransform, Layers, Needs
from numfmt.ptq.rotations import block_for
from numfmt.quant import qarray

_FEWEST_BATCHES = 8


def transform_inputs(state: BlockState) -> None:
    """Asks each pass how to change each group's inputs, and makes those changes in `state`."""
    for each in state.passes:
        changes = collections.defaultdict(list)
        for number, layers in _dense_layers(state, each.needs):
            changes[number].append(each.transform(layers) or InputTransform())
        for number, of_matrices in changes.items():
            _scale(state, number, of_matrices)
            _rotate_heads(state, number, of_matrices)


def _dense_layers(state: BlockState, needs: Needs) -> Iterator[tuple[int, Layers]]:
    """Gives each matrix whose inputs can take a scale, with the number of its group."""
    groups = state.block.groups
    tensors = state.result.tensors
    numbers = [n for n in state.schemes if groups[n].fold or groups[n].keeps_scales]
    pooled = [n for n in numbers if folding.shares_scales(groups, groups[n], tensors)]
    count = max(int(len(state.inputs) * needs.dense_batches), _FEWEST_BATCHES)
    for spans in schedule.together(state.block, numbers, state.network.hessian_bytes, pooled):
        found: Sequence[Gathered | None] = [None] * len(spans)
        if needs.dense_batches:
            block = state.dense_block()
            found = gathering.gathered(
                state.network,
                block,
                state.inputs[:count],
                [state.request(span)._replace(pooled=span.group in pooled) for span in spans],
                [span.start for span in spans],
                [state.row_weights(span.group, block) for span in spans],
                Extras(sample=needs.sample),
            )
        for span, gathered in zip(spans, found, strict=True):
            w = groups[span.group].matrices(tensors)
            if span.group in pooled:
                w = w.reshape(1, -1, w.shape[2])
            for matrix in range(span.start, span.stop):
                yield span.group, state.layers(span, matrix, w[matrix], gathered)


def _scale(state: BlockState, number: int, changes: list[InputTransform]) -> None:
    if all(change.scales is None for change in changes):
        return
    group = state.block.groups[number]
    tensors = state.result.tensors
    width = group.shape(tensors)[2]
    given = [np.ones(width) if change.scales is None else change.scales for change in changes]
    scales = jnp.stack([jnp.asarray(each, jnp.float32) for each in given])
    _check_scales(scales, folding.sources_of(group, width), group.weights[0])
    if group.fold is None:
        factors = state.channel_scales.get(number, jnp.ones_like(scales)).astype(jnp.float32)
        state.channel_scales[number] = (factors / scales).astype(qarray.CHANNEL_SCALE_DTYPE)
    else:
        folding.fold_scales(state.block.groups, group, scales, tensors, state.output_hessians)
        state.result.folded = True


def _rotate_heads(state: BlockState, number: int, changes: list[InputTransform]) -> None:
    groups = state.block.groups
    fold = groups[number].fold
    if fold and block_for(fold.head) > 1 and all(change.rotates_heads for change in changes):
        folding.fold_rotation(groups, groups[number], state.result.tensors, state.output_hessians)
        state.result.folded = True


def _check_scales(scales: jax.Array, sources: np.ndarray, name: str) -> None:
    given = np.asarray(scales)
    if given.shape[1:] != sources.shape or not (np.isfinite(given) & (given > 0)).all():
        raise ValueError(f"a pass must give {name} {len(sources)} finite, positive scales")
    _, first, inverse = np.unique(sources, return_index=True, return_inverse=True)
    if (given[:, first[inverse]] != given).any():
        raise ValueError(f"a pass gave different scales to inputs of {name} that have one source")
