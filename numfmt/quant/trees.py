"""Quantizing the leaves of a pytree."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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

    Examples:
      >>> tree = quantize_tree({"kernel": jnp.ones((64, 8)), "bias": jnp.ones(8)}, "int8")
      >>> tree["kernel"].axis, tree["bias"].dtype.name
      (-2, 'float32')
    """
    scheme = get_scheme(scheme)
    if like is not None:
        if axis:
            raise ValueError("like= finds each leaf's axes, so it takes no axis")
        program = traced_like(params, like)
        quantized = {
            index: along(program.leaves[index], axes, scheme)
            for index, axes in weights_of(program, where).items()
        }
        return program.with_parameters(quantized)
    takes = _chooser(where)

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
    """Trace the function in a `like=(apply, *args)` argument on these parameters."""
    if not isinstance(like, tuple) or not like or not callable(like[0]):
        raise TypeError(
            "like is a tuple: the function, and then its arguments after the parameters"
        )
    return traced(like[0], (params, *like[1:]))


def weights_of(program: Program, where: Where | None, packed: bool = False) -> dict[int, Axes]:
    """Find each chosen weight's axes, by its leaf's index. Packed ones count only if `packed`."""
    takes = _chooser(where)
    chosen = {}
    for index, axes in contracted_axes(program).items():
        name = program.paths[index]
        leaf = program.leaves[index]
        if (is_packed(leaf) and not packed) or not takes(name, leaf.shape):
            continue
        if axes is None:
            cause = "its product takes something computed from it, or contracts part of an axis"
            warnings.warn(f"{name} is left alone: {cause}", stacklevel=3)
        else:
            chosen[index] = axes
    if not chosen:
        accepted = "" if where is None else " that `where` accepts"
        raise ValueError(f"no product takes a dense parameter{accepted}")
    return chosen


def along(w: jax.Array | np.ndarray, axes: Axes, scheme: Scheme) -> QArray:
    """Quantize a parameter along its input axes. Each matrix of a stack gets its own scales."""
    matrices = axes.matrices(jnp.asarray(w))
    quantize_one = functools.partial(quantize, scheme=scheme)
    q = jax.vmap(quantize_one)(matrices) if axes.stack else quantize_one(matrices[0])
    return as_leaf(q, w.shape, axes)


def as_leaf(matrices: QArray, shape: Sequence[int], axes: Axes) -> QArray:
    """Give quantized matrices the parameter's own `shape`. This undoes `axes.matrices`."""
    order = [*axes.stack, *axes.outputs, axes.inputs[0]]
    q = matrices.reshape([shape[axis] for axis in order[:-1]] + [-1])
    q = shaping.transposed(q, [order.index(axis) for axis in sorted(order)])
    return spanning(q, [shape[axis] for axis in axes.inputs])


def _chooser(where: Where | None) -> Callable[[str, tuple[int, ...]], bool]:
    """Return a test of a leaf's name and shape. With no `where`, it takes two or more axes."""
    if where is None:
        return lambda name, shape: len(shape) >= 2
    accepts = predicate(where)
    return lambda name, shape: accepts(name)
