"""A kernel's product for each shard: rows are `m`, inputs are `k` and outputs are `n`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.native.partitioning import Dimensions, Shard, per_shard
from numfmt.quant import QArray
from numfmt.quant.sharding import stored_dimensions


def dimensions(layout: Any) -> Dimensions:
    """Name the axes of a layout, or of a stack of layouts. A lossless one cannot be split."""
    leaves = jax.tree.leaves(layout)
    if not hasattr(layout, "dimensions"):
        return Dimensions(["_ " * leaf.ndim for leaf in leaves], {"k": 1, "n": 1})
    names, units = layout.dimensions()
    pairs = zip(jax.tree.leaves(names), leaves, strict=True)
    return Dimensions(["_ " * (leaf.ndim - len(own.split())) + own for own, leaf in pairs], units)


def product(
    multiply: Callable[[Shard, Any, Any], jax.Array],
    x: Any,
    w: Any,
    portable: Callable[[Any, Any], jax.Array] | None,
) -> jax.Array:
    """Run `multiply(shard, x, w)` on each shard, and add up the results along the inputs.

    Args:
      multiply: gives a shard's part of the sum. It sees `w` as a whole matrix of a shard's size.
      x: `[..., K]`, dense or quantized; or tiles `[tiles, rows, K]` and the owner of each.
      w: one layout, or for tiles a stack of them.
      portable: as `per_shard` takes it.
    """
    values = x[0] if isinstance(x, tuple) else x
    rows = [f"m{axis}" for axis in range(values.ndim - 1)]
    names, units = dimensions(w)
    x_names: Any = " ".join([*rows, "k"])
    if isinstance(x, tuple):
        x_names = x_names, rows[0]
    elif isinstance(x, QArray):
        x_names, x_units = stored_dimensions(x, [*rows, "k"])
        units = x_units | units | {"k": math.gcd(x_units["k"], units["k"])}
    dtype = jnp.float32 if isinstance(x, QArray) else values.dtype

    def on_shard(shard: Shard, x: Any, w: Any) -> jax.Array:
        inputs, outputs = shard.count("k"), shard.count("n")
        y = multiply(shard, x, w if inputs == outputs == 1 else w.share(inputs, outputs))
        return y if inputs == 1 else shard.sum(y.astype(jnp.float32), "k").astype(dtype)

    return per_shard(on_shard, (x, w), (x_names, names), " ".join([*rows, "n"]), units, portable)
