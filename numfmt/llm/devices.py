"""Work on many windows, spread over the devices at hand."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def each_window(
    function: Callable[..., Any], shared: Any, *windows: Sequence[Any]
) -> Iterator[Any]:
    """`function(shared, ...)` for each window in turn. `windows` has a list for each argument."""
    items, devices = [*zip(*windows, strict=True)], jax.local_devices()
    alike = len({tuple(map(np.shape, jax.tree.leaves(item))) for item in items}) == 1
    if len(devices) == 1 or len(items) <= 1 or not alike:
        yield from (function(shared, *item) for item in items)
        return
    mesh = jax.sharding.Mesh(devices[: len(items)], ("windows",))
    shared = jax.device_put(shared, jax.NamedSharding(mesh, jax.P()))
    for start in range(0, len(items), mesh.size):
        batch = items[start : start + mesh.size]
        stacked = jax.tree.map(
            lambda *a: np.stack(a), *batch, *batch[:1] * (mesh.size - len(batch))
        )
        results = jax.device_get(_sharded(function, mesh)(shared, stacked))
        yield from (
            jax.tree.map(lambda a, i=i: jnp.asarray(a[i]), results) for i in range(len(batch))
        )


@functools.lru_cache(maxsize=32)
def _sharded(function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    def on_one(shared: Any, item: Any) -> Any:
        result = function(shared, *jax.tree.map(lambda a: a[0], item))
        return jax.tree.map(lambda a: a[None], result)

    specs: Any = {"in_specs": (jax.P(), jax.P("windows")), "out_specs": jax.P("windows")}
    return jax.jit(jax.shard_map(on_one, mesh=mesh, check_vma=False, **specs))
