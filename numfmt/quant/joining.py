"""Stacking and concatenating `QArray`s, with no rounding."""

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
from numfmt.quant.storage import merged, stored_codes, stored_zero_codes, with_codes


def stack(tensors: Sequence[QArray], axis: int = 0) -> QArray:
    """Join tensors along a new axis, as `jnp.stack` does. Each keeps its own scales.

    Args:
      tensors: one or more. They may differ in the rule that chose their scales.
      axis: the position of the new axis.

    Returns:
      A tensor with one more axis. With `axis=0`, `scan` and `vmap` take it apart again.

    Raises:
      ValueError: unless the tensors have one shape, and are stored alike.
      TypeError: unless they are all `QArray`s.

    Examples:
      >>> import numfmt as nf
      >>> q = nf.quantize(jnp.ones((4, 32)), "mxfp4")
      >>> stack([q, q]).shape
      (2, 4, 32)
    """
    tensors = _alike(tensors, None)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *tensors)
    axis = normalize_axis_index(axis, stacked.ndim)
    if axis == 0:
        return stacked
    first, *axes = stacked._axes
    shaping.check_has_axis(stacked)
    return stacked._transposed([*axes[:axis], first, *axes[axis:]])


def concatenate(tensors: Sequence[QArray], axis: int = 0) -> QArray:
    """Join tensors along an axis that they have, as `jnp.concatenate` does.

    A scale that a whole tensor had is repeated for each of its rows.

    Args:
      tensors: one or more, whose shapes differ only along `axis`.
      axis: the axis to join them along.

    Returns:
      A tensor with exactly the values of its parts.

    Raises:
      ValueError: unless the tensors are stored alike; or if, along the quantized axis, a block
        would be split or the tensor scales differ.
      TypeError: unless they are all `QArray`s.

    Examples:
      >>> import numfmt as nf
      >>> q = nf.quantize(jnp.ones((4, 32)), "mxfp4")
      >>> concatenate([q, q[:1]]).shape
      (5, 32)
    """
    tensors = _alike(tensors, axis)
    first = tensors[0]
    position = shaping.stored_axis(first, axis)
    if position == first.ndim - 1:
        return _along_blocks(tensors)
    height = shaping.tile_rows(first) if position == first.ndim - 2 else 1
    if any(q.shape[axis] % height for q in tensors[:-1]):
        tensors = [shaping.by_row(q) for q in tensors]

    def joined(name: str, *given: jax.Array) -> jax.Array:
        leaves = list(given)
        leaf = leaves[0]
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
    """Concatenate along the quantized axis."""
    first = tensors[0]
    block = first.scheme.block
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
    channel_scales = [q.channel_scale for q in tensors if q.channel_scale is not None]
    return dataclasses.replace(
        with_codes(first, codes, joined(zeros)),
        _scale=joined(scales),
        _offset=joined([q._offset for q in tensors]),
        channel_scale=jnp.concatenate(channel_scales, -1) if channel_scales else None,
    )


def _all_equal(leaves: list[Any]) -> bool:
    """Say whether the leaves are known to be equal. Tracers are only if they are one object."""
    first = leaves[0]
    return all(
        leaf is first or (not is_traced((leaf, first)) and np.array_equal(leaf, first))
        for leaf in leaves
    )


def _alike(given: Sequence[QArray], free: int | None) -> list[QArray]:
    """Check that tensors can be joined, and give them the same leaves.

    Only axis `free` may differ in length.
    """
    tensors = [*given]
    if not tensors or not all(isinstance(q, QArray) for q in tensors):
        raise TypeError("expected one or more QArrays")
    first = tensors[0]
    skipped = None if free is None else normalize_axis_index(free, first.ndim)
    for q in tensors:
        check_leaves(q)  # joining would promote a cast leaf, and so hide the cast
        fault = difference(first.scheme, q.scheme)
        if fault:
            raise ValueError(f"the tensors must be stored alike, but {fault}")
        if q.rotation != first.rotation:
            raise ValueError(f"the tensors must be rotated alike, unlike {first} and {q}")
        shapes = {tuple(n for i, n in enumerate(a.shape) if i != skipped) for a in (first, q)}
        if len(shapes) > 1 or len({(a._order, a._scalar, a._span) for a in (first, q)}) > 1:
            raise ValueError(f"the shapes and quantized axes must match, unlike {first} and {q}")
    # The result has the first one's rule.
    rule: dict[str, Any] = {"scheme": first.scheme, "_fixed_rule": first._fixed_rule}
    tensors = [dataclasses.replace(q, **rule) for q in tensors]
    if any(q.permutation is not None for q in tensors):
        tensors = [_with_permutation(q) for q in tensors]
    if any(q.channel_scale is not None for q in tensors):
        tensors = [_with_channel_scale(q) for q in tensors]
    for name, own_axes in PER_TENSOR.items():
        if getattr(tensors[0], name) is not None:
            leading = max(jnp.ndim(getattr(q, name)) for q in tensors) - own_axes
            tensors = [_with_leading(q, name, leading) for q in tensors]
    return tensors


def _with_leading(q: QArray, name: str, count: int) -> QArray:
    return shaping.changed(q, [name], lambda _, leaf: shaping.with_leading(q, name, leaf, count))


def _with_channel_scale(q: QArray) -> QArray:
    if q.channel_scale is not None:
        return q
    ones = jnp.ones(merged(q).shape[q.axis], qarray.CHANNEL_SCALE_DTYPE)
    return dataclasses.replace(q, channel_scale=ones)


def _with_permutation(q: QArray) -> QArray:
    if q.permutation is not None:
        return q
    return dataclasses.replace(q, permutation=jnp.arange(q.shape[q.axis], dtype=jnp.int32))
