"""Scales that are found by trial: signed ones, those with offsets, and nested ones.

A block holds `element * step - offset`. Blocks are `[..., values]`, in float32.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import decode, encode
from numfmt.formats.rounding import Rounding
from numfmt.quant import qarray
from numfmt.quant.blocks import from_blocks, to_blocks
from numfmt.quant.division import divide
from numfmt.quant.elements import Grid, decode_elements, encode_elements
from numfmt.quant.qarray import QArray
from numfmt.quant.scale_codes import scale_dtype
from numfmt.quant.scheme import Scheme


class Terms(NamedTuple):
    """The step and the offset of each block. Offsets are zero in a scheme that has none."""

    step: Any
    offset: Any


def quantized(
    x: jax.Array,
    scheme: Scheme,
    order: tuple[int, ...],
    rounding: Rounding,
    random: jax.Array | None,
    random_bits: int | None,
) -> QArray:
    """Quantize `x` along its last axis, with the terms of least squared error for each block.

    Stochastic rounding takes `random` words, in blocks.
    """
    blocks = to_blocks(x, scheme.block)
    largest = jnp.abs(blocks).max(-1, keepdims=True)
    unit = 1 / jnp.clip(largest, 2.0**-120, 2.0**120)  # This keeps the squares within float32.
    outer = outer_terms(blocks, scheme)

    def attempt(
        best: tuple[Terms, jax.Array], ends: jax.Array
    ) -> tuple[tuple[Terms, jax.Array], None]:
        best_terms, least = best
        terms = trial(blocks, ends, outer, scheme)
        _, values = rounded(blocks, _for_each_value(terms), scheme)
        error = jnp.square((values - blocks) * unit).sum(-1)
        better = error < least
        step = jnp.where(better, terms.step, best_terms.step)
        offset = jnp.where(better, terms.offset, best_terms.offset)
        return (Terms(step, offset), jnp.fmin(error, least)), None

    candidates = ends_to_try(scheme)
    first = trial(blocks, jnp.asarray(candidates[0]), outer, scheme)
    start = first, jnp.full_like(first.step, jnp.inf)
    (terms, _), _ = lax.scan(attempt, start, jnp.asarray(candidates))
    codes, _ = rounded(blocks, _for_each_value(terms), scheme, rounding, random, random_bits)
    return assembled(from_blocks(codes, scheme.block, x.shape), terms, outer, scheme, order)


def _for_each_value(terms: Terms) -> Terms:
    return Terms(terms.step[..., None], terms.offset[..., None])


def ends_to_try(scheme: Scheme) -> np.ndarray:
    """List the candidates for a block's range, as pairs.

    With offsets, a pair holds the shares of the block's least and greatest value that the range
    covers. Without, it holds the share of its extreme, and the end of the range that this meets.
    """
    least = max(0.4, 1 - 1.8 / 1.5**scheme.element.bits)
    low, high = scheme.range
    if scheme.offsets:
        shares = np.linspace(1, least, 5)
        return np.array([(a, b) for a in shares for b in shares], np.float32)
    longer, shorter = (low, high) if -low > high else (high, low or high)
    pairs = [(share, longer) for share in (1, *np.linspace(least, 1.12, 13))]
    return np.array(pairs + [(share, shorter) for share in np.linspace(least, 1, 6)], np.float32)


def outer_terms(blocks: jax.Array, scheme: Scheme) -> Terms | None:
    """Choose the scales of each block's nested step and offset, before any trial."""
    inner = scheme.nested
    if inner is None:
        return None

    def shared(ideal: jax.Array) -> jax.Array:
        runs = to_blocks(jnp.abs(ideal), inner.block)
        top = divide(runs.max(-1, keepdims=True), inner.range[1])
        finite = jnp.isfinite(runs).all(-1, keepdims=True)
        stored = _stored_as(jnp.where(finite, top, jnp.nan), inner, "up")
        return from_blocks(jnp.broadcast_to(stored, runs.shape), inner.block, ideal.shape)

    step, offset = _ideal(blocks, jnp.asarray(ends_to_try(scheme)[0]), scheme)
    # XLA would take seconds to fold the maxima of constant zeros.
    return Terms(shared(step), shared(offset) if scheme.offsets else offset)


