"""Explicit mesh axes: XLA partitions the inside of an operation, and we say how its result lies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax


def spec_of(x: Any) -> tuple[Any, ...]:
    """Return the mesh axes that each of `x`'s axes is explicitly split over."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def is_sharded(operands: object) -> bool:
    """Say whether XLA may have spread any leaf over devices, which only `shard_map` rules out."""
    return device_count(operands) > 1


def device_count(operands: object) -> int:
    """Return the most devices that any leaf may be spread over."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    meshes.append(jax.sharding.get_abstract_mesh())
    return max([1, *(mesh.size for mesh in meshes if not mesh.are_all_axes_manual)])


def partitioned(function: Callable[..., Any], spec: Sequence[Any], *operands: Any) -> Any:
    """Call `function(*operands)`, and split each result's last axes as in `spec`, where they
    divide.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return function(*operands)

    def ways(names: str | tuple[str, ...] | None) -> int:
        if names is None:
            return 1
        names = names if isinstance(names, tuple) else (names,)
        return math.prod(mesh.shape[name] for name in names)

    def fitted(leaf: Any) -> jax.P:
        aligned = [*[None] * leaf.ndim, *spec][len(spec) :]
        pairs = zip(aligned, leaf.shape, strict=True)
        return jax.P(*(names if size % ways(names) == 0 else None for names, size in pairs))

    def run(out_sharding: Any) -> Callable[..., Any]:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)

    results = jax.eval_shape(run(jax.P()), *operands)
    return run(jax.tree.map(fitted, results))(*operands)
