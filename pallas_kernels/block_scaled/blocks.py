"""The cast of one block by one thread. Floats come and go as their uint32 bits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.block_scaled import hadamard, instructions
from pallas_kernels.block_scaled.config import Rule
from pallas_kernels.block_scaled.instructions import (
    INFINITY,
    MAGNITUDE,
    as_bits,
    as_float,
    quotients,
    shifted_in,
)

_E4M3 = jnp.finfo(jnp.float8_e4m3fn)


class Scaling(NamedTuple):
    """What a copy's scales depend on, beside each block's largest magnitude.

    Attributes:
      tensor: the tensor scale; or for `"reciprocal"` scales, its reciprocal.
      least: the least code of a scale.
      greatest: the greatest one.
    """

    tensor: jax.Array
    least: jax.Array
    greatest: jax.Array


class Block(NamedTuple):
    """A block's packed codes, the code of its scale, and how many values saturated and flushed."""

    words: jax.Array
    scale: jax.Array
    saturated: jax.Array
    flushed: jax.Array


def rotated(bits: jax.Array, rule: Rule) -> jax.Array:
    """Apply a rule's Hadamard transform, if it has one, to each group in a vector."""
    if rule.points == 1:
        return bits
    groups = as_float(bits).reshape(-1, rule.points, 1)
    bits = as_bits(hadamard.rotated(groups, rule.signs)).reshape(-1)
    if not rule.rounds_rotation:
        return bits
    nearest = bits + 0x7FFF + (bits >> 16 & 1) & np.uint32(0xFFFF_0000)
    return jnp.where(bits & MAGNITUDE > INFINITY, bits, nearest)


def cast(
    bits: jax.Array,
    extent: jax.Array,
    rule: Rule,
    scaling: Scaling,
    draw: Callable[[], jax.Array],
    converts_fp4: bool,
) -> Block:
    """Cast a block whose largest magnitude is `extent`.

    A block that is not finite has NaN for its scale, and counts nothing. `draw` gives a random
    word for each value. `converts_fp4` says whether the GPU has Blackwell's conversion.
    """
    scaled = {"e8m0": _under_e8m0, "e4m3": _under_e4m3, "reciprocal": _times_reciprocal}
    steps, code = scaled[rule.scales](bits, extent, rule, scaling)
    if rule.stochastic:  # Words that were drawn before the division's branch would cost more.
        words = _stochastic(steps, rule, draw())
    elif rule.width == 4 and not converts_fp4:
        words = _nearest_e2m1(steps)
    else:
        words = instructions.CONVERTERS[jnp.dtype(rule.element)](steps)

    info = jnp.finfo(rule.element)
    limit = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)  # half a step beyond
    saturated = (as_bits(limit - jnp.abs(as_float(steps))) >> 31).sum()
    flushed = instructions.count_nonzero(bits) - _count_nonzero_codes(words, rule.width)
    finite = extent < INFINITY
    nan = 0xFF if rule.scales == "e8m0" else 0x7F
    counts = (jnp.where(finite, count, 0) for count in (saturated, flushed))
    return Block(words, jnp.where(finite, code, nan), *counts)


def _under_e8m0(bits: jax.Array, extent: jax.Array, rule: Rule, _: Scaling) -> Sequence[jax.Array]:
    """Return the values in units of their scale, and its code."""
    info = jnp.finfo(rule.element)
    top = _constant(info.max)
    if rule.ceil:  # This is the exponent of `extent / top`, rounded up.
        code = jnp.maximum(extent + (0x7F_FFFF + (127 << 23)), top) - top >> 23
    else:
        code = jnp.maximum(extent >> 23, info.maxexp - 1) - (info.maxexp - 1)
    code = jnp.minimum(code, 254 - info.maxexp + 1)  # or the largest element would overflow
    return as_bits(as_float(bits) * as_float(254 - code << 23)), code


def _under_e4m3(
    bits: jax.Array, extent: jax.Array, rule: Rule, scaling: Scaling
) -> Sequence[jax.Array]:
    tensor = as_float(scaling.tensor)
    top = float(jnp.finfo(rule.element).max)
    ideal = quotients(extent[None], as_bits(top * tensor))[0]
    code = _e4m3_code(jnp.where(extent == 0, _constant(1), ideal), rule)
    code = jnp.minimum(jnp.maximum(code, scaling.least), scaling.greatest)
    return quotients(bits, as_bits(_e4m3_value(code) * tensor)), code


