"""Four-over-six: each NVFP4 block takes the better of two scales, as in Transformer Engine."""

import functools

import jax
import jax.numpy as jnp

from numfmt.formats import decode, encode
from numfmt.formats.decoding import codes_of
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import E2M1, E4M3
from numfmt.quant.division import divide
from numfmt.training import scales
from numfmt.training.casts import Cast
from numfmt.training.scales import Scales

_BLOCK = 16


def chosen(rows: jax.Array, maxima: jax.Array, cast: Cast, amax: jax.Array) -> Scales:
    """Choose the scales of float32 `rows`, given their blocks' maxima. A tie maps the amax to 6."""
    assert cast.scheme is not None
    encoding = scales.encoding_scale(amax, cast)
    ideal = divide(maxima, E2M1.max) * encoding.reshape(-1, 1)
    to_six = scales.under_encoding_scale(ideal, encoding, cast.scheme)
    to_four = scales.under_encoding_scale(ideal * 1.5, encoding, cast.scheme)

    height = _BLOCK if cast.scheme.transposable else 1
    padded = pad_axis(pad_axis(rows, _BLOCK), height, 0)
    blocks = padded.reshape(len(maxima), height, maxima.shape[1], _BLOCK)
    is_four = _errors(blocks, to_four, cast, amax) < _errors(blocks, to_six, cast, amax)
    return Scales(
        stored=jnp.where(is_four, to_four.stored, to_six.stored),
        second_level=to_six.second_level,
        factors=jnp.where(is_four, to_four.factors, to_six.factors),
    )


def _errors(blocks: jax.Array, candidate: Scales, cast: Cast, amax: jax.Array) -> jax.Array:
    """Sum each block's errors. The order of every step is fixed, since near ties are common."""
    assert cast.four_over_six is not None
    factors = candidate.factors[:, None, :, None]
    scale = decode(codes_of(candidate.stored, E4M3), E4M3)[:, None, :, None]
    elements = decode(encode(blocks * factors, E2M1), E2M1)
    products = elements * scale * amax.reshape(-1, 1, 1, 1)
    errors = jnp.abs(divide(products, scales.largest_product(cast)) - blocks)
    if cast.four_over_six.error == "mse":
        # The select stops a fused multiply-add, which would skip a rounding.
        errors = jnp.where(errors == errors, errors * errors, jnp.nan)
    by_row = functools.reduce(jnp.add, jnp.unstack(errors, axis=-1))
    while by_row.shape[1] > 1:
        upper, lower = jnp.split(by_row, 2, axis=1)
        by_row = upper + lower
    return by_row[:, 0]
