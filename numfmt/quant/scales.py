"""The rules that choose scales and zero points. Blocks are `[..., values]`, in float32."""

import dataclasses
import math
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format, TableFormat, decode
from numfmt.formats.bits import INFINITY, MAGNITUDE, SIGN, from_bits, to_bits
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import E8M0
from numfmt.formats.rounding import Rounding
from numfmt.quant.division import divide
from numfmt.quant.elements import (
    SAFELY_FINITE,
    SMALLEST_NORMAL,
    Grid,
    decode_elements,
    encode_elements,
)
from numfmt.quant.scale_codes import decode_scales, encode_scales, largest_scale
from numfmt.quant.scheme import Scheme

_REFITS = 2


class Scales(NamedTuple):
    """Scale codes and zero points, both `[..., 1]`, and the tensor scale."""

    codes: jax.Array
    zero: jax.Array | int
    tensor: jax.Array | None

    def grid(self, scheme: Scheme) -> Grid:
        """Decode the scales to the step and the zero point of each block."""
        step = decode_scales(self.codes, _scale_format(scheme))
        return Grid(step if self.tensor is None else step * self.tensor, self.zero)


def choose_scales(
    blocks: jax.Array,
    scheme: Scheme,
    amax: jax.Array | None = None,
    given: jax.Array | None = None,
    importance: jax.Array | None = None,
) -> Scales:
    """Apply the scheme's rule. A block that holds NaN or infinity gets a NaN scale.

    `amax` may stand for a larger tensor's in setting the tensor scale. `given` is that scale
    itself, or the only scale of a scheme that has one level. A search weights each value's squared
    error by `importance`.
    """
    fmt = _scale_format(scheme)
    bits = to_bits(blocks)
    largest = block_max(bits & MAGNITUDE)
    finite = largest < INFINITY
    if scheme.symmetric:
        below = None
        extent = from_bits(largest)
    else:  # halved, so that the sum cannot overflow
        below = _below_zero(bits)
        above = from_bits(block_max(jnp.where(bits >= SIGN, 0, bits)))
        extent = above / 2 + below / 2
    extent = jnp.where(finite, extent, 0)
    top = levels(scheme)

    tensor = given if scheme.two_level else None
    if scheme.two_level and given is None:
        tensor = tensor_scale(extent if amax is None else jnp.maximum(extent, amax), scheme)
    ideal = divide(extent, top if tensor is None else top * tensor)
    if fmt == E8M0 and scheme.scale != "ceil":
        exponent = (to_bits(extent) >> 23).astype(jnp.int32) - math.floor(math.log2(top))
        ideal = decode(jnp.clip(exponent, 0, 254), E8M0)
    elif fmt == E8M0:  # the quotient may have flushed, or rounded down to a power of two
        ideal = jnp.where(extent > top * 2.0**-127, jnp.maximum(ideal, SMALLEST_NORMAL), 0)
    elif has_zero(scheme.element):  # any other needs its least scale to come near zero
        ideal = jnp.where(to_bits(extent) == 0, 1, ideal)
    if given is not None and not scheme.two_level:
        ideal = jnp.broadcast_to(given, ideal.shape)
    codes = _storable(ideal, tensor, scheme, "up" if scheme.scale == "ceil" else "nearest_even")
    scales = _with_zero_point(Scales(codes, scheme.implied_zero, tensor), below, scheme)
    if scheme.scale == "search":
        scales = _search(blocks, scales, below, extent, scheme, importance)
    nan = encode_scales(np.float32(np.nan), fmt)
    return lax.optimization_barrier(scales._replace(codes=jnp.where(finite, scales.codes, nan)))


def scale_trials(blocks: jax.Array, scheme: Scheme, tensor: jax.Array | None) -> Scales:
    """Stack, along a new first axis, the scales that a search would start from and then try."""
    rule = "absmax" if scheme.scale == "search" else scheme.scale
    start = choose_scales(blocks, dataclasses.replace(scheme, scale=rule), given=tensor)
    below = None if scheme.symmetric else _below_zero(to_bits(blocks))
    codes, zeros = jax.vmap(lambda move: _moved(start, move, below, scheme)[:2])(_moves(scheme))

    def joined(first: jax.Array | int, others: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.asarray(first, others.dtype)[None], others])

    zero = start.zero if below is None else joined(start.zero, jnp.asarray(zeros))
    return Scales(joined(start.codes, codes), zero, tensor)


