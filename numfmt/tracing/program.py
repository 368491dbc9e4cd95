"""A function, traced for its arguments. The first of them is the parameters."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.tracing.views import View
from numfmt.tracing.walk import ACTIVATION, Body, Product, Role, walk


class Packed:
    """A pytree that stands for one array, and has its `shape`."""


@dataclasses.dataclass(frozen=True)
class Program:
    """`leaves` are the flat arguments. The parameters' come first, and `paths` names those."""

    body: Body
    leaves: list[Any]
    paths: list[str]
    avals: list[Any]  # as traced, or None for a leaf that is no array
    params: Any  # their structure
    results: Any  # likewise

    @property
    def products(self) -> list[Product]:
        return self.body.products

    @property
    def arrays(self) -> dict[int, Any]:
        """The leaves that are arrays or stand for one, by their index."""
        return {i: leaf for i, leaf in enumerate(self.leaves) if self.avals[i] is not None}

    def with_leaves(self, changed: Mapping[int, Any]) -> "Program":
        """Return the same program with other arguments, which must have the same types."""
        leaves = [changed.get(index, leaf) for index, leaf in enumerate(self.leaves)]
        return dataclasses.replace(self, leaves=leaves)

    def with_parameters(self, changed: Mapping[int, Any]) -> Any:
        """Return the tree of parameters, with the leaves at these indexes replaced."""
        return self.params.unflatten(changed.get(i, self.leaves[i]) for i in range(len(self.paths)))


def is_packed(leaf: Any) -> bool:
    return isinstance(leaf, Packed)


def traced(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dtype: Any = None,
) -> Program:
    """Leaves that are no arrays are constants. Packed ones are traced as arrays of `dtype`."""
    if not args:
        raise TypeError("the function's first argument, its parameters, must be given by position")
    named, params = jax.tree.flatten_with_path(args[0], is_leaf=is_packed)
    paths = [
        jax.tree_util.keystr(path, simple=True, separator="/") or "params" for path, _ in named
    ]
    others, rest = jax.tree.flatten((args[1:], dict(kwargs or {})))
    leaves = [leaf for _, leaf in named] + others
    dtype = dtype or _usual_float(leaves[: len(paths)]) or _usual_float(others) or jnp.float32
    arrays = {
        index: jax.ShapeDtypeStruct(leaf.shape, dtype) if is_packed(leaf) else leaf
        for index, leaf in enumerate(leaves)
        if is_packed(leaf) or _is_array(leaf)
    }

    def flat(*given: Any) -> Any:
        values = [*map(dict(zip(arrays, given, strict=True)).get, range(len(leaves)), leaves)]
        positional, keywords = jax.tree.unflatten(rest, values[len(paths) :])
        return function(jax.tree.unflatten(params, values[: len(paths)]), *positional, **keywords)

    closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays.values())
    avals = dict(zip(arrays, closed.in_avals, strict=True))

    def role(index: int) -> Role:
        if index >= len(paths):
            return ACTIVATION
        is_float = jnp.issubdtype(avals[index].dtype, jnp.floating)
        return View.of(index, paths[index], avals[index].shape) if is_float else None

    body, each = walk(closed, [*map(role, arrays)]), [*map(avals.get, range(len(leaves)))]
    return Program(body, leaves, paths, each, params, jax.tree.structure(shapes))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _usual_float(leaves: list[Any]) -> Any:
    """The one float type that the dense ones have; float32 if they have several."""
    dtypes = {jax.dtypes.canonicalize_dtype(a.dtype, True) for a in leaves if _is_array(a)}
    floats = {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}  # type: ignore[arg-type]
    return jnp.float32 if len(floats) > 1 else next(iter(floats), None)
