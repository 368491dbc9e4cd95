"""Changes to a group's inputs that the operation before takes back, so that the function stays."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.calibration.network import Group, Tensors
from numfmt.formats.hadamard import hadamard
from numfmt.ptq.rotations import block_for

Hessians = dict[int, jax.Array]  # of the outputs of each group's matrices, by the group's number


def sources_of(group: Group, width: int) -> np.ndarray:
    """Gives, for each input, the output of the operation before that it comes from."""
    if group.fold is None or group.fold.sources is None:
        return np.arange(width)
    return np.asarray(group.fold.sources)


def shares_scales(groups: Sequence[Group], group: Group, tensors: Tensors) -> bool:
    """Whether all the matrices of a stack take one set of scales, since they have one producer."""
    if group.fold is None:
        return False
    producer = _group_of(groups, group.fold.producer)
    count = 1 if producer is None else groups[producer].shape(tensors)[0]
    return count != group.shape(tensors)[0]


def fold_scales(
    groups: Sequence[Group], group: Group, scales: jax.Array, tensors: Tensors, hessians: Hessians
) -> None:
    """Multiplies the group's weights by `scales`, of `[matrices or 1, inputs]`, in place.

    Its producer is divided by them, and the Hessian of that one's outputs follows.
    """
    fold = group.fold
    assert fold is not None
    number, sources = _group_of(groups, fold.producer), sources_of(group, scales.shape[1])
    if fold.readers:  # they stay in their stored type, which only a power of two leaves exact
        scales = jnp.ldexp(jnp.ones_like(scales), jnp.round(jnp.log2(scales)).astype(jnp.int32))
    if number is None:
        scales = divisors = _divide_gain(fold.producer, fold.plus_one, scales[0], tensors)[None]
    else:
        height = groups[number].heights(tensors)[groups[number].weights.index(fold.producer)]
        divisors = jnp.ones((len(scales), height), jnp.float32).at[:, sources].set(scales)
        _change(groups[number], fold.producer, lambda w: w / divisors[:, :, None], tensors)
        _follow(
            groups, number, fold.producer, lambda g: g * divisors[:, :, None], tensors, hessians
        )
    if fold.bias is not None:
        bias = jnp.asarray(tensors[fold.bias])
        divided = bias.astype(jnp.float32) / divisors.reshape(bias.shape)
        tensors[fold.bias] = divided.astype(bias.dtype)
    for name in group.weights:
        _change(group, name, lambda w: w * scales[:, None], tensors)
    for name in fold.readers:
        reader = jnp.asarray(tensors[name])
        scaled = reader.astype(jnp.float32) * jnp.broadcast_to(scales[0], reader.shape)
        tensors[name] = scaled.astype(reader.dtype)


def fold_rotation(
    groups: Sequence[Group], group: Group, tensors: Tensors, hessians: Hessians
) -> None:
    """Puts each head's values, and the weights that read them, in a Hadamard basis, in place."""
    fold = group.fold
    assert fold is not None
    block, number = block_for(fold.head), _group_of(groups, fold.producer)
    if number is None:
        raise ValueError(f"a rotation folds only into a weight, and {fold.producer} is none")
    used = np.unique(sources_of(group, group.shape(tensors)[2]))

    def turned(rows: jax.Array) -> jax.Array:
        return rows.at[:, used].set(hadamard(rows[:, used], block, 1))

    for name in group.weights:
        _change(group, name, lambda w: hadamard(w, block), tensors)
    _change(groups[number], fold.producer, turned, tensors)
    _follow(groups, number, fold.producer, turned, tensors, hessians)
    if fold.bias is not None:
        bias = jnp.asarray(tensors[fold.bias])
        tensors[fold.bias] = turned(bias.reshape(-1, bias.shape[-1])).reshape(bias.shape)


def _group_of(groups: Sequence[Group], weight: str) -> int | None:
    return next((number for number, each in enumerate(groups) if weight in each.weights), None)


def _divide_gain(name: str, plus_one: bool, scales: jax.Array, tensors: Tensors) -> jax.Array:
    """Gives the scales that really apply, since a norm's gain is rounded to its stored type."""
    stored, one = jnp.asarray(tensors[name]), float(plus_one)
    gain = one + stored.astype(jnp.float32)
    divided = (gain / scales - one).astype(stored.dtype)
    exact = gain / (one + divided.astype(jnp.float32))
    usable = jnp.isfinite(exact) & (exact > 0)
    tensors[name] = jnp.where(usable, divided, stored)
    return jnp.where(usable, exact, 1)


def _change(
    group: Group, name: str, change: Callable[[jax.Array], jax.Array], tensors: Tensors
) -> None:
    """`change` takes and gives the weight as float32 `[matrices, outputs, inputs]`."""
    axes, w = group.axes[group.weights.index(name)], jnp.asarray(tensors[name], jnp.float32)
    tensors[name] = axes.restored(change(axes.matrices(w)), w.shape)


def _follow(
    groups: Sequence[Group],
    number: int,
    producer: str,
    change: Callable[[jax.Array], jax.Array],
    tensors: Tensors,
    hessians: Hessians,
) -> None:
    """`change` is what happens to the gradients at the producer's outputs, which are its rows."""
    if number not in hessians:
        return
    group, hessian = groups[number], jnp.asarray(hessians[number])
    ends, place = np.cumsum([0, *group.heights(tensors)]), group.weights.index(producer)
    rows = slice(ends[place], ends[place + 1])
    for _side in range(2):
        hessian = hessian.at[:, rows].set(change(hessian[:, rows])).mT
    hessians[number] = hessian
