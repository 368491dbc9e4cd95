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
from numfmt.formats.registry import native_dtype
from numfmt.formats.rounding import Rounding
from numfmt.quant import qarray
from numfmt.quant.blocks import from_blocks, to_blocks
from numfmt.quant.division import divide
from numfmt.quant.elements import Grid, decode_elements, encode_elements
from numfmt.quant.qarray import QArray
from numfmt.quant.scheme import Scheme


class Terms(NamedTuple):
    """One of each for a block. Without offsets in the scheme, those are zero."""

    step: Any
    offset: Any


def quantized(x: jax.Array, scheme: Scheme, order: tuple, rounding: Rounding, key: Any) -> QArray:
    blocks = to_blocks(x, scheme.block)
    unit = 1 / jnp.clip(jnp.abs(blocks).max(-1, keepdims=True), 2.0**-120, 2.0**120)
    outer = outer_terms(blocks, scheme)

    def attempt(best: tuple[Terms, jax.Array], ends: jax.Array) -> tuple[tuple, None]:
        terms = trial(blocks, ends, outer, scheme)
        values = rounded(blocks, Terms(*(t[..., None] for t in terms)), scheme)[1]
        error = jnp.square((values - blocks) * unit).sum(-1)
        better = error < best[1]
        return (
            Terms(*map(jnp.where, [better] * 2, terms, best[0])),
            jnp.fmin(error, best[1]),
        ), None

    first = trial(blocks, jnp.asarray(ends_to_try(scheme)[0]), outer, scheme)
    start = first, jnp.full_like(first.step, jnp.inf)
    (terms, _), _ = lax.scan(attempt, start, jnp.asarray(ends_to_try(scheme)))
    codes = rounded(blocks, Terms(*(t[..., None] for t in terms)), scheme, rounding, key)[0]
    return assembled(from_blocks(codes, scheme.block, x.shape), terms, outer, scheme, order)


def ends_to_try(scheme: Scheme) -> np.ndarray:
    """With offsets, the shares of a block's least and greatest value that the range covers.
    Without, the share of its extreme, and the end of the range that it is mapped to."""
    least, (low, high) = max(0.4, 1 - 1.8 / 1.5**scheme.element.bits), scheme.range
    if scheme.offsets:
        shares = np.linspace(1, least, 5)
        return np.array([(a, b) for a in shares for b in shares], np.float32)
    longer, shorter = (low, high) if -low > high else (high, low or high)
    pairs = [(share, longer) for share in (1, *np.linspace(least, 1.12, 13))]
    return np.array(pairs + [(share, shorter) for share in np.linspace(least, 1, 6)], np.float32)


def outer_terms(blocks: jax.Array, scheme: Scheme) -> Terms | None:
    """For each block, the scales of its nested step and offset. They are fixed before any trial."""
    if (inner := scheme.nested) is None:
        return None

    def shared(ideal: jax.Array) -> jax.Array:
        runs = to_blocks(jnp.abs(ideal), inner.block)
        top = divide(runs.max(-1, keepdims=True), inner.range[1])
        stored = _stored_as(
            jnp.where(jnp.isfinite(runs).all(-1, keepdims=True), top, jnp.nan), inner, "up"
        )
        return from_blocks(jnp.broadcast_to(stored, runs.shape), inner.block, ideal.shape)

    step, offset = _ideal(blocks, jnp.asarray(ends_to_try(scheme)[0]), scheme)
    # XLA would take seconds to fold the maxima of constant zeros.
    return Terms(shared(step), shared(offset) if scheme.offsets else offset)


def trial(blocks: jax.Array, ends: jax.Array, outer: Terms | None, scheme: Scheme) -> Terms:
    """Terms that can be stored."""
    ideal = _ideal(blocks, ends, scheme)
    if outer is None or scheme.nested is None:
        return Terms(*(_stored_as(each, scheme) for each in ideal))
    return Terms(
        *(rounded(a, Terms(b, 0), scheme.nested)[1] for a, b in zip(ideal, outer, strict=True))
    )


def rounded(
    x: jax.Array, terms: Terms, scheme: Scheme, rounding: Rounding = "nearest_even", key: Any = None
) -> tuple[jax.Array, jax.Array]:
    """Codes, and their values."""
    size, zero = jnp.abs(terms.step), scheme.implied_zero
    upright = jnp.where(size == 0, 0, (x + terms.offset) * jnp.sign(terms.step))
    codes = encode_elements(
        upright, Grid(jnp.where(size == 0, 1, size), zero), scheme, rounding, key
    )
    return codes, decode_elements(codes, Grid(terms.step, zero), scheme) - terms.offset


def assembled(
    codes: jax.Array, terms: Terms, outer: Terms | None, scheme: Scheme, order: tuple = (-1,)
) -> QArray:
    def stored(values: jax.Array, shared: Any) -> Any:
        if (inner := scheme.nested) is None:
            return _in_its_type(values, scheme)
        scale = _in_its_type(to_blocks(shared, inner.block)[..., 0], inner)
        q = qarray.assemble(
            rounded(values, Terms(shared, 0), inner)[0], scale, None, None, inner, (-1,)
        )
        return dataclasses.replace(q, _offset=jnp.zeros_like(scale)) if inner.offsets else q

    scale, offset = map(stored, terms, outer or (None, None))
    q = qarray.assemble(codes, scale, None, None, scheme, order)
    return dataclasses.replace(q, _offset=offset) if scheme.offsets else q


def _ideal(blocks: jax.Array, ends: jax.Array, scheme: Scheme) -> Terms:
    """NaN for a block that is not finite."""
    least, greatest, finite = blocks.min(-1), blocks.max(-1), jnp.isfinite(blocks).all(-1)
    if scheme.offsets:
        low, high = scheme.range
        least, greatest = jnp.minimum(least, 0) * ends[0], jnp.maximum(greatest, 0) * ends[1]
        step = greatest / (high - low) - least / (high - low)
        return Terms(jnp.where(finite, step, jnp.nan), jnp.where(finite, low * step - least, 0))
    step = jnp.where(-least > greatest, least, greatest) * (ends[0] / ends[1])
    if scheme.scale != "signed" or (scheme.nested and scheme.nested.range[0] >= 0):
        step = jnp.abs(step)
    return Terms(jnp.where(finite, step, jnp.nan), jnp.zeros_like(step))


def _stored_as(x: jax.Array, scheme: Scheme, rounding: Rounding = "nearest_even") -> jax.Array:
    assert scheme.scale_format is not None
    return decode(encode(x, scheme.scale_format, rounding), scheme.scale_format)


def _in_its_type(x: jax.Array, scheme: Scheme) -> jax.Array:
    assert scheme.scale_format is not None
    return encode(x, scheme.scale_format).view(native_dtype(scheme.scale_format))
