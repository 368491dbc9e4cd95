"""How quantized tensors lie on a mesh, and where they can be cut."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from numfmt.native.partitioning import Dimensions, whole_units
from numfmt.quant.blocks import block_shape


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


def stored_dimensions(q: Any, names: Sequence[str]) -> Dimensions:
    """Name the leaves of a `QArray` from its own axes, so that each share is a `QArray` too.

    A share holds whole blocks and bytes. Along an axis with one block, every share has its scale.
    """
    stored = [name for _, name in sorted(zip(q._axes, names, strict=True))]
    shape = tuple(length for _, length in sorted(zip(q._axes, q.shape, strict=True)))
    extents = block_shape(q.scheme.block, shape)
    unit = [
        1 if extent == length else extent for extent, length in zip(extents, shape, strict=True)
    ]
    codes_in_bytes = 8 // math.gcd(q.scheme.element.bits, 8)
    unit[-1] = math.lcm(unit[-1], codes_in_bytes)
    if not q.scheme.symmetric and extents[-1] < shape[-1]:  # Zero points are packed too.
        unit[-1] = extents[-1] * codes_in_bytes
    units = dict(zip(stored, map(whole_units, shape, unit), strict=True))
    zero_points = [*stored[:-1], stored[-1] if extents[-1] < shape[-1] else "_"]
    by_leaf = (q.data, stored), (q._scale, stored), (q._zero_point, zero_points)
    leaves = [" ".join(axes) for leaf, axes in by_leaf if leaf is not None]
    if q.tensor_scale is not None:
        leaves.append(" ".join(stored[: q.tensor_scale.ndim]))
    return Dimensions(leaves, units)


def partitioned(
    function: Callable[..., Any], spec: Sequence[Any] | Callable[[Any], Any], *operands: Any
) -> Any:
    """Call `function(*operands)`. XLA partitions it, even over explicit mesh axes.

    Each result's last axes are then split as in `spec`, where they divide. Or else `spec` is a
    function of the results' shapes, and gives each one's `PartitionSpec`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:  # The operands may still lie on a mesh that nobody has set.
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands))
        own = next((each for each in meshes if each.explicit_axes and each.size > 1), None)
        if own is not None:
            with jax.sharding.use_abstract_mesh(own):
                return partitioned(function, spec, *operands)
    if not mesh.explicit_axes:
        return function(*operands)

    def fitted(leaf: Any) -> jax.P:
        assert not callable(spec)
        aligned = [*[None] * leaf.ndim, *spec][len(spec) :]
        pairs = zip(aligned, leaf.shape, strict=True)
        return jax.P(*(names if size % ways(names) == 0 else None for names, size in pairs))

    def run(out_sharding: Any) -> Callable[..., Any]:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)

    results = jax.eval_shape(run(jax.P()), *operands)
    return run(spec(results) if callable(spec) else jax.tree.map(fitted, results))(*operands)


def ways(names: str | tuple[str, ...] | None) -> int:
    """Count the shards that an entry of a `PartitionSpec` makes on the current mesh."""
    if names is None:
        return 1
    names = names if isinstance(names, tuple) else (names,)
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in names)
