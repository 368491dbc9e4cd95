"""Moments in one byte a value: E4M3, with the changes that a slow average needs.

* Scales are powers of two. A block's grid then stays put from step to step, so a value that hardly
  moved is hardly ever rounded anew.
* A root has no sign, so its sign bit is a fourth mantissa bit. With that bit clear, a code means
  what it means in E4M3.
* A block in which one spike would flush most other values has seven exponent bits, until the spike
  has decayed. A negative scale marks such a block as wide.

The codes and scales lie in a `QArray`, which only this module can decode.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats import FloatFormat, decode, encode
from numfmt.formats.bits import INFINITY, MAGNITUDE, from_bits, to_bits
from numfmt.formats.registry import BF16, E4M3, FP32, native_dtype
from numfmt.quant import QArray, Scheme, qarray
from numfmt.quant.blocks import from_blocks, spread
from numfmt.quant.decoding import stored_scale
from numfmt.quant.elements import SMALLEST_NORMAL
from numfmt.quant.scales import block_max
from numfmt.quant.scheme import is_fitted
from numfmt.quant.storage import from_stored


class _Elements(NamedTuple):
    """A block has the usual format or the wide one, which spans 2^126 as float32's roots do."""

    usual: FloatFormat
    wide: FloatFormat


_SIGNED = _Elements(usual=E4M3, wide=FloatFormat(7, 0, bias=119, specials="finite"))
_ROOT = _Elements(
    usual=FloatFormat(4, 4, specials="finite", signed=False),
    wide=FloatFormat(7, 1, bias=119, specials="finite", signed=False),
)


def takes(scheme: Scheme) -> bool:
    """Tell whether this module holds the moments of `scheme`."""
    return scheme.element == E4M3 and scheme.scale_format in (BF16, FP32) and not is_fitted(scheme)


def block_amax(blocks: jax.Array) -> jax.Array:
    """Return the largest magnitude of each block, or NaN if the block holds one."""
    return from_bits(block_max(to_bits(blocks) & MAGNITUDE))


def mostly_flushed(blocks: jax.Array) -> jax.Array:
    """Tell, for each block, whether most of its non-zero values are too small for E4M3."""
    magnitudes = jnp.abs(blocks)
    least = block_amax(blocks) * (2 * E4M3.smallest / E4M3.max)
    votes = jnp.where(magnitudes < least, 1, -1)
    votes = lax.optimization_barrier(jnp.where(magnitudes > 0, votes, 0))
    return lax.optimization_barrier(votes.sum(-1, keepdims=True)) > 0


def quantized(
    blocks: jax.Array,
    wide: jax.Array,
    is_root: bool,
    key: jax.Array,
    *,
    scheme: Scheme,
    shape: tuple[int, ...],
    order: tuple[int, ...],
) -> QArray:
    """Round `blocks` stochastically. `shape` and `order` describe the tensor as it is stored."""
    elements = _ROOT if is_root else _SIGNED
    amax = block_amax(blocks)
    scale = _power_of_two_above(amax / jnp.where(wide, _SIGNED.wide.max, E4M3.max))
    steps = blocks * (1 / scale)

    def codes_in(element: FloatFormat) -> jax.Array:
        codes = encode(steps, element, "stochastic", key=key)
        # An update is divided by a root, so rounding must not make one zero.
        return jnp.where(blocks > 0, jnp.maximum(codes, 1), codes) if is_root else codes

    codes = jnp.where(wide, codes_in(elements.wide), codes_in(elements.usual))
    if is_root:
        codes = codes >> 1 | codes << 7  # the last mantissa bit takes the place of the sign
    marked = jnp.where(jnp.isfinite(amax), scale, jnp.nan)
    marked = jnp.where(wide, -marked, marked)[..., 0]
    assert scheme.scale_format is not None
    held = marked.astype(native_dtype(scheme.scale_format))
    codes = from_blocks(codes, scheme.block, shape)
    return qarray.assemble(codes, held, None, None, scheme, order)


def dequantized(q: QArray, is_root: jax.Array) -> jax.Array:
    """Decode a result of `quantized` to float32."""
    codes = q.data
    scale = spread(stored_scale(q), q.scheme.block, codes.shape)

    def decoded(codes: jax.Array, elements: _Elements) -> jax.Array:
        return jnp.where(scale < 0, decode(codes, elements.wide), decode(codes, elements.usual))

    roots = decoded(codes << 1 | codes >> 7, _ROOT)
    values = jnp.where(is_root, roots, decoded(codes, _SIGNED)) * jnp.abs(scale)
    return from_stored(q, values)


def _power_of_two_above(x: jax.Array) -> jax.Array:
    below = from_bits(to_bits(x) & INFINITY)
    return jnp.maximum(jnp.where(below < x, 2 * below, below), SMALLEST_NORMAL)