def tensor_scale_for(x: jax.Array, scheme: Scheme) -> jax.Array | None:
    """Choose the tensor scale as `quantize` would, for blocks that get their scales one by one."""
    if not scheme.two_level:
        return None
    return _tensor_scale(jnp.where(jnp.isfinite(x), jnp.abs(x), 0), scheme.range[1], scheme)


def levels(scheme: Scheme) -> float:
    """Count the steps that a block's largest magnitude, or half its span, is mapped to."""
    element = scheme.element
    return scheme.range[1] if scheme.symmetric else (element.max - element.min) / 2


def tensor_scale(extent: jax.Array, scheme: Scheme) -> jax.Array:
    """Choose the tensor scale of a two-level scheme, given the extents of its blocks."""
    return _tensor_scale(extent, levels(scheme), scheme)


def has_zero(fmt: Format) -> bool:
    """Say whether zero is a value of the format."""
    if isinstance(fmt, TableFormat):
        return 0 in fmt.values
    return not isinstance(fmt, FloatFormat) or fmt.subnormals


def _below_zero(bits: jax.Array) -> jax.Array:
    """Find the magnitude of each block's most negative value, or zero if it has none."""
    return from_bits(block_max(jnp.where(bits >= SIGN, bits & MAGNITUDE, 0)))


def _moved(start: Scales, move: jax.Array, below: jax.Array | None, scheme: Scheme) -> Scales:
    """Apply one of `_moves` to the scales, and fit the zero points to the result."""
    fmt = _scale_format(scheme)
    first = decode_scales(start.codes, fmt)
    if _is_coarse(fmt):
        scale = decode(jnp.clip(start.codes.astype(jnp.int32) + move, 0, fmt.max_code), fmt)
    else:
        scale = first * move
    trial = start._replace(codes=_storable(scale, start.tensor, scheme))
    return _with_zero_point(trial, None if below is None else below * divide(scale, first), scheme)


def _is_coarse(fmt: Format) -> TypeGuard[FloatFormat]:
    """Say whether a format has so few scales in each binade that a search can try them all."""
    return isinstance(fmt, FloatFormat) and fmt.mantissa_bits <= 3


def _scale_format(scheme: Scheme) -> Format:
    assert scheme.scale_format is not None
    return scheme.scale_format


