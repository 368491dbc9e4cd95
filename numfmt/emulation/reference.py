"""Every accumulator in plain JAX. It holds one product for each result at a time.

Operands are `[batch, M, K]` and `[batch, K, N]`. Significands are floats near 1, and sums are
integers, so it does not matter whether a device flushes subnormals.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.emulation import arithmetic, fixed_point
from numfmt.emulation.accumulators import EXACT_RUN, Accumulator, total_rounding
from numfmt.emulation.arithmetic import Arithmetic
from numfmt.emulation.factors import OF_ZERO, Factors, power_of_two, split, times
from numfmt.emulation.fixed_point import Fixed
from numfmt.emulation.multiply_add import multiply_add
from numfmt.formats import FloatFormat
from numfmt.formats.bits import INFINITY, SIGN, from_bits, to_bits
from numfmt.formats.registry import FP32
from numfmt.native.launch import varying_like
from pallas_kernels.block_scaled.random import random_bits

# Both operands, with K leading, in shapes whose products broadcast to `[K, batch, M, N]`.
Pairs = tuple[Factors, Factors]
# The two-stage methods keep this many more bits of the products' sum when they add the total.
_GUARD_BITS = 8


def plain_sums(
    a: Factors, b: Factors, c: jax.Array, using: Arithmetic, seed: jax.Array | None
) -> jax.Array:
    """Add exact products to `c` in order, and round each sum."""

    def step(total: jax.Array, each: tuple[jax.Array, Pairs]) -> jax.Array:
        index, pair = each
        exact = multiply_add(*pair, total, zero_is_negative=using.rounding == "down")
        return arithmetic.rounded(using, exact, nth_seed(seed, index))

    indexes = jnp.arange(a.exponent.shape[-1], dtype=jnp.uint32)
    return fold(step, varying_like(seed, c), (indexes, _pairs(a, b)))


def grouped_sums(
    a: Factors, b: Factors, c: jax.Array, accumulator: Accumulator, result: FloatFormat
) -> jax.Array:
    """Add products to `c` a group at a time. K is a multiple of the group."""
    groups = _in_runs(_pairs(a, b), accumulator.group)
    step = functools.partial(_STEPS[accumulator.method], accumulator, result)
    if accumulator.promote is None:
        return fold(step, c, groups)

    def promoted(total: jax.Array, partial: jax.Array) -> tuple[jax.Array, jax.Array]:
        return arithmetic.compute(Arithmetic(FP32), "add", None, total, partial), zeros

    def promoting_step(sums: tuple[jax.Array, jax.Array], each: tuple[jax.Array, Pairs]) -> Any:
        total, partial = sums
        is_due, group = each
        return lax.cond(is_due, promoted, lambda *same: same, total, step(partial, group))

    length = a.exponent.shape[-1]
    ends = jnp.arange(accumulator.group, length + 1, accumulator.group)
    due = (ends % accumulator.promote == 0) | (ends == length)
    zeros = varying_like((a, b, c), jnp.zeros_like(c))
    return fold(promoting_step, (c, zeros), (due, groups))[0]


def fold(step: Callable[[Any, Any], Any], first: Any, sequence: Any) -> Any:
    """Apply `step(carry, item)` along the leading axis of a pytree, and return the last carry."""
    first = varying_like((first, sequence), first)
    return lax.scan(lambda carry, item: (step(carry, item), None), first, sequence)[0]


def nth_seed(seed: jax.Array | None, index: jax.Array | int) -> jax.Array | None:
    """Derive the seed of one rounding in a sequence."""
    if seed is None:
        return None
    return random_bits(seed, 2 * jnp.uint32(index) + jnp.arange(2, dtype=jnp.uint32))


def _fused_step(
    accumulator: Accumulator, result: FloatFormat, total: jax.Array, group: Pairs
) -> jax.Array:
    """Align the total and the products together, and add them."""
    addend = split(total, result.min_exponent)
    lowest = result.min_exponent - accumulator.underflow
    top = _top_exponent(group, jnp.maximum(addend.exponent, lowest))
    last_place = top - accumulator.bits
    if accumulator.method == "blockwise":
        products, special = _aligned_sum(_in_runs(group, EXACT_RUN), _exact_sum, last_place)
    else:
        products, special = _aligned_sum(group, _product, last_place)

    whole = fixed_point.add(products, fixed_point.truncated(_in_units(addend, last_place)))
    rounded = fixed_point.to_float(whole, last_place, *total_rounding(accumulator, result))
    # NVIDIA's cards give no negative zero.
    rounded = from_bits(jnp.where(to_bits(rounded) == SIGN, 0, to_bits(rounded)))
    return _unless_special(special + addend.significand, rounded)


def _two_stage_step(
    accumulator: Accumulator, result: FloatFormat, total: jax.Array, group: Pairs
) -> jax.Array:
    """Add the products, then add the total. All but the first alignment round down."""
    bits = accumulator.bits
    is_interleaved = accumulator.method == "interleaved"
    no_exponent = jnp.full_like(total, OF_ZERO, jnp.int32)
    products_top = _top_exponent(group, no_exponent)
    addend = split(total, result.min_exponent)
    special = addend.significand

    parts = []
    for part in _even_and_odd(group) if is_interleaved else [group]:
        part_top = _top_exponent(part, no_exponent) if is_interleaved else products_top
        whole, found = _aligned_sum(part, _overflowing_product, part_top - bits, _GUARD_BITS)
        whole = fixed_point.shifted_right(whole, products_top - part_top)
        parts.append(fixed_point.rounded_down(whole, _GUARD_BITS))
        special += found

    top = jnp.maximum(products_top, jnp.maximum(addend.exponent, result.min_exponent))
    products = functools.reduce(fixed_point.add, parts)
    products = fixed_point.shifted_right(products, top - products_top)
    aligned = jnp.floor(_in_units(addend, top - bits))
    if is_interleaved:
        aligned = jnp.where(addend.exponent < top - bits - 1, 0, aligned)
    whole = fixed_point.add(products, fixed_point.truncated(aligned * 2.0**_GUARD_BITS))

    # The normalized sum is cut to the width of the adder before it is rounded.
    last_place = top - bits - _GUARD_BITS
    length = jnp.maximum(fixed_point.bit_length(whole), result.min_exponent + 1 - last_place)
    whole = fixed_point.rounded_down(whole, length - bits - _GUARD_BITS)
    rounded = fixed_point.to_float(whole, last_place, *total_rounding(accumulator, result))
    return _unless_special(special, rounded)


def _pairwise_step(
    accumulator: Accumulator, result: FloatFormat, total: jax.Array, group: Pairs
) -> jax.Array:
    """Add the products in a tree of float32 sums, and then add the total."""
    a, b = (each.significand * power_of_two(each.exponent) for each in group)
    level = [_flushed(a[k] * b[k]) for k in range(accumulator.group)]
    while len(level) > 1:
        level = [_flushed(x + y) for x, y in zip(level[::2], level[1::2], strict=True)]
    return _flushed(total + level[0])


_STEPS = {
    "fused": _fused_step,
    "blockwise": _fused_step,
    "two_stage": _two_stage_step,
    "interleaved": _two_stage_step,
    "pairwise": _pairwise_step,
}


def _top_exponent(group: Pairs, least: jax.Array) -> jax.Array:
    return fold(lambda top, pair: jnp.maximum(top, _product(pair).exponent), least, group)


def _aligned_sum(
    group: Pairs, term: Callable[[Pairs], Factors], last_place: jax.Array, guard_bits: int = 0
) -> tuple[Fixed, jax.Array]:
    """Truncate each term at a last place, and add them, with zeros in the guard bits.

    The second result is not finite where a term was not, and is then the sum's value.
    """

    def step(sums: tuple[Fixed, jax.Array], pair: Pairs) -> tuple[Fixed, jax.Array]:
        whole, special = sums
        value = term(pair)
        aligned = jnp.trunc(_in_units(value, last_place)) * 2.0**guard_bits
        return fixed_point.add(whole, fixed_point.truncated(aligned)), special + value.significand

    zeros = jnp.zeros_like(last_place, jnp.float32)
    return fold(step, (fixed_point.truncated(zeros), zeros), group)


def _product(pair: Pairs) -> Factors:
    return times(*pair)


def _overflowing_product(pair: Pairs) -> Factors:
    """Multiply, and give infinity past float32's range."""
    significand, exponent = times(*pair)
    overflows = (exponent + (abs(significand) >= 2) > 127) & (significand != 0)
    return Factors(jnp.where(overflows, significand * jnp.inf, significand), exponent)


