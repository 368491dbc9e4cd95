"""Steps of a cast that have instructions of their own, each with its plain form.

Floats come and go as their uint32 bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.threads import emitted_as, for_each

MAGNITUDE, INFINITY = np.uint32(0x7FFF_FFFF), np.uint32(0x7F80_0000)


def as_float(bits: jax.Array) -> jax.Array:
    """View uint32 as float32."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def as_bits(x: jax.Array) -> jax.Array:
    """View float32 as uint32."""
    return lax.bitcast_convert_type(x, jnp.uint32)


def _emit_largest(bits: np.ndarray) -> np.ndarray:
    larger = for_each("max.NaN.f32 $0, $1, $2;")
    return functools.reduce(larger, for_each("abs.f32 $0, $1;")(bits)[:, None]).reshape(())


@emitted_as(_emit_largest)
def largest_magnitude(bits: jax.Array) -> jax.Array:
    """Find the largest magnitude in a vector, or a NaN if it holds one."""
    return (bits & MAGNITUDE).max()


# The sign of `0 - |x|` is set for any x but zero.
@emitted_as(for_each("{ .reg .f32 t; abs.f32 t, $1; sub.rn.f32 t, 0f00000000, t; mov.b32 $0, t; }"))
def _sign_unless_zero(bits: jax.Array) -> jax.Array:
    return 0 - (bits & MAGNITUDE)


def count_nonzero(bits: jax.Array) -> jax.Array:
    """Count the floats that are not zero."""
    return (_sign_unless_zero(bits) >> 31).sum()


def _emit_quotients(dividends: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """Divide with correct rounding in four instructions, where `div.rn` takes twelve and a branch.

    One correction of a product by the rounded reciprocal is enough (Brisebarre, Muller and Raina,
    2004). The divisor is first scaled to between 1 and 2, so that no remainder underflows. The
    correction is subtracted, which keeps the sign of a zero.
    """
    multiply, fused = for_each("mul.rn.f32 $0, $1, $2;"), for_each("fma.rn.f32 $0, $1, $2, $3;")
    negated = for_each("neg.f32 $0, $1;")
    power = for_each("{ .reg .b32 e; and.b32 e, $1, 0x7F800000; sub.u32 $0, 0x7F000000, e; }")(
        divisor
    )
    divisor = multiply(divisor, power)
    reciprocal = for_each("rcp.rn.f32 $0, $1;")(divisor)
    scaled = multiply(dividends, power)
    estimates = multiply(scaled, reciprocal)
    excess = fused(estimates, divisor, negated(scaled))
    return fused(excess, negated(reciprocal), estimates)


@emitted_as(_emit_quotients)
def quotients(bits: jax.Array, divisor: jax.Array) -> jax.Array:
    """Divide a vector by one positive, normal float."""
    # The interpreter's XLA would multiply by the reciprocal of a broadcast divisor.
    signed = divisor | bits & ~MAGNITUDE
    return as_bits(as_float(bits) / as_float(signed)) | bits & ~MAGNITUDE


@emitted_as(for_each("shf.l.wrap.b32 $0, $2, $1, $3;"))
def shifted_in(word: jax.Array, source: jax.Array, count: jax.Array) -> jax.Array:
    """Shift a word left by `count`, and fill it with the highest bits of `source`."""
    return word << count | source >> 32 - count


@emitted_as(for_each("fma.rn.f32 $0, $1, $2, $3;"))
def exact_multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """Compute `a * b + c`, where the product is exact."""
    return as_bits(as_float(a) * as_float(b) + as_float(c))


@emitted_as(for_each("mul.rz.f32 $0, $1, $2;"))
def scaled_down(size: jax.Array, power: jax.Array) -> jax.Array:
    """Multiply a magnitude by a power of two under 2^-24, and truncate a subnormal result."""
    binades = 127 - (power >> 23)
    subnormal = (size & 0x7F_FFFF | 0x80_0000) >> binades + 1 - (size >> 23)
    return jnp.where(size >> 23 > binades, size - (binades << 23), subnormal)


def _converter(dtype: Any, name: str) -> Any:
    """Make the saturating conversion of a vector to the nearest codes, packed in words."""
    width = jnp.finfo(dtype).bits
    pairs = 16 // width  # in a word
    registers = ", ".join(f"pair{i}" for i in range(pairs))
    conversions = (
        f"cvt.rn.satfinite.{name}x2.f32 pair{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(pairs)
    )
    declaration = f".reg .b{2 * width} {registers};"
    ptx = f"{{ {declaration} {' '.join(conversions)} mov.b32 $0, {{{registers}}}; }}"

    def convert(bits: jax.Array) -> jax.Array:
        largest = float(jnp.finfo(dtype).max)
        codes = jnp.clip(as_float(bits), -largest, largest).astype(dtype)
        return packed(codes.view(f"uint{width}").astype(jnp.uint32), width)

    convert.__name__ = f"to_{name}"
    return emitted_as(lambda bits: for_each(ptx)(*bits.reshape(-1, 2 * pairs).T))(convert)


def packed(codes: jax.Array, width: int) -> jax.Array:
    """Pack codes of this many bits into words, with the first in the lowest bits."""
    by_word = codes.reshape(-1, 32 // width)
    return sum(by_word[:, index] << width * index for index in range(32 // width))  # type: ignore[return-value]


# Hopper has the first two, and Blackwell all.
CONVERTERS = {
    jnp.dtype(jnp.float8_e4m3fn): _converter(jnp.float8_e4m3fn, "e4m3"),
    jnp.dtype(jnp.float8_e5m2): _converter(jnp.float8_e5m2, "e5m2"),
    jnp.dtype(jnp.float4_e2m1fn): _converter(jnp.float4_e2m1fn, "e2m1"),
}
