"""A cast's scales, from the amaxes of its blocks.

Amaxes and scales are `[rows, blocks]`, for a copy that is stored with its contracted axis last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import Format
from numfmt.formats.bits import INFINITY, from_bits, to_bits
from numfmt.formats.registry import E8M0
from numfmt.quant import Scheme
from numfmt.quant.division import divide
from numfmt.quant.elements import in_steps
from numfmt.quant.scale_codes import decode_scales, encode_scales, largest_scale, scale_dtype
from numfmt.quant.scales import choose_scales, tensor_scale
from numfmt.training.casts import Cast, has_float32_scales
from numfmt.training.state import usable_amax

_LARGEST = float(np.finfo(np.float32).max)


class Scales(NamedTuple):
    """The scales of one copy.

    Attributes:
      stored: each block's scale, in the type that the scheme stores.
      second_level: the scale of the tensor, or of each row; or None.
      factors: what each block's values are multiplied or divided by, as `divides` says.
    """

    stored: jax.Array
    second_level: jax.Array | None
    factors: jax.Array


def divides(cast: Cast) -> bool:
    """Say whether a cast divides values by their factors, or else multiplies them."""
    assert cast.scheme is not None
    if cast.scheme.scale_format == E8M0:
        return False
    return not (_has_reciprocals(cast) or _is_nvfp4_of_transformer_engine(cast))


def marks_infinity(cast: Cast) -> bool:
    """Say whether a value that is not finite becomes a NaN element, and leaves its scale alone."""
    scheme = cast.scheme
    assert scheme is not None
    return scheme.block == "tensor" and scheme.element.has_nan and _has_reciprocals(cast)


def for_tensor(amax: jax.Array, cast: Cast) -> Scales:
    """Return the one scale that maps `amax` to the largest element, where `marks_infinity`."""
    assert cast.scheme is not None
    element = cast.scheme.element
    amax = amax.reshape(1, 1)
    if cast.power_of_two:
        return _with_reciprocals(amax, cast, element)
    return Scales(divide(amax, element.max), None, divide(jnp.float32(element.max), amax))


def for_blocks(maxima: jax.Array, cast: Cast, amax: jax.Array | None) -> Scales:
    """Choose each block's scale. A block that holds NaN or infinity gets NaN.

    In a two-level scheme, `amax` sets the second level. It is a scalar, or has one for each row.
    """
    scheme = cast.scheme
    assert scheme is not None
    if _has_reciprocals(cast):
        return _with_reciprocals(maxima, cast, scheme.element)
    if _is_nvfp4_of_transformer_engine(cast):
        assert amax is not None
        encoding = encoding_scale(amax, cast)
        sixth = np.float32(1) / np.float32(scheme.element.max)
        return under_encoding_scale(maxima * _by_row(encoding * sixth), encoding, scheme)
    second_level = None if amax is None else second_level_of(amax, scheme)
    given = None if second_level is None else _by_row(second_level)[..., None]
    chosen = choose_scales(maxima[..., None], scheme, given=given)
    step = chosen.grid(scheme).step[..., 0]
    factors = step if divides(cast) else in_steps(jnp.float32(1), step, scheme)
    return Scales(_in_stored_type(chosen.codes[..., 0], scheme), second_level, factors)


def second_level_of(amax: jax.Array, scheme: Scheme) -> jax.Array:
    """Return the second-level scale that `quantize` gives to a tensor, or a row, of this amax."""
    if amax.ndim:
        return jax.vmap(lambda each: tensor_scale(each, scheme))(amax)
    return tensor_scale(amax, scheme)


def largest_product(cast: Cast) -> float:
    """Return the element times the block scale to which a two-level cast maps the amax."""
    scheme = cast.scheme
    assert scheme is not None and scheme.scale_format is not None
    options = cast.four_over_six
    top = options.largest_scale if options else largest_scale(scheme.scale_format)
    return scheme.element.max * top


def encoding_scale(amax: jax.Array, cast: Cast) -> jax.Array:
    """Return the reciprocal of the second-level scale, which Transformer Engine starts from."""
    top = largest_product(cast)
    return divide(jnp.float32(top), jnp.maximum(amax, top * 2.0**-126))


def under_encoding_scale(ideal: jax.Array, encoding: jax.Array, scheme: Scheme) -> Scales:
    """Round the ideal block scales, and find their reciprocals in Transformer Engine's order."""
    fmt = scheme.scale_format
    assert fmt is not None
    ideal = jnp.where(jnp.isfinite(ideal), ideal, jnp.nan)
    codes = encode_scales(ideal, fmt, "up" if scheme.scale == "ceil" else "nearest_even")
    second_level = divide(jnp.float32(1), encoding)
    step = decode_scales(codes, fmt) * _by_row(second_level)
    reciprocal = jnp.minimum(divide(jnp.ones_like(step), step), _LARGEST)
    # Under a scale of zero every value is lost. With a factor of zero, it is counted as flushed.
    factors = jnp.where(step == 0, 0, reciprocal)
    return Scales(_in_stored_type(codes, scheme), second_level, factors)


def _with_reciprocals(maxima: jax.Array, cast: Cast, element: Format) -> Scales:
    """Choose float32 scales as the reciprocals of `element.max / amax`."""
    amax = jnp.where(maxima == 0, element.max, usable_amax(maxima, element))
    factors = divide(jnp.full_like(amax, element.max), amax)
    if cast.power_of_two:
        factors = from_bits(to_bits(factors) & INFINITY)
    factors = jnp.where(jnp.isfinite(maxima), factors, jnp.nan)
    return Scales(divide(jnp.ones_like(factors), factors), None, factors)


def _has_reciprocals(cast: Cast) -> bool:
    scheme = cast.scheme
    assert scheme is not None
    delayed_float = cast.delayed is not None and scheme.element.has_nan
    asked = cast.power_of_two or cast.transformer_engine or delayed_float
    return asked and has_float32_scales(scheme)


def _is_nvfp4_of_transformer_engine(cast: Cast) -> bool:
    assert cast.scheme is not None
    return cast.scheme.two_level and (cast.transformer_engine or cast.four_over_six is not None)


def _by_row(second_level: jax.Array) -> jax.Array:
    return second_level.reshape(-1, 1)


def _in_stored_type(codes: jax.Array, scheme: Scheme) -> jax.Array:
    assert scheme.scale_format is not None
    return codes.view(scale_dtype(scheme.scale_format))
