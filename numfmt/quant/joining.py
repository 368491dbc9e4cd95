"""Several `QArray`s as one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numfmt.quant import qarray, shaping
from numfmt.quant.leaves import check_leaves
from numfmt.quant.platforms import is_traced
from numfmt.quant.qarray import QArray
from numfmt.quant.scheme import difference
from numfmt.quant.shaping import PER_BLOCK, PER_TENSOR
from numfmt.quant.storage import merged, stored_codes, stored_zero_codes


def stack(tensors: Sequence[QArray], axis: int = 0) -> QArray:
    """As `jnp.stack`. Each tensor keeps its own scales, whatever rule chose them.

    Returns:
      A tensor with one more axis. With `axis=0`, `scan` and `vmap` take it apart again.

    Raises:
      ValueError: unless the tensors have one shape, and are stored alike.
    """
    tensors = _alike(tensors, None)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *tensors)
    if not (axis := normalize_axis_index(axis, stacked.ndim)):
        return stacked
    first, *axes = stacked._axes
    shaping.stored_axis(stacked, 0)
    return stacked._transposed([*axes[:axis], first, *axes[axis:]])


def concatenate(tensors: Sequence[QArray], axis: int = 0) -> QArray:
    """As `jnp.concatenate`. A scale that a whole tensor had is repeated for each of its rows.

    Returns:
      A tensor with exactly the values of its parts.

    Raises:
      ValueError: unless the tensors are stored alike; or if, along the quantized axis, a block
        would be split or the tensor scales differ.
    """
    tensors = _alike(tensors, axis)
    position, first = shaping.stored_axis(tensors[0], axis), tensors[0]
    if position == first.ndim - 1:
        return _along_blocks(tensors)
    height = shaping.tile_rows(first) if position == first.ndim - 2 else 1
    if any(q.shape[axis] % height for q in tensors[:-1]):
        tensors = [shaping.by_row(q) for q in tensors]

    def joined(name: str, *given: jax.Array) -> jax.Array:
        leaf, leaves = given[0], [*given]
        if name in PER_TENSOR:
            if leaf.ndim - PER_TENSOR[name] <= position and _all_equal(leaves):
                return leaf
            each = zip(tensors, leaves, strict=True)
            leaves = [shaping.with_leading(q, name, own, position + 1) for q, own in each]
        elif name in PER_BLOCK and tensors[0].scheme.block == "tensor":
            if leaf.shape[position] == 1 and _all_equal(leaves):
                return leaf
            leaves = [
                own.repeat(q.shape[axis] // max(own.shape[position], 1), position)
                for q, own in zip(tensors, leaves, strict=True)
            ]
        return jnp.concatenate(leaves, position)

    parts = {
        name: jax.tree.map(functools.partial(joined, name), *(getattr(q, name) for q in tensors))
        for name in ("data", *PER_BLOCK, *PER_TENSOR)
    }
    return shaping.settled(dataclasses.replace(tensors[0], **parts))


def _along_blocks(tensors: list[QArray]) -> QArray:
    first, block = tensors[0], tensors[0].scheme.block
    length = block[1] if isinstance(block, tuple) else block
    shared = isinstance(length, str)
    zeros = [None if q.scheme.symmetric else stored_zero_codes(q) for q in tensors]
    scales = [q._scale for q in tensors]
    obstacle = None
    if first.permutation is not None:
        obstacle = "their blocks are permuted"
    elif not _all_equal([q.tensor_scale for q in tensors]):
        obstacle = "their tensor scales differ"
    elif shared and not (_all_equal(scales) and _all_equal(zeros)):
        obstacle = f"each has its own scale per {length}"
    elif not shared and any(q.shape[q.axis] % int(length) for q in tensors[:-1]):
        obstacle = f"each but the last must hold whole blocks of {length}"
    if obstacle:
        raise ValueError(f"cannot concatenate along axis {first.axis}, as {obstacle}")

    def joined(parts: list[Any]) -> Any:
        if isinstance(parts[0], QArray):
            return concatenate(parts, -1)
        return parts[0] if shared or parts[0] is None else jnp.concatenate(parts, -1)

    codes = jnp.concatenate([stored_codes(q) for q in tensors], -1)
    parts = joined(scales), joined(zeros), first.tensor_scale
    whole = qarray.assemble(codes, *parts, first.scheme, first._order)
    offset = joined([q._offset for q in tensors])
    channels = None if first.channel_scale is None else [q.channel_scale for q in tensors]
    return dataclasses.replace(
        whole,
        _offset=offset,
        rotation=first.rotation,
        channel_scale=None if channels is None else jnp.concatenate(channels, -1),  # type: ignore[arg-type]
    )


def _all_equal(leaves: list[Any]) -> bool:
    """As far as can be known while tracing."""
    first = leaves[0]
    return all(
        leaf is first or (not is_traced((leaf, first)) and np.array_equal(leaf, first))
        for leaf in leaves
    )


def _alike(given: Sequence[QArray], free: int | None) -> list[QArray]:
    """The tensors, with the same leaves. Only axis `free` may differ in length."""
    tensors = [*given]
    if not tensors or not all(isinstance(q, QArray) for q in tensors):
        raise TypeError("expected one or more QArrays")
    first = tensors[0]
    skipped = None if free is None else normalize_axis_index(free, first.ndim)
    for q in tensors:
        check_leaves(q)  # joining would promote a cast leaf, and so hide the cast
        if fault := difference(first.scheme, q.scheme):
            raise ValueError(f"the tensors must be stored alike, but {fault}")
        if q.rotation != first.rotation:
            raise ValueError(f"the tensors must be rotated alike, unlike {first} and {q}")
        shapes = {tuple(n for i, n in enumerate(a.shape) if i != skipped) for a in (first, q)}
        if len(shapes) > 1 or len({(a._order, a._scalar, a._span) for a in (first, q)}) > 1:
            raise ValueError(f"the shapes and quantized axes must match, unlike {first} and {q}")
    if any(q.permutation is not None for q in tensors):
        tensors = [_with_permutation(q) for q in tensors]
    if any(q.channel_scale is not None for q in tensors):
        tensors = [_with_channel_scale(q) for q in tensors]
    leading = {
        name: max(jnp.ndim(leaf) - own for q in tensors if (leaf := getattr(q, name)) is not None)
        for name, own in PER_TENSOR.items()
        if getattr(tensors[0], name) is not None
    }
    return [
        shaping.changed(q, leading, lambda n, a, q=q: shaping.with_leading(q, n, a, leading[n]))  # type: ignore[misc]
        for q in tensors
    ]


def _with_channel_scale(q: QArray) -> QArray:
    if q.channel_scale is not None:
        return q
    ones = jnp.ones(merged(q).shape[q.axis], qarray.CHANNEL_SCALE_DTYPE)
    return dataclasses.replace(q, channel_scale=ones)


def _with_permutation(q: QArray) -> QArray:
    if q.permutation is not None:
        return q
    return dataclasses.replace(q, permutation=jnp.arange(q.shape[q.axis], dtype=jnp.int32))
