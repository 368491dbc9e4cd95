"""Kernels among many devices. XLA cannot partition one, so it must be given local arrays."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax


def is_sharded(operands: Any) -> bool:
    """Whether XLA may have spread any leaf over devices, which only `shard_map` rules out."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    meshes.append(jax.sharding.get_abstract_mesh())
    return any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes)


def varying(x: Any) -> frozenset[Any]:
    """The `shard_map` axes along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def in_mesh_order(axes: frozenset[Any]) -> tuple[Any, ...]:
    """A set's own order differs between processes, whose collectives would then deadlock."""
    return tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in axes)


def varying_along(axes: frozenset[Any], x: jax.Array) -> jax.Array:
    return lax.pcast(x, in_mesh_order(axes - varying(x)), to="varying")


def per_device(kernel: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Call a kernel, and tell `shard_map` that its results vary wherever its operands do."""
    axes = frozenset().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(lambda y: varying_along(axes, y), kernel(*arrays, **options))