def block_max(magnitudes: jax.Array) -> jax.Array:
    """Take each block's maximum of float bits, among which NaN sorts highest."""
    # XLA on CPU fuses an integer maximum of up to 32 values, and is ten times slower otherwise.
    # The mask keeps it from merging the stages again.
    while magnitudes.shape[-1] > 32:
        padded = pad_axis(magnitudes, 32)
        runs = padded.reshape(*padded.shape[:-1], padded.shape[-1] // 32, 32)
        magnitudes = lax.optimization_barrier(runs.max(-1)) & MAGNITUDE
    return lax.optimization_barrier(magnitudes.max(-1, keepdims=True, initial=0))


def _tensor_scale(extent: jax.Array, levels: float, scheme: Scheme) -> jax.Array:
    # A search also tries larger scales. Halving keeps every absmax scale among those storable.
    top = largest_scale(_scale_format(scheme)) / (2 if scheme.scale == "search" else 1)
    largest = from_bits(to_bits(extent).max(initial=0))
    least = SMALLEST_NORMAL * (1 if levels >= 1 else 2 / levels)  # times `levels`, it stays normal
    if top < 1:  # and so it does times the largest scale
        least *= 2 / top
    scale = jnp.maximum(divide(largest, levels * top), least)
    # With few or small block scales, even the least of them could take an element past float32.
    least_reach = max(_widest(scheme) * _scale_format(scheme).smallest, 1)
    if levels * top >= 2 * least_reach:
        return scale
    return jnp.minimum(scale, SAFELY_FINITE / least_reach * (1 - 2.0**-22))


def _widest(scheme: Scheme) -> float:
    """Return the greatest factor by which a scale is multiplied."""
    # An E8M0 scale is applied as its reciprocal, which must not be subnormal.
    return max(-scheme.range[0], scheme.range[1], 2.0 if scheme.scale_format == E8M0 else 1.0)


def _storable(
    scale: jax.Array, tensor: jax.Array | None, scheme: Scheme, rounding: Rounding = "nearest_even"
) -> jax.Array:
    """Encode scales, within the range that `storable_codes` allows."""
    codes = encode_scales(scale, _scale_format(scheme), rounding)
    return jnp.clip(codes, *storable_codes(tensor, scheme))


def storable_codes(tensor: jax.Array | None, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Find the least and greatest scale with which no step flushes and no value overflows."""
    fmt = _scale_format(scheme)
    ceiling = jnp.float32(SAFELY_FINITE / _widest(scheme))
    floor = jnp.float32(fmt.smallest if fmt == E8M0 else max(fmt.smallest, SMALLEST_NORMAL))
    if tensor is not None:
        floor = jnp.maximum(floor, SMALLEST_NORMAL / from_bits(to_bits(tensor) & INFINITY))
        ceiling /= jnp.maximum(tensor, 1)
    return encode_scales(floor, fmt, "up"), encode_scales(ceiling, fmt, "down")


def _with_zero_point(scales: Scales, below: jax.Array | None, scheme: Scheme) -> Scales:
    """Put the zero point where the block's least value, `-below`, meets the least element."""
    if below is None:
        return scales
    low = scheme.element.min
    high = scheme.element.max
    zero = low + jnp.round(divide(below, scales.grid(scheme).step))
    return scales._replace(zero=jnp.clip(jnp.nan_to_num(zero), low, high))


def _search(
    blocks: jax.Array,
    start: Scales,
    below: jax.Array | None,
    extent: jax.Array,
    scheme: Scheme,
    importance: jax.Array | None,
) -> Scales:
    """Try scales around `start`, and keep each block's best. None ends worse than it began."""
    fmt = _scale_format(scheme)
    unit = 1 / jnp.clip(extent, 2.0**-120, 2.0**120)  # keeps the squares within float32

    def rounded(scales: Scales) -> jax.Array:
        grid = scales.grid(scheme)
        return decode_elements(encode_elements(blocks, grid, scheme), grid, scheme) * unit

    def total(x: jax.Array) -> jax.Array:
        weighted = x if importance is None else x * importance
        return lax.optimization_barrier(weighted).sum(-1, keepdims=True)

    def error(scales: Scales) -> jax.Array:
        return total(jnp.square(rounded(scales) - blocks * unit))

    def attempt(best: tuple[Scales, jax.Array], trial: Scales) -> tuple[Scales, jax.Array]:
        scales, least = best
        loss = error(trial)
        codes = jnp.where(loss < least, trial.codes, scales.codes)
        zero = scales.zero if below is None else jnp.where(loss < least, trial.zero, scales.zero)
        return Scales(codes, zero, scales.tensor), jnp.fmin(loss, least)

    def neighbour(best: tuple[Scales, jax.Array], move: jax.Array) -> tuple[tuple, None]:
        return attempt(best, _moved(start, move, below, scheme)), None

    def refit(_: int, best: tuple[Scales, jax.Array]) -> tuple[Scales, jax.Array]:
        """Try the least-squares scale for the elements chosen so far."""
        values = rounded(best[0])
        ratio = jnp.nan_to_num(total(values * (blocks * unit)) / total(values * values), nan=1)
        codes = _storable(decode_scales(best[0].codes, fmt) * ratio, start.tensor, scheme)
        return attempt(best, best[0]._replace(codes=codes))

    best, _ = lax.scan(neighbour, (start, error(start)), jnp.asarray(_moves(scheme)))
    if not _is_coarse(fmt):
        best = lax.fori_loop(0, _REFITS, refit, best)
    return best[0]


def _moves(scheme: Scheme) -> np.ndarray:
    """List a search's moves: steps between codes for a coarse scale type, factors for a fine one.

    Float elements gain nothing past twice the absmax scale, as their grid then repeats.
    """
    fmt = _scale_format(scheme)
    element = scheme.element
    if _is_coarse(fmt):
        octave = 2**fmt.mantissa_bits
        steps = range(-max(1, octave * 3 // 4), octave + 1)
        return np.array([step for step in steps if step], np.int32)
    if isinstance(element, FloatFormat):
        return np.geomspace(1 - 0.5 ** (element.mantissa_bits + 1), 1.95, 20, dtype=np.float32)
    return np.linspace(max(0.3, 1 - 1.8 / 1.45**element.bits), 1.06, 20, dtype=np.float32)
