"""Explicit mesh axes: XLA partitions the inside of an operation, and we say how its result lies."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax


def spec_of(x: Any) -> tuple[Any, ...]:
    """The mesh axes that each of `x`'s axes is explicitly split over."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def is_sharded(operands: Any) -> bool:
    """Whether XLA may have spread any leaf over devices, which only `shard_map` rules out."""
    return device_count(operands) > 1


def device_count(operands: Any) -> int:
    """The most that a leaf may be spread over."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    meshes.append(jax.sharding.get_abstract_mesh())
    return max([1, *(mesh.size for mesh in meshes if not mesh.are_all_axes_manual)])


def partitioned(function: Callable[..., Any], spec: Sequence[Any], *operands: Any) -> Any:
    """`function(*operands)`, with each result's last axes split as in `spec` where they divide."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return function(*operands)

    def ways(names: Any) -> int:
        names = () if names is None else names if isinstance(names, tuple) else (names,)
        return math.prod(mesh.shape[name] for name in names)

    def fitted(leaf: Any) -> jax.P:
        aligned = [*[None] * leaf.ndim, *spec][len(spec) :]
        return jax.P(
            *(
                n if size % ways(n) == 0 else None
                for n, size in zip(aligned, leaf.shape, strict=True)
            )
        )

    def run(out_sharding: Any) -> Callable[..., Any]:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)

    return run(jax.tree.map(fitted, jax.eval_shape(run(jax.P()), *operands)))(*operands)
