"""The two passes that cast a matrix along one or both axes, in XLA.

`maxima` finds what the scales need, and `encoded` rounds under the scales that were chosen.
`native_passes` gives the same bits on a CPU.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format, decode, encode, get_format, pack
from numfmt.formats.bits import INFINITY, MAGNITUDE, QUIET_NAN, from_bits, to_bits
from numfmt.formats.encoding import encode_with
from numfmt.formats.packing import pad_axis
from numfmt.formats.rounding import Rounding
from numfmt.formats.widening import widen
from numfmt.native.launch import in_one_piece
from numfmt.quant import platforms
from numfmt.quant.blocks import from_blocks, to_blocks
from numfmt.quant.division import divide
from numfmt.quant.report import limits
from numfmt.quant.scales import block_max
from numfmt.quant.scheme import Block
from numfmt.quant.sharding import is_sharded
from pallas_kernels.block_scaled import hadamard
from pallas_kernels.block_scaled.random import random_bits

Result = TypeVar("Result")


class Copy(NamedTuple):
    """How one quantized copy of a matrix `[M, N]` is made.

    Attributes:
      axis: the axis that its product contracts. 1 gives stored rows `[M, N]`, and 0 gives `[N, M]`.
      element: a signed float or integer format.
      block: the number of values along `axis` that share a factor, or 0 for the whole axis.
      rounding: how the elements are rounded.
      divides: whether values are divided by their factor, correctly rounded, or multiplied by it.
      points: the size of the Hadamard transform along `axis`, or 1 for none. Zeros first pad the
        axis to a multiple of it.
      signs: bit `i` negates value `i` of each group before the transform.
      rounds_rotation: whether the rotated values are rounded to the matrix's own type.
      marks_infinity: whether an infinite value gets the element's NaN, in place of its largest.
    """

    axis: int
    element: Format
    block: int
    rounding: Rounding
    divides: bool
    points: int = 1
    signs: int = 0
    rounds_rotation: bool = False
    marks_infinity: bool = False


def stored_rows(x: jax.Array, copy: Copy) -> jax.Array:
    """Return the float32 `[rows, length]` that a copy rounds: transposed, padded and rotated."""
    values = widen(x)
    if copy.points > 1:
        values = _rotated(values, copy)
    if copy.points > 1 and copy.rounds_rotation and x.dtype.itemsize < 4:
        # XLA may drop a conversion to a narrower type and back.
        fmt = get_format(x.dtype)
        values = decode(encode(values, fmt, saturate=False), fmt)
    return values if copy.axis == 1 else values.T


def maxima(x: jax.Array, copies: tuple[Copy, ...]) -> tuple[jax.Array, ...]:
    """Find the largest magnitude in each block of each copy, as float32 `[rows, blocks]`.

    A block that holds NaN gives NaN.
    """

    def of_copy(copy: Copy) -> jax.Array:
        magnitudes = to_bits(stored_rows(x, copy)) & MAGNITUDE
        return as_maximum(block_max(to_blocks(magnitudes, copy.block or "channel"))[..., 0])

    return tuple(of_copy(copy) for copy in copies)


def encoded(
    x: jax.Array,
    copies: tuple[Copy, ...],
    factors: Sequence[jax.Array],
    seeds: Sequence[jax.Array | None],
    origin: jax.Array | None = None,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Scale and round each copy. A scaled value that is NaN gets the code of a positive NaN.

    Args:
      x: a matrix of float32, bf16 or fp16.
      copies: one copy, or one along each axis.
      factors: for each copy, float32 that broadcasts to `[rows, blocks]`.
      seeds: for each copy, the seed of `random_bits` if its rounding is stochastic, or else None.
      origin: if `x` is a shard, four uint32 that place it: its first row and first column in the
        whole matrix, and that matrix's shape. The shard then gets the whole's random words.

    Returns:
      Each copy's packed codes, and float32 `[len(copies), 3]`. A row of that holds the amax of the
      rotated values, the number that were out of range once scaled (infinities included), and the
      number that were not zero and became zero.
    """
    data = []
    statistics = []
    for copy, factor, seed in zip(copies, factors, seeds, strict=True):
        values = stored_rows(x, copy)
        scaled = _scaled(values, factor, copy)
        random = None
        if copy.rounding == "stochastic":
            assert seed is not None
            random = random_bits(seed, _counters(values.shape, copy, origin))
        magnitudes = to_bits(values) & MAGNITUDE
        invalid = jnp.isnan(scaled)
        if copy.marks_infinity:
            invalid |= magnitudes == INFINITY
        codes = encode_with(
            jnp.where(invalid, jnp.nan, scaled), copy.element, copy.rounding, random
        )

        low, high = _float32_limits(copy.element)
        saturated = (scaled < low) | (scaled > high)
        flushed = _is_zero(codes, copy.element) & (magnitudes > 0) & ~invalid
        data.append(pack(codes, copy.element.bits) if copy.element.bits < 8 else codes)
        amax = as_maximum(to_bits(amax_of(values)))
        statistics.append(jnp.stack([amax, *_count_both(saturated, flushed)]))
    return tuple(data), jnp.stack(statistics)