def _exact_sum(run: Pairs) -> Factors:
    """Add FP4 products that share their scales, and so an exponent, unless they are zero."""
    significands, exponents = times(*run)
    return Factors(significands.sum(0), exponents.max(0))


def _in_units(x: Factors, last_place: jax.Array) -> jax.Array:
    """Compute `x / 2**last_place`. A value far below 1 keeps only its sign."""
    return x.significand * power_of_two(jnp.maximum(x.exponent - last_place, -64))


def _unless_special(special: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(special), value, special)


def _flushed(x: jax.Array) -> jax.Array:
    """Turn subnormals into zeros of the same sign."""
    bits = to_bits(x)
    return from_bits(jnp.where(bits & INFINITY == 0, bits & SIGN, bits))


def _pairs(a: Factors, b: Factors) -> Pairs:
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0)[:, :, :, None], a)
    columns = jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0)[:, :, None, :], b)
    return rows, columns


def _in_runs(pairs: Pairs, length: int) -> Pairs:
    return jax.tree.map(lambda x: x.reshape(len(x) // length, length, *x.shape[1:]), pairs)


def _even_and_odd(pairs: Pairs) -> list[Pairs]:
    return [jax.tree.map(lambda x: x[::2], pairs), jax.tree.map(lambda x: x[1::2], pairs)]
