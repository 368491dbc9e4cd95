"""Run a function for each shard of its operands, under a plain sharded `jit`.

XLA cannot see into a kernel, so it would gather the operands and run all of it on every device.
`per_shard` tells XLA which dimensions the arrays share. Whether there are several devices is known
only at lowering, and how the operands lie only at compilation, so the work is done in those steps.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from numfmt.native import cache_keys, meshes
from numfmt.native.meshes import Axes, Spec

Names = tuple[str | None, ...]  # the dimension of each axis of an array, or None if it stays whole


@dataclasses.dataclass(frozen=True)
class Shard:
    """Where a call of the function stands. With no mesh axes, it has the whole of each operand.

    Attributes:
      axes: the mesh axes that each dimension is split over, the slowest first.
    """

    axes: Mapping[str, Axes]

    def count(self, dimension: str) -> int:
        """Count the shards along a dimension."""
        return math.prod(lax.axis_size(axis) for axis in self.axes.get(dimension, ()))

    def index(self, dimension: str) -> jax.Array | int:
        """Return this shard's position along a dimension."""
        axes = self.axes.get(dimension)
        return lax.axis_index(axes) if axes else 0

    def sum(self, x: Any, *dimensions: str) -> Any:
        """Add up `x` over the shards of these dimensions."""
        axes = self._joined(dimensions)
        return lax.psum(x, axes) if axes else x

    def max(self, x: Any, *dimensions: str) -> Any:
        """Take the greatest `x` among the shards of these dimensions."""
        axes = self._joined(dimensions)
        return lax.pmax(x, axes) if axes else x

    def _joined(self, dimensions: Sequence[str]) -> Axes:
        return tuple(axis for dimension in dimensions for axis in self.axes.get(dimension, ()))


WHOLE = Shard({})


class Dimensions(NamedTuple):
    """How a pytree can be split: its `names` and `units`, as `per_shard` takes them."""

    names: Any
    units: dict[str, int]


