"""What is known of the devices when a function is traced, lowered and compiled."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends
from jax.sharding import AbstractMesh, AxisType, Mesh

Axes = tuple[str, ...]  # of a mesh, the slowest first
Spec = tuple[Axes, ...]  # for each axis of an array


def may_be_sharded(operands: object) -> bool:
    """Say whether XLA might spread the work over devices. `jit(in_shardings=...)` shows no mesh."""
    context = jax.sharding.get_abstract_mesh()
    if not context.empty:
        return any(
            size > 1 for axis, size in context.shape.items() if axis not in context.manual_axes
        )
    leaves = jax.tree.leaves(operands)
    if any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in leaves):
        return True
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return False
    device = jax.default_device.value
    clients = [*backends().values(), *([device.client] if isinstance(device, jax.Device) else [])]
    return any(client.device_count() > 1 for client in clients)


def explicit_spec(x: Any) -> Spec:
    """Return the mesh axes that each of `x`'s axes is explicitly split over."""
    entries = (*jax.typeof(x).sharding.spec, *[None] * x.ndim)[: x.ndim]
    return tuple(each if isinstance(each, tuple) else (each,) if each else () for each in entries)


def automatic_devices(module: Any) -> int:
    """Count the devices over which XLA will partition what is now being lowered."""
    context = module.axis_context
    if not hasattr(context, "manual_axes"):
        return context.num_devices
    sizes = context.mesh.shape
    return math.prod(size for axis, size in sizes.items() if axis not in context.manual_axes)


def partitioned_over(module: Any) -> tuple[Any, ...]:
    """Return as many devices as a module runs on, or none if XLA cannot ask for a shard's program.

    Any devices will do, since a sharding refers to them by position.
    """
    context = module.axis_context
    if module.lowering_parameters.for_export or not jax.config.jax_use_shardy_partitioner:
        return ()
    if hasattr(context, "manual_axes") or module.backend is None:
        return ()
    if (module.backend.platform == "cpu") != (tuple(module.platforms) == ("cpu",)):
        return ()  # It is lowered for a platform that is not here.
    devices = tuple(module.backend.devices()[: context.num_devices])
    return devices if len(devices) == context.num_devices else ()


def with_devices(module: Any, devices: tuple[Any, ...]) -> Any:
    """Add to a module's context the devices that `custom_partitioning` asks for."""
    context = dataclasses.replace(
        module.axis_context, device_assignment=devices, abstract_mesh=None
    )
    return module.replace(axis_context=context)


def decoded(devices: Sequence[Any], arrays: Sequence[Any]) -> tuple[Mesh, list[Spec]]:
    """Find a mesh on which XLA's shardings of these arrays can be written, and write them.

    The user's mesh may be unknown, and XLA may split an array over part of one of its axes. So the
    axes of this mesh have prime sizes. If no such mesh fits, the arrays count as replicated.
    """
    tilings = [_tiling(array, len(devices)) for array in arrays]
    for sizes in _factorizations(len(devices)):
        names = tuple(f"shard_{index}" for index in range(len(sizes)))
        specs: list[Any] = [tuple(_axes_of(row, sizes, names) for row in each) for each in tilings]
        if not any(None in spec for spec in specs):
            return Mesh(np.reshape(devices, sizes), names), specs
    return Mesh(np.array(devices), ("shard_0",)), [((),) * array.ndim for array in arrays]


def manual(mesh: Mesh) -> AbstractMesh:
    """Return the mesh as it is seen from inside a `shard_map` over all its axes."""
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))


def _tiling(array: Any, devices: int) -> Sequence[np.ndarray]:
    """Return each device's position along each axis of an array."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding.is_replicated() or not sharding.is_tiled():
        return [np.zeros(devices, int)] * array.ndim
    places = np.argsort(sharding.tile_assignment_devices())
    return np.unravel_index(places, sharding.tile_assignment_dimensions())[: array.ndim]


def _axes_of(positions: np.ndarray, sizes: tuple[int, ...], names: Axes) -> Axes | None:
    """Find the mesh axes whose joint index is each device's position, if there are such."""
    grid = positions.reshape(sizes)
    steps = [grid[tuple(unit)] for unit in np.eye(len(sizes), dtype=int)]
    if not np.array_equal(np.tensordot(steps, np.indices(sizes), 1), grid):
        return None
    return tuple(name for step, name in sorted(zip(steps, names, strict=True))[::-1] if step)


def _factorizations(number: int) -> Iterator[tuple[int, ...]]:
    """List the prime factors of a number in every order."""
    if number == 1:
        yield ()
    for prime in range(2, number + 1):
        if number % prime == 0 and all(prime % smaller for smaller in range(2, prime)):
            yield from ((prime, *rest) for rest in _factorizations(number // prime))