def trial(blocks: jax.Array, ends: jax.Array, outer: Terms | None, scheme: Scheme) -> Terms:
    """Compute the terms for one candidate of `ends_to_try`, rounded so that they can be stored."""
    ideal = _ideal(blocks, ends, scheme)
    if outer is None or scheme.nested is None:
        return Terms(*(_stored_as(each, scheme) for each in ideal))
    _, step = rounded(ideal.step, Terms(outer.step, 0), scheme.nested)
    _, offset = rounded(ideal.offset, Terms(outer.offset, 0), scheme.nested)
    return Terms(step, offset)


def rounded(
    x: jax.Array,
    terms: Terms,
    scheme: Scheme,
    rounding: Rounding = "nearest_even",
    random: jax.Array | None = None,
    random_bits: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Round `x` under these terms, whose step may be negative or zero. Return codes and values."""
    size = jnp.abs(terms.step)
    zero = scheme.implied_zero
    upright = jnp.where(size == 0, 0, (x + terms.offset) * jnp.sign(terms.step))
    grid = Grid(jnp.where(size == 0, 1, size), zero)
    codes = encode_elements(upright, grid, scheme, rounding, random, random_bits)
    return codes, decode_elements(codes, Grid(terms.step, zero), scheme) - terms.offset


def assembled(
    codes: jax.Array,
    terms: Terms,
    outer: Terms | None,
    scheme: Scheme,
    order: tuple[int, ...] = (-1,),
) -> QArray:
    """Make a tensor from unpacked codes, and from terms that `trial` gave."""
    inner = scheme.nested

    def stored(values: jax.Array, shared: jax.Array | None) -> jax.Array | QArray:
        if inner is None:
            return _in_its_type(values, scheme)
        assert shared is not None
        scale = _in_its_type(to_blocks(shared, inner.block)[..., 0], inner)
        inner_codes, _ = rounded(values, Terms(shared, 0), inner)
        q = qarray.assemble(inner_codes, scale, None, None, inner, (-1,))
        return dataclasses.replace(q, _offset=jnp.zeros_like(scale)) if inner.offsets else q

    scale, offset = map(stored, terms, outer or (None, None))
    q = qarray.assemble(codes, scale, None, None, scheme, order)
    return dataclasses.replace(q, _offset=offset) if scheme.offsets else q


def _ideal(blocks: jax.Array, ends: jax.Array, scheme: Scheme) -> Terms:
    """Compute the unrounded terms for one candidate. A block that is not finite gets a NaN step."""
    least = blocks.min(-1)
    greatest = blocks.max(-1)
    finite = jnp.isfinite(blocks).all(-1)
    if scheme.offsets:
        low, high = scheme.range
        least = jnp.minimum(least, 0) * ends[0]
        greatest = jnp.maximum(greatest, 0) * ends[1]
        step = greatest / (high - low) - least / (high - low)
        return Terms(jnp.where(finite, step, jnp.nan), jnp.where(finite, low * step - least, 0))
    step = jnp.where(-least > greatest, least, greatest) * (ends[0] / ends[1])
    if scheme.scale != "signed" or (scheme.nested and scheme.nested.range[0] >= 0):
        step = jnp.abs(step)
    return Terms(jnp.where(finite, step, jnp.nan), jnp.zeros_like(step))


def _stored_as(x: jax.Array, scheme: Scheme, rounding: Rounding = "nearest_even") -> jax.Array:
    """Round float32 values to those of the scheme's scale format."""
    assert scheme.scale_format is not None
    return decode(encode(x, scheme.scale_format, rounding), scheme.scale_format)


def _in_its_type(x: jax.Array, scheme: Scheme) -> jax.Array:
    """Convert float32 values to the dtype of the scheme's scales."""
    assert scheme.scale_format is not None
    return encode(x, scheme.scale_format).view(scale_dtype(scheme.scale_format))