def whole_units(length: int, unit: int) -> int:
    """Count the pieces that a length can be cut into, which is one if the last would be short."""
    return 1 if length % unit else max(length // unit, 1)


def per_shard(
    function: Callable[..., Any],
    operands: Sequence[Any],
    names: Any,
    result_names: Any,
    units: Mapping[str, int] | None = None,
    portable: Callable[..., Any] | None = None,
) -> Any:
    """Call `function(shard, *operands)` on each device, with that device's share of the operands.

    A dimension that some result lacks is the function's to reduce, with `shard.sum` or `shard.max`.
    Where two dimensions are split over one mesh axis, one of them is gathered; see `_chosen`.

    Args:
      function: it may not close over a traced array.
      operands: pytrees of arrays. Static fields describe the whole, on every shard.
      names: a string for each leaf of the operands, in any nesting. `"m k"` names the dimensions of
        a matrix. An axis named `_`, or of length 1, stays whole. Axes may hold one dimension at
        different lengths, as values, bytes and scales do.
      result_names: the same for the results, or a function of their shapes that gives it.
      units: the most pieces that a dimension can be cut into, if its lengths do not tell. A
        dimension is gathered unless each shard gets whole pieces.
      portable: `portable(*operands)` gives the results in plain JAX. On several devices, it runs
        where XLA cannot ask for a shard's program: under `jax.export`, under GSPMD, and in a
        `shard_map` over part of the mesh. Without it, `function` runs there on whole operands.

    Returns:
      The results, as `function(WHOLE, *operands)` gives them.
    """
    if not meshes.may_be_sharded(operands):
        return function(WHOLE, *operands)
    # In a `shard_map`, XLA numbers only the devices of one group, so a collective would miss peers.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return function(WHOLE, *operands) if portable is None else portable(*operands)
    leaves, structure = jax.tree.flatten(tuple(operands))

    def on_shard(shard: Shard, *leaves: jax.Array) -> Any:
        return function(shard, *jax.tree.unflatten(structure, leaves))

    def in_jax(*leaves: jax.Array) -> Any:
        if portable is None:
            return on_shard(WHOLE, *leaves)
        return portable(*jax.tree.unflatten(structure, leaves))

    owners = tuple(index for index, each in enumerate(operands) for _ in jax.tree.leaves(each))
    parsed = _parsed(names, leaves)
    return _call(_Operation(on_shard, in_jax, owners, parsed, result_names, units or {}), leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class _Operation:
    """The arguments of `per_shard`, for operands that are a flat list of arrays."""

    function: Callable[..., Any]
    portable: Callable[..., Any]
    owners: tuple[int, ...]  # the operand that each leaf is part of
    names: tuple[Names, ...]
    result_names: Any
    units: Mapping[str, int]

    def names_of(self, results: Any) -> tuple[Names, ...]:
        """Name the axes of each leaf of the results, given their shapes."""
        names = self.result_names(results) if callable(self.result_names) else self.result_names
        return _parsed(names, jax.tree.leaves(results))


def _parsed(names: Any, arrays: Sequence[Any]) -> tuple[Names, ...]:
    def of_array(text: str, array: Any) -> Names:
        pairs = zip(text.split(), jnp.shape(array), strict=True)
        return tuple(None if name == "_" or length <= 1 else name for name, length in pairs)

    return tuple(of_array(*pair) for pair in zip(jax.tree.leaves(names), arrays, strict=True))


def _text(names: Names) -> str:
    return " ".join(name or "_" for name in names)


def _bind(operation: _Operation, *leaves: jax.Array) -> Any:
    """Trace the function on whole operands, which gives its types and its form for one device."""
    whole = functools.partial(operation.function, WHOLE)
    jaxpr, shapes = jax.make_jaxpr(whole, return_shape=True)(*leaves)
    if jaxpr.effects:  # XLA cannot split callbacks, such as those of the Pallas interpreter.
        results = jaxpr_as_fun(jaxpr)(*leaves)
    else:
        result_names = [*map(_text, operation.names_of(shapes))]
        flat = dataclasses.replace(operation, result_names=result_names)
        results = _primitive.bind(*leaves, operation=flat, jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _call(operation: _Operation, leaves: Sequence[jax.Array]) -> Any:
    """Leave any explicit mesh axes to XLA, and say in the results' types how they lie."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return _bind(operation, *leaves)

    def run(out_sharding: Any) -> Callable[..., Any]:
        bound = functools.partial(_bind, operation)
        return jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=out_sharding)

    shapes = jax.eval_shape(run(jax.P()), *leaves)
    specs = [meshes.explicit_spec(leaf) for leaf in leaves]
    shard = _chosen(operation, leaves, shapes, specs, mesh.shape)
    result_specs = [_spec(shard, names) for names in operation.names_of(shapes)]
    return run(jax.tree.unflatten(jax.tree.structure(shapes), result_specs))(*leaves)


def _chosen(
    operation: _Operation,
    operands: Sequence[Any],
    results: Any,
    specs: Sequence[Spec],
    sizes: Mapping[str, int],
) -> Shard:
    """Give each mesh axis to one dimension at most, from how the operands lie.

    A contracted dimension comes first if two operands split it, as in tensor parallelism by rows
    and in a weight's gradient. The dimensions of the results follow, in the order of the operands,
    so FSDP keeps the batch split and gathers the weight. A contracted dimension that only one
    operand splits comes last.
    """
    result_names = operation.names_of(results)
    arrays = *operands, *jax.tree.leaves(results)
    lengths = _common_lengths((*operation.names, *result_names), arrays)
    units = {name: math.gcd(each, operation.units.get(name, 0)) for name, each in lengths.items()}
    kept = {name for names in result_names for name in names}
    splits = [
        (owner, name, axis)
        for owner, names, spec in zip(operation.owners, operation.names, specs, strict=True)
        for name, axes in zip(names, spec, strict=True)
        for axis in axes
        if name
    ]

    def rank(split: tuple[int, str, str]) -> int:
        if split[1] in kept:
            return 1
        is_shared = any(other[1:] == split[1:] and other[0] != split[0] for other in splits)
        return 0 if is_shared else 2

    chosen: dict[str, Axes] = {}
    for _, name, axis in sorted(splits, key=rank):
        wider = (*chosen.get(name, ()), axis)
        is_free = all(axis not in taken for taken in chosen.values())
        if is_free and units[name] % math.prod(sizes[each] for each in wider) == 0:
            chosen[name] = wider
    return Shard(chosen)


def _common_lengths(names: Sequence[Names], arrays: Sequence[Any]) -> dict[str, int]:
    """Return, for each dimension, the greatest common divisor of its axes' lengths."""
    lengths: dict[str, int] = {}
    for axes, array in zip(names, arrays, strict=True):
        for name, length in zip(axes, array.shape, strict=True):
            if name:
                lengths[name] = math.gcd(lengths.get(name, 0), length)
    return lengths


def _spec(shard: Shard, names: Names) -> jax.P:
    return jax.P(*(shard.axes.get(name) if name else None for name in names))


def _lower(context: Any, *values: Any, operation: _Operation, jaxpr: Any) -> Any:
    module = context.module_context
    if meshes.automatic_devices(module) == 1:
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(context, *values)
    devices = meshes.partitioned_over(module)
    if not devices:
        portable = mlir.lower_fun(lambda *leaves: jax.tree.leaves(operation.portable(*leaves)))
        return portable(context, *values)
    split = _custom_partitioned(operation, jaxpr, devices)
    told = meshes.with_devices(module, devices)
    results = mlir.lower_fun(split)(context.replace(module_context=told), *values)
    description = len(devices), operation.owners, operation.names, operation.result_names
    cache_keys.name_by_content(results[0].owner, told, jaxpr, f"{description} {operation.units}")
    return results


def _custom_partitioned(operation: _Operation, jaxpr: Any, devices: Sequence[Any]) -> Any:
    """Make the call that XLA replaces with a shard's program, once it knows the shardings."""
    results = jaxpr.out_avals
    names = (*operation.names[0], None), *operation.names
    result_names = operation.names_of(results)

    def partition(_: Any, operands: Sequence[Any], __: Any) -> tuple:
        mesh, specs = meshes.decoded(devices, operands[1:])
        shard = _chosen(operation, operands[1:], results, specs, mesh.shape)

        def on_shard(_: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(meshes.manual(mesh)):
                pairs = zip(leaves, jaxpr.in_avals, strict=True)
                typed = (leaf.view(own.dtype) for leaf, own in pairs)
                return jax.tree.leaves(operation.function(shard, *typed))

        def shardings(arrays: Sequence[Names]) -> list[jax.NamedSharding]:
            return [jax.NamedSharding(mesh, _spec(shard, each)) for each in arrays]

        return mesh, on_shard, shardings(result_names), tuple(shardings(names))

    # JAX takes only the types from this function.
    call = custom_partitioning(lambda *_: [jnp.zeros(each.shape, each.dtype) for each in results])
    rule = _sharding_rule(names, result_names)
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return lambda *leaves: call(_enlarged(operation, leaves), *map(_as_moved, leaves))


def _as_moved(x: jax.Array) -> jax.Array:
    """View 8-bit floats as bytes, since XLA would widen them to gather them."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and jax.dtypes.itemsize_bits(x.dtype) == 8
    return x.view(jnp.uint8) if is_narrow else x


def _enlarged(operation: _Operation, leaves: Sequence[jax.Array]) -> jax.Array:
    """Pad the first array, along a new axis, until it is the largest. Nothing reads the result.

    Where dimensions compete for a mesh axis, Shardy follows the largest array. That is often the
    weight, and under FSDP the next layer would then have to gather its activations.
    """
    first = leaves[0]
    # Shardy measures each dimension by the shortest axis that has it.
    least = _common_lengths(operation.names, leaves)
    measured = math.prod(least[name] for name in operation.names[0] if name)
    padding = max(leaf.size for leaf in leaves) // measured
    return jnp.pad(first.reshape(*first.shape, 1), [(0, 0)] * first.ndim + [(0, padding)])


def _sharding_rule(names: Sequence[Names], result_names: Sequence[Names]) -> SdyShardingRule:
    """Tell Shardy which axes share a dimension, so that it carries shardings through the call."""
    mappings = [
        ArrayMapping(*(name or f"whole_{array}_{axis}" for axis, name in enumerate(each)))
        for array, each in enumerate((*names, *result_names))
    ]
    reduced = {name for each in names for name in each if name}.difference(*result_names)
    # Shardy follows such factors last, as it does a dot's reduction, but never adds a sum for them.
    return SdyShardingRule(
        tuple(mappings[: len(names)]),
        tuple(mappings[len(names) :]),
        permutation_factors=tuple(sorted(reduced)),
    )


def _run(*leaves: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*leaves)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Any, jaxpr: Any) -> Any:
    """Differentiate the function on whole operands, and leave that to XLA."""
    return jax.jvp(jaxpr_as_fun(jaxpr), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, operation: _Operation, jaxpr: Any
) -> tuple[list[jax.Array], list[int]]:
    """Make the mapped axis one more dimension."""
    pairs = list(zip(leaves, axes, strict=True))
    moved = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    leading = tuple(None if axis is None else 0 for axis in axes)
    lane = f"lane_{sum(map(len, operation.names))}"  # Each further vmap gets another name.
    names = [
        _text(each if axis is None else (lane, *each))
        for each, axis in zip(operation.names, axes, strict=True)
    ]

    def mapped(shard: Shard, *leaves: jax.Array) -> Any:
        return jax.vmap(lambda *a: jax.tree.leaves(operation.function(shard, *a)), leading)(*leaves)

    batched = dataclasses.replace(
        operation,
        function=mapped,
        portable=jax.vmap(lambda *a: jax.tree.leaves(operation.portable(*a)), leading),
        names=_parsed(names, moved),
        result_names=[f"{lane} {each}" for each in operation.result_names],
    )
    results = _call(batched, moved)
    return results, [0] * len(results)


_primitive = Primitive("numfmt_per_shard")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, operation, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
