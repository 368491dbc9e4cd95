"""The cast of one block by one thread. Floats come and go as their uint32 bits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.block_scaled import hadamard

MAGNITUDE, INFINITY = np.uint32(0x7FFF_FFFF), np.uint32(0x7F80_0000)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a tensor is cast.

    Attributes:
      fp8: the elements' dtype for MXFP8, or None for NVFP4.
      square: whether NVFP4's blocks are 16 by 16.
      stochastic: whether NVFP4's elements round stochastically, under scales that round up.
      signs: those of the Hadamard transform that the transposed copy passes through, if any.
      counted: the copy whose saturated and flushed values are counted: 1 for the transposed one.
    """

    fp8: Any = None
    square: bool = False
    stochastic: bool = False
    signs: int | None = None
    counted: int = 0

    @property
    def block(self) -> int:
        return 16 if self.fp8 is None else 32


def rotated(bits: jax.Array, signs: int) -> jax.Array:
    return _bits(hadamard.rotated(_float(bits)[:, None], signs)[:, 0])


def largest(bits: jax.Array) -> jax.Array:
    """NaN sorts highest."""
    return (bits & MAGNITUDE).max()


def mxfp8(bits: jax.Array, extent: jax.Array, dtype: Any) -> list[jax.Array]:
    """The values in units of their scale, its code, and how many will saturate and flush."""
    info = jnp.finfo(dtype)
    top = _constant(info.max)
    # The exponent of `extent / top`, rounded up. No finite extent then leaves the range.
    code = jnp.maximum(extent + (0x7F_FFFF + (127 << 23)), top) - top >> 23
    code = jnp.minimum(code, 254 - info.maxexp + 1)
    steps = _bits(_float(bits) * _float(254 - code << 23))
    size = steps & MAGNITUDE
    saturated = size > _constant(float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2))
    flushed = size <= _constant(float(info.smallest_subnormal) / 2)
    return [steps, *_judged(bits, extent, code, 0xFF, saturated, flushed)]


def nvfp4(
    bits: jax.Array, extent: jax.Array, scaling: list[jax.Array], random: jax.Array | None
) -> list[jax.Array]:
    """As `mxfp8`, with bytes of two codes. `scaling` is the tensor scale and the scales' range."""
    tensor, least, greatest = scaling
    ideal = _bits(quotients(_float(extent)[None], 6 * _float(tensor))[0])
    ideal = jnp.minimum(jnp.where(extent == 0, _constant(1), ideal), _constant(448))
    code = _nearest(ideal, 121, 3) if random is None else _directed(ideal, 121, 3, None)
    code = jnp.minimum(jnp.maximum(code, least), greatest)
    subnormal = _float((code << 20) + (121 << 23)) - 2.0**-6
    scale = jnp.where(code < 8, subnormal, _float((code << 20) + (120 << 23)))

    size = _bits(quotients(_float(bits & MAGNITUDE), scale * _float(tensor)))
    clipped = jnp.minimum(size, _constant(6))
    codes = _nearest(clipped, 127, 1) if random is None else _directed(clipped, 127, 1, random)
    pairs = (codes | bits >> 28 & 8).reshape(-1, 2)
    packed = pairs[:, 0] | pairs[:, 1] << 4
    return [packed, *_judged(bits, extent, code, 0x7F, size > _constant(7), codes == 0)]


def _judged(
    bits: jax.Array, extent: jax.Array, code: jax.Array, nan: int, saturated: Any, flushed: Any
) -> list[jax.Array]:
    """A block that is not finite has NaN for its scale, and counts nothing."""
    finite = extent < INFINITY
    counts = (m.astype(jnp.uint32).sum() for m in (saturated, flushed & (bits & MAGNITUDE != 0)))
    return [jnp.where(finite, code, nan), *(jnp.where(finite, count, 0) for count in counts)]


def _nearest(size: jax.Array, lowest: int, mantissa_bits: int) -> jax.Array:
    """The code in a format whose first normal binade has the float32 exponent field `lowest`."""
    binade, spare = jnp.maximum(size & INFINITY, lowest << 23), 23 - mantissa_bits
    magic = binade + (spare << 23)  # its last place is the format's, so the sum rounds
    return _bits(_float(size) + _float(magic)) - magic + (binade - (lowest << 23) >> spare)


def _directed(size: jax.Array, lowest: int, mantissa_bits: int, random: Any) -> jax.Array:
    """As `_nearest`, but rounded up: always, or with the chance that the dropped bits give."""
    exponent = jnp.minimum(jnp.maximum(size >> 23, 1), lowest)
    significand, distance = size - (exponent - 1 << 23), 23 - mantissa_bits + lowest - exponent
    shift = jnp.minimum(distance, 31)
    dropped = (jnp.uint32(1) << shift) - 1
    if random is None:
        return significand + dropped >> shift
    return (significand >> distance - shift) + (random & dropped) >> shift


@jax.jit
def quotients(a: jax.Array, b: jax.Array) -> jax.Array:
    """Magnitudes by one normal divisor. `per_thread` knows this by its name."""
    # The interpreter's XLA would multiply by the reciprocal of a broadcast divisor.
    return a / jnp.copysign(b, a)


def _constant(value: Any) -> np.uint32:
    return np.float32(value).view(np.uint32)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)
