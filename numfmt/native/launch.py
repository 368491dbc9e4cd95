"""Any kernel, CPU or GPU, under `shard_map` and `vmap`. XLA can neither partition nor batch one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.native.meshes import may_be_sharded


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
    return varying_like(arrays, kernel(*arrays, **options))


def varying_like(operands: Any, tree: Any) -> Any:
    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(lambda leaf: varying_along(axes, leaf), tree)


def vmapped_by_rows(product: Callable[[Any, Any], jax.Array]) -> Callable[[Any, Any], jax.Array]:
    """`product(x, w)`, where `vmap` makes more rows of `x`, or loops over a stack of `w`."""
    multiply = jax.custom_batching.custom_vmap(product)

    @multiply.def_vmap
    def _(size: int, batched: list, x: Any, w: Any) -> tuple[jax.Array, bool]:
        if all(jax.tree.leaves(batched[0])) and not any(jax.tree.leaves(batched[1])):
            y = multiply(jax.tree.map(lambda a: lax.collapse(a, 0, 2), x), w)
            return y.reshape(size, jax.tree.leaves(x)[0].shape[1], *y.shape[1:]), True

        def at(index: jax.Array) -> jax.Array:
            return multiply(*jax.tree.map(lambda a, b: a[index] if b else a, [x, w], batched))

        return lax.map(at, jnp.arange(size)), True

    return multiply


def in_one_piece(function: Callable[..., Any], *operands: Any) -> Any:
    """Call a function that chooses by platform, so that XLA sees which branch it takes.

    The derivative of a `scan` would move the choice out of the loop. XLA then keeps the branch, and
    on a CPU a collective in it can deadlock. JAX never takes a `custom_vmap` apart.
    """
    whole = jax.custom_batching.custom_vmap(function)

    @whole.def_vmap
    def _(size: int, batched: list, *operands: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        results = in_one_piece(jax.vmap(function, axes, axis_size=size), *operands)
        return results, jax.tree.map(lambda _: True, results)

    return whole(*operands) if may_be_sharded(operands) else function(*operands)
