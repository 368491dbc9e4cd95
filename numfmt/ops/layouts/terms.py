"""The scales or the offsets of a matrix's blocks, as layouts hold them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.formats import IntFormat, TableFormat, decode
from numfmt.formats.decoding import codes_of
from numfmt.formats.registry import FP16
from numfmt.quant import QArray, Scheme
from numfmt.quant.decoding import unnested
from numfmt.quant.scale_codes import decode_scales
from numfmt.quant.storage import stored_codes


class Nested(NamedTuple):
    """Terms in two levels, as the K-quants have them.

    Attributes:
      multiples: int8, one for each block.
      units: the codes of fp16 numbers, one for each super-block.
    """

    multiples: jax.Array
    units: jax.Array


Terms = jax.Array | Nested  # An array holds codes in the scheme's scale format.


def stay_nested(scheme: Scheme) -> bool:
    """Say whether a scheme's terms are held as `Nested`. Other nested ones become float32."""
    inner = scheme.nested
    if inner is None or inner.offsets or inner.scale_format != FP16:
        return False
    element = inner.element
    is_whole = isinstance(element, IntFormat) or (
        isinstance(element, TableFormat) and all(value.is_integer() for value in element.by_code)
    )
    least, greatest = inner.range
    fits_a_byte = least >= (0 if scheme.offsets else -128) and greatest < 128
    return is_whole and fits_a_byte and int(inner.block).bit_count() == 1  # type: ignore[arg-type]


def nested_blocks(scheme: Scheme) -> int:
    """Count the blocks of a super-block, which is one unless the terms stay nested."""
    return int(scheme.nested.block) if stay_nested(scheme) else 1  # type: ignore[arg-type, union-attr]


def of(leaf: jax.Array | QArray, scheme: Scheme) -> Terms:
    """Convert the leaf that holds the scales, or the offsets, of a `QArray` in this scheme."""
    assert scheme.scale_format is not None
    if not stay_nested(scheme):
        return codes_of(unnested(leaf), scheme.scale_format)
    assert isinstance(leaf, QArray)
    multiples = decode(stored_codes(leaf), leaf.scheme.element) - leaf.scheme.implied_zero
    return Nested(multiples.astype(jnp.int8), codes_of(leaf._scale, FP16))


def decoded(terms: Terms, scheme: Scheme, axis: int = 1) -> jax.Array:
    """Decode to float32. The blocks of a column lie along `axis`."""
    assert scheme.scale_format is not None
    if not isinstance(terms, Nested):
        return decode_scales(terms, scheme.scale_format)
    units = decode(terms.units, FP16).repeat(nested_blocks(scheme), axis)
    blocks = terms.multiples.shape[axis]
    return terms.multiples.astype(jnp.float32) * jax.lax.slice_in_dim(units, 0, blocks, axis=axis)