def amax_of(x: jax.Array) -> jax.Array:
    """Return the largest magnitude in `x`, or NaN if `x` holds one."""
    bits = to_bits(widen(x)) & MAGNITUDE
    return from_bits(_by_runs(bits, lax.reduce_max, lambda runs: (runs & MAGNITUDE).max(initial=0)))


def as_maximum(magnitudes: jax.Array) -> jax.Array:
    """View bits as float32, with one NaN for all, since a sum's NaN may have either payload."""
    return from_bits(jnp.where(magnitudes > INFINITY, QUIET_NAN, magnitudes))


def _total(counts: jax.Array, most: int) -> jax.Array:
    """Add uint32 counts to a float32, rounding once where `most` bounds the sum under 2^32."""
    return counts.sum(dtype=jnp.uint32 if most < 2**32 else jnp.float32).astype(jnp.float32)


def first_counter(
    shape: tuple[int, ...], copy: Copy, origin: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return the counter of the first of a copy's stored values, and its step from row to row."""
    if origin is None:
        return jnp.uint32(0), jnp.uint32(shape[1])
    origin = jnp.asarray(origin, jnp.uint32)
    whole_length = (origin[2 + copy.axis] + (copy.points - 1)) // copy.points * copy.points
    return origin[1 - copy.axis] * whole_length + origin[copy.axis], whole_length


def _counters(shape: tuple[int, ...], copy: Copy, origin: jax.Array | None) -> jax.Array:
    """Number a copy's stored values by their positions in the whole matrix's copy."""
    first, step = first_counter(shape, copy, origin)
    row = lax.broadcasted_iota(jnp.uint32, shape, 0)
    column = lax.broadcasted_iota(jnp.uint32, shape, 1)
    return first + row * step + column


def _rotated(x: jax.Array, copy: Copy) -> jax.Array:
    """Pad and transform a float32 matrix along the copy's axis."""
    x = pad_axis(x, copy.points, copy.axis)
    rows, columns = x.shape
    if copy.axis == 0:
        groups = x.reshape(rows // copy.points, copy.points, columns)
    else:
        groups = x.reshape(rows, columns // copy.points, copy.points, 1)
    terms = hadamard.normalized(groups, copy.signs)
    # This choice keeps the compiler from fusing the product with a sum, which would not round it.
    terms = jnp.where(jnp.isnan(groups), jnp.nan, terms)
    return hadamard.butterflies(terms).reshape(x.shape)


def _scaled(values: jax.Array, factor: jax.Array, copy: Copy) -> jax.Array:
    """Divide or multiply stored rows by the factors of their blocks."""
    apply = divide if copy.divides else jnp.multiply
    factor = jnp.atleast_2d(jnp.asarray(factor, jnp.float32))
    if factor.shape[1] == 1:
        return apply(values, factor)
    block: Block = copy.block or "channel"
    return from_blocks(apply(to_blocks(values, block), factor[..., None]), block, values.shape)


def _float32_limits(element: Format) -> np.ndarray:
    """Return `limits` as float32, with infinity beyond them even in a format as wide as that."""
    largest = float(np.finfo(np.float32).max)
    return np.clip(limits(element), -largest, largest).astype(np.float32)


def _is_zero(codes: jax.Array, element: Format) -> jax.Array:
    """Mark the codes of zero, of either sign."""
    if not isinstance(element, FloatFormat):
        return codes == 0
    without_sign = codes & ((1 << (element.bits - 1)) - 1)
    return (without_sign == 0) & element.subnormals


def _count_both(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Count the true values of two masks in one pass, each in one half of a 32-bit word."""

    def totals(runs: jax.Array) -> list[jax.Array]:
        return [_total(half & 0xFFFF, first.size) for half in (runs >> 16, runs)]

    # A run is too short for its sum to carry from the low half into the high.
    words = first.astype(jnp.uint32) << 16 | second.astype(jnp.uint32)
    return _by_runs(words, lax.reduce_sum, totals)


def _by_runs(
    x: jax.Array, within: Callable[..., jax.Array], across: Callable[[jax.Array], Result]
) -> Result:
    """Reduce `x` with `across`.

    On a CPU, XLA fuses a reduction of at most 32 neighbours. So there, `within` first reduces each
    run of that length.
    """

    def staged(x: jax.Array) -> Result:
        run = math.gcd(x.shape[-1], 32)
        runs = x.reshape(*x.shape[:-1], x.shape[-1] // run, run)
        return across(lax.optimization_barrier(within(runs, (x.ndim,))))

    if x.ndim == 0 or is_sharded(x):  # reshaping a sharded axis could force a gather
        return across(x)
    return in_one_piece(functools.partial(platforms.on_platforms, cpu=staged, default=across), x)
