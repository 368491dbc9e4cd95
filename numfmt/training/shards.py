"""The casts and the products of a training step, for each shard.

A matrix is cast where it lies, so what a product then gathers of it is codes and scales.
Where `per_shard` cannot split the work, XLA's form runs, unless the caller `named` the kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from numfmt.formats.bits import MAGNITUDE, from_bits, to_bits
from numfmt.native.partitioning import Dimensions, Shard, per_shard, whole_units
from numfmt.ops.scaled import Operand
from numfmt.quant import QArray
from numfmt.quant.scheme import is_fitted
from numfmt.quant.sharding import stored_dimensions
from numfmt.quant.storage import moves_inputs
from numfmt.training import passes
from numfmt.training.passes import Copy

AXES = "rows", "columns"  # the dimensions of a matrix that is being cast
_STORED = "columns rows", "rows columns"  # those of its copy along each axis

Encoded = tuple[tuple[jax.Array, ...], jax.Array]


def maxima(
    kernel: Callable, x: jax.Array, copies: tuple[Copy, ...], named: bool
) -> tuple[jax.Array, ...]:
    """Run a kernel for `passes.maxima` on each shard."""

    def on_shard(shard: Shard, own: jax.Array) -> tuple[jax.Array, ...]:
        found = zip(kernel(own, copies), copies, strict=True)
        return tuple(
            largest(shard, each, AXES[copy.axis]) if _spans_axis(copy, x.shape) else each
            for each, copy in found
        )

    names = [_STORED[copy.axis] for copy in copies]
    units = units_of(x.shape, copies)
    portable = None if named else functools.partial(passes.maxima, copies=copies)
    return per_shard(on_shard, [x], _STORED[1], names, units, portable)


def encoded(
    kernel: Callable[..., Encoded],
    x: jax.Array,
    copies: tuple[Copy, ...],
    factors: Sequence[jax.Array],
    seeds: Sequence[jax.Array | None],
    named: bool,
) -> Encoded:
    """Run a kernel for `passes.encoded` on each shard. The codes are those of the whole matrix."""

    def on_shard(shard: Shard, x: jax.Array, factors: list, seeds: list) -> Encoded:
        codes, seen = kernel(x, copies, factors, seeds, origin(shard, x))
        if shard.axes:
            seen = jnp.hstack([largest(shard, seen[:, :1], *AXES), shard.sum(seen[:, 1:], *AXES)])
        return codes, seen

    def in_xla(x: jax.Array, factors: list, seeds: list) -> Encoded:
        return passes.encoded(x, copies, factors, seeds)

    stored = [_STORED[copy.axis] for copy in copies]
    operands = x, [jnp.atleast_2d(factor) for factor in factors], list(seeds)
    names = _STORED[1], stored, ["_" for seed in seeds if seed is not None]
    units = units_of(x.shape, copies)
    return per_shard(on_shard, operands, names, (stored, "_ _"), units, None if named else in_xla)


def product(
    multiply: Callable[..., jax.Array],
    a: Operand,
    b: Operand,
    portable: Callable[..., jax.Array] | None,
) -> jax.Array:
    """Run `multiply` on each shard of `[M, K]` and `[K, N]`, and add up its float32 results.

    This serves XLA's own product too, for which XLA would otherwise decode before it gathers.
    `portable` is as in `per_shard`.
    """
    if not (isinstance(b, QArray) and _can_be_split(a) and _can_be_split(b)):
        return multiply(a, b)
    left = stored_dimensions(a, "mk") if isinstance(a, QArray) else Dimensions("m k", {})
    right = stored_dimensions(b, "kn")
    units = left.units | right.units | {"k": math.gcd(left.units.get("k", 0), right.units["k"])}

    def on_shard(shard: Shard, a: Operand, b: Operand) -> jax.Array:
        return shard.sum(multiply(a, b), "k")

    return per_shard(on_shard, (a, b), (left.names, right.names), "m n", units, portable)


def origin(shard: Shard, x: jax.Array) -> jax.Array | None:
    """Place a shard in its matrix, as `passes.encoded` takes that."""
    if not shard.axes:
        return None
    first = [shard.index(name) * length for name, length in zip(AXES, x.shape, strict=True)]
    return jnp.stack([jnp.uint32(each) for each in (*first, *whole_shape(shard, x))])


def whole_shape(shard: Shard, x: jax.Array) -> tuple[int, int]:
    """Return the shape of the matrix of which `x` is a shard."""
    return x.shape[0] * shard.count(AXES[0]), x.shape[1] * shard.count(AXES[1])


def largest(shard: Shard, magnitudes: jax.Array, *dimensions: str) -> jax.Array:
    """Take the maximum over shards by the bits, among which NaN sorts highest."""
    if not any(name in shard.axes for name in dimensions):
        return magnitudes
    return from_bits(shard.max(to_bits(magnitudes) & MAGNITUDE, *dimensions))


def units_of(shape: tuple[int, ...], copies: Sequence[Copy]) -> dict[str, int]:
    """Count the pieces of each axis that hold whole blocks, Hadamard groups and bytes."""
    units = dict(zip(AXES, shape, strict=True))
    for copy in copies:
        block = 1 if _spans_axis(copy, shape) else copy.block
        unit = math.lcm(block, copy.points, 8 // math.gcd(copy.element.bits, 8))
        name = AXES[copy.axis]
        units[name] = math.gcd(units[name], whole_units(shape[copy.axis], unit))
    return units


def _spans_axis(copy: Copy, shape: tuple[int, ...]) -> bool:
    """Say whether each stored row of a copy is one block."""
    return not 0 < copy.block < shape[copy.axis]


def _can_be_split(q: Operand) -> bool:
    is_plain = not isinstance(q, QArray) or not (is_fitted(q.scheme) or moves_inputs(q))
    return is_plain and q.size > 0
