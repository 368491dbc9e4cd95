"""Accumulators on the CPU kernel, which follows `reference` bit for bit."""

import math
from collections.abc import Sequence
from typing import get_args

import jax
from jax import lax

from numfmt.emulation.accumulators import (
    ROUNDINGS,
    Accumulator,
    Method,
    is_ordinary,
    total_rounding,
)
from numfmt.emulation.factors import Factors
from numfmt.emulation.inputs import Input
from numfmt.formats import FloatFormat, Format
from numfmt.formats.rounding import Rounding
from numfmt.native import library

# The kernel numbers methods and roundings as `Method` and `ROUNDINGS` list them.
_METHODS = (*get_args(Method), "plain")
_WIDEST_VECTOR = 16


def why_not(accumulator: Accumulator | Format, rounding: Rounding) -> str | None:
    """Say why the kernel does not take this sum, built or not, or return None if it does."""
    if isinstance(accumulator, Accumulator):
        return None
    if rounding not in ROUNDINGS:
        return f"the kernel rounds by {', '.join(ROUNDINGS)}"
    return None if is_ordinary(accumulator) else f"the kernel does not sum in {accumulator.name}"


def plain_settings(fmt: FloatFormat, rounding: Rounding) -> list[int | float]:
    """List the `Settings` of csrc/accumulators.h for a plain sum."""
    return [_METHODS.index("plain"), 1, 0, 0, 0, 0, *_rounding_settings(fmt, rounding)]


def grouped_settings(
    accumulator: Accumulator, result: FloatFormat, inputs: Sequence[Input]
) -> list[int | float]:
    """List the `Settings` of csrc/accumulators.h for an `Accumulator`."""
    # Each significand is under 2, and so is that of a scale that is no power of two.
    whole_bits = 2 + sum(bool(each.scale and each.scale.mantissa_bits) for each in inputs)
    return [
        _METHODS.index(accumulator.method),
        accumulator.group,
        accumulator.bits,
        whole_bits,
        accumulator.promote or 0,
        accumulator.underflow,
        *_rounding_settings(*total_rounding(accumulator, result)),
    ]


def sums(a: Factors, b: Factors, c: jax.Array, settings: list[int | float]) -> jax.Array:
    """Add the products of `[batch, M, K]` and `[batch, K, N]` to `c`."""

    @jax.custom_batching.custom_vmap
    def run(a: Factors, b: Factors, c: jax.Array) -> jax.Array:
        _, rows, columns = c.shape
        if columns < min(rows, _WIDEST_VECTOR):  # The kernel's vectors run along the columns.
            return run(*jax.tree.map(lambda x: x.mT, (b, a, c))).mT
        result = jax.ShapeDtypeStruct(c.shape, c.dtype)
        return library.call("accumulate", result, [*a, *b, c], settings)

    @run.def_vmap
    def _(size: int, batched: list, a: Factors, b: Factors, c: jax.Array) -> tuple[jax.Array, bool]:
        def mapped(x: jax.Array, is_batched: bool) -> jax.Array:
            return x if is_batched else lax.broadcast(x, (size,))

        a, c = jax.tree.map(mapped, (a, c), (batched[0], batched[2]))
        if not any(batched[1]) and c.shape[1] == 1:  # One `b` serves all, so the map adds rows.
            a, rows = jax.tree.map(lambda x: lax.collapse(x, 0, 3)[None], (a, c))
            return run(a, b, rows).reshape(c.shape), True
        b = jax.tree.map(mapped, b, batched[1])
        stacks = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (a, b, c))
        return run(*stacks).reshape(c.shape), True

    return run(a, b, c)


def _rounding_settings(fmt: FloatFormat, rounding: Rounding) -> list[int | float]:
    overflow = {"ieee": math.inf, "fn": math.nan}.get(fmt.specials, fmt.max)
    return [ROUNDINGS.index(rounding), fmt.mantissa_bits, fmt.min_exponent, fmt.max, overflow]
