"""Quantizing the leaves of a pytree."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.quant import shaping
from numfmt.quant.conversion import quantize
from numfmt.quant.qarray import QArray
from numfmt.quant.scheme import Scheme, SchemeLike, get_scheme
from numfmt.quant.storage import spanning
from numfmt.quant.where import Where, predicate
from numfmt.tracing.axes import Axes, contracted_axes
from numfmt.tracing.program import Program, is_packed, traced

_FEWEST_INPUTS = 16


def quantize_tree(
    params: Any,
    scheme: SchemeLike,
    axis: int | None = None,
    where: Where | None = None,
    *,
    like: tuple[Any, ...] | None = None,
) -> Any:
    """Quantize the leaves of any pytree.

    Args:
      params: the tree. Leaves that are not float arrays, and `QArray`s, pass through.
      scheme: a `Scheme` or its name.
      axis: the axis along which blocks run. The default is the first, which suits Flax's
        `[in, out]` and `[in, heads, width]` kernels.
      where: `where(name)` gets a float leaf's path, such as `"layers/0/kernel"`, and says whether
        to quantize it. By default, every float leaf with two or more axes is.
      like: `(apply, *args)`. The leaves are then those that `apply(params, *args)` multiplies by
        or looks up, and blocks run along the axes that it contracts. Each matrix of a stack has
        its own scales.

    Returns:
      A tree of the same structure, with a `QArray` for each chosen leaf.

    Raises:
      ValueError: if `like` comes with an `axis`, or its function has no weight to quantize; or if
        neither is given, and a leaf looks like a convolution's kernel or a stack of layers.
    """
    scheme = get_scheme(scheme)
    if like is not None:
        if axis:
            raise ValueError("like= finds each leaf's axes, so it takes no axis")
        program = traced_like(params, like)
        chosen = weights_of(program, where).items()
        return program.with_parameters(
            {i: along(program.leaves[i], axes, scheme) for i, axes in chosen}
        )
    takes = _matrices_unless(where)

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if not hasattr(leaf, "dtype") or is_packed(leaf):
            return leaf
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        chosen = jnp.issubdtype(leaf.dtype, jnp.floating) and takes(name, leaf.shape)
        if not chosen:
            return leaf
        if axis is None:
            _check_first_axis(name, leaf.shape, scheme)
        return quantize(leaf, scheme, axis or 0)

    return jax.tree.map_with_path(convert, params, is_leaf=is_packed)


def _check_first_axis(name: str, shape: tuple[int, ...], scheme: Scheme) -> None:
    """Refuse a leaf whose first axis is a window or a stack: blocks along it would be tiny."""
    if len(shape) < 3 or scheme.scale_format is None or scheme.block == "tensor":
        return
    if shape[0] < _FEWEST_INPUTS or shape[0] <= max(shape[1:-1]):
        raise ValueError(
            f"the first axis of {name}, of shape {shape}, is too short to be its inputs; pass "
            "like=(apply, *args) to find each leaf's axes, or axis= to name one"
        )


def traced_like(params: Any, like: Any) -> Program:
    if not isinstance(like, tuple) or not like or not callable(like[0]):
        raise TypeError(
            "like is a tuple: the function, and then its arguments after the parameters"
        )
    return traced(like[0], (params, *like[1:]))


def weights_of(program: Program, where: Where | None, packed: bool = False) -> dict[int, Axes]:
    """By leaf, the axes of each chosen weight. Packed ones count only if `packed`."""
    takes, chosen = _matrices_unless(where), {}
    for index, axes in contracted_axes(program).items():
        name, leaf = program.paths[index], program.leaves[index]
        if (is_packed(leaf) and not packed) or not takes(name, leaf.shape):
            continue
        if axes is None:
            cause = "its product takes something computed from it, or contracts part of an axis"
            warnings.warn(f"{name} is left alone: {cause}", stacklevel=3)
        else:
            chosen[index] = axes
    if not chosen:
        raise ValueError(
            "no product takes a dense parameter" + " that `where` accepts" * bool(where)
        )
    return chosen


def along(w: Any, axes: Axes, scheme: Scheme) -> QArray:
    matrices, one = axes.matrices(jnp.asarray(w)), functools.partial(quantize, scheme=scheme)
    return as_leaf(jax.vmap(one)(matrices) if axes.stack else one(matrices[0]), w.shape, axes)


def as_leaf(matrices: QArray, shape: Sequence[int], axes: Axes) -> QArray:
    """Undo `axes.matrices`."""
    order = [*axes.stack, *axes.outputs, axes.inputs[0]]
    q = matrices.reshape([shape[axis] for axis in order[:-1]] + [-1])
    q = shaping.transposed(q, [order.index(axis) for axis in sorted(order)])
    return spanning(q, [shape[axis] for axis in axes.inputs])


def _matrices_unless(where: Where | None) -> Callable[[str, tuple[int, ...]], bool]:
    """Return a test of a leaf's name and shape. With no `where`, it takes two or more axes."""
    if where is None:
        return lambda name, shape: len(shape) >= 2
    accepts = predicate(where)
    return lambda name, shape: accepts(name)