def _times_reciprocal(
    bits: jax.Array, extent: jax.Array, rule: Rule, scaling: Scaling
) -> Sequence[jax.Array]:
    encoding = as_float(scaling.tensor)
    share = np.float32(1) / np.float32(jnp.finfo(rule.element).max)
    code = _e4m3_code(as_bits(as_float(extent) * (encoding * share)), rule)
    # The interpreter's XLA would merge the two divisions, but for the `min`.
    tensor = as_float(jnp.minimum(as_bits(1 / encoding), INFINITY))
    step = _e4m3_value(code) * tensor
    factor = jnp.minimum(as_bits(1 / step), INFINITY - 1)
    factor = jnp.where(as_bits(step) == 0, 0, factor)
    return as_bits(as_float(bits) * as_float(factor)), code


def _e4m3_code(ideal: jax.Array, rule: Rule) -> jax.Array:
    size = jnp.minimum(ideal, _constant(_E4M3.max))
    if rule.ceil:
        exponent = jnp.clip(size >> 23, 1, _E4M3.minexp + 127)
        significand = size - (exponent - 1 << 23)
        shift = jnp.minimum(150 - _E4M3.nmant + _E4M3.minexp - exponent, 31)
        return significand + (jnp.uint32(1) << shift) - 1 >> shift
    lowest, spare = _E4M3.minexp + 127 << 23, 23 - _E4M3.nmant
    binade = jnp.maximum(size & INFINITY, lowest)
    magic = binade + (spare << 23)  # Its last place is the format's, so the sum rounds.
    return as_bits(as_float(size) + as_float(magic)) - magic + (binade - lowest >> spare)


def _e4m3_value(code: jax.Array) -> jax.Array:
    subnormal = as_float((code << 20) + (121 << 23)) - 2.0**-6
    return jnp.where(code < 8, subnormal, as_float((code << 20) + (120 << 23)))


def _stochastic(steps: jax.Array, rule: Rule, random: jax.Array) -> jax.Array:
    """Round up with the chance that the dropped bits give, and pack the codes.

    At most 31 bits are dropped. Values are first scaled so that float32's least normal binade is
    the one that drops so many, and its subnormals then lose any further bits by themselves.
    """
    info = jnp.finfo(rule.element)
    power = _constant(2.0 ** (info.nmant - info.minexp - 118))
    size = instructions.scaled_down(_clipped(steps, info.max), jnp.uint32(power))
    kept = jnp.clip(size >> 23, 1, info.nmant + 9)  # of a word's 32 bits
    significand = size - (kept << 23) + (1 << 23)
    total = significand + (random & np.uint32(0xFFFF_FFFF) >> kept)
    codes = shifted_in(jnp.uint32(0), total, kept)
    signs = _shifted_into_words([(steps, rule.width)])
    return instructions.packed(codes, rule.width) | signs & _sign_bits(rule.width)


def _nearest_e2m1(steps: jax.Array) -> jax.Array:
    """Round and pack in seven instructions a value, on a GPU that has no conversion."""
    size = _clipped(steps, 6)
    binade = jnp.maximum(size & INFINITY, _constant(1))
    # The sum's last place is the format's, so its lowest bits count steps within the binade.
    total = instructions.exact_multiply_add(binade, jnp.uint32(_constant(2**22)), size)
    # Twice the exponent, plus that count, is the code plus 2. The product puts it on top.
    codes = total * (2**29 + 2**7) + np.uint32(6 << 29)
    return _shifted_into_words([(steps, 1), (codes, 3)])


def _clipped(steps: jax.Array, largest: Any) -> jax.Array:
    return as_bits(jnp.minimum(jnp.abs(as_float(steps)), float(largest)))


def _shifted_into_words(fields: Sequence[tuple[jax.Array, int]]) -> jax.Array:
    """Pack codes, each of which is the highest `count` bits of some vectors, one after another."""
    in_a_word = 32 // sum(count for _, count in fields)
    words = jnp.zeros(len(fields[0][0]) // in_a_word, jnp.uint32)
    for index in reversed(range(in_a_word)):
        for source, count in fields:
            words = shifted_in(words, source.reshape(-1, in_a_word)[:, index], jnp.uint32(count))
    return words


def _count_nonzero_codes(words: jax.Array, width: int) -> jax.Array:
    signs = _sign_bits(width)
    # Any magnitude but zero carries into its sign's place.
    return jax.lax.population_count((words & ~signs) + ~signs & signs).sum()


def _sign_bits(width: int) -> np.uint32:
    return np.uint32(sum(1 << place for place in range(width - 1, 32, width)))


def _constant(value: Any) -> np.uint32:
    return np.float32(value).view(np.uint32)
