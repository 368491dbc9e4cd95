"""Posits to and from float32.

After its sign, a posit has a regime, then `es` exponent bits, and then a fraction. The regime is a
run of equal bits that the opposite bit ends. Whatever does not fit is cut off. The exponent and the
fraction lie side by side in float32 too, so here they move together, as the *tail*.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats.bits import INFINITY, MAGNITUDE, QUIET_NAN, SIGN, from_bits
from numfmt.formats.rounding import Rounding, drop_bits, goes_further, truncates
from numfmt.formats.types import PositFormat

_ONE = 127 << 23


def posit_values(codes: jax.Array, fmt: PositFormat) -> jax.Array:
    """Decode uint32 codes that have no bits above the format's width."""
    word = codes << (32 - fmt.bits)
    sign = word & SIGN
    body = jnp.where(sign == 0, word, -word) << 1
    is_at_least_one = body >= SIGN
    run = lax.clz(jnp.where(is_at_least_one, ~body, body))
    regime = jnp.where(is_at_least_one, run - 1, -run)  # modulo 2^32, as is the sum below
    tail = (body << (run + 1)) >> (9 - fmt.es)
    bits = _ONE + (regime << (23 + fmt.es)) + tail
    zero_or_nan = jnp.where(sign == 0, np.uint32(0), QUIET_NAN)
    return from_bits(jnp.where(body == 0, zero_or_nan, bits | sign))


def posit_codes(
    bits: jax.Array,
    fmt: PositFormat,
    rounding: Rounding,
    saturate: bool,
    random: jax.Array | None,
    random_bits: int | None,
) -> jax.Array:
    """Encode float32 `bits`. No finite value becomes NaR, and only zero becomes zero."""
    magnitude = bits & MAGNITUDE
    reach = fmt.max_exponent << 23
    in_range = jnp.clip(magnitude, _ONE - reach, _ONE + reach)
    body = _bit_string(in_range, fmt)
    spare = np.uint32(32 - fmt.bits)
    if rounding == "stochastic":
        # Where exponent bits are cut off, chances that followed the bit string would be biased.
        assert random is not None
        last_gap = (1 << (fmt.bits - 1)) - 2
        below = jnp.minimum(body >> spare, last_gap)
        low = posit_values(below, fmt)
        gap = posit_values(below + 1, fmt) - low
        goes_up = goes_further(from_bits(in_range) - low, gap, random, random_bits)
        codes = below + goes_up.astype(jnp.uint32)
    else:
        codes = drop_bits(body, spare, rounding, truncates(bits, rounding))
    codes = jnp.where(magnitude == 0, 0, codes)
    codes = jnp.where(bits >= SIGN, -codes, codes) & ((1 << fmt.bits) - 1)
    is_not_real = magnitude > INFINITY if saturate else magnitude >= INFINITY
    return jnp.where(is_not_real, 1 << (fmt.bits - 1), codes)


def _bit_string(magnitude: jax.Array, fmt: PositFormat) -> jax.Array:
    """Write a magnitude in range as a posit of 32 bits, whose last bit is set if any was lost."""
    relative = magnitude.astype(jnp.int32) - _ONE
    regime = relative >> (23 + fmt.es)
    length = jnp.where(regime >= 0, regime + 2, 1 - regime).astype(jnp.uint32)
    run = jnp.where(regime >= 0, (np.uint32(1) << length) - 2, 1)
    tail = (relative.astype(jnp.uint32) << (8 - fmt.es)) & MAGNITUDE
    return (run << (31 - length)) | drop_bits(tail, length, "odd")


def posits_around(magnitude: float, fmt: PositFormat) -> tuple[float, float]:
    """Return the posit at or below a magnitude that is under the largest, and the next one."""
    exponent = math.frexp(magnitude)[1] - 1
    regime = exponent >> fmt.es
    length = regime + 2 if regime >= 0 else 1 - regime
    fraction_bits = fmt.bits - 1 - length - fmt.es
    if fraction_bits < 0:  # Exponent bits are cut off, so these posits are some binades apart.
        binades = 1 << -fraction_bits
        low = math.ldexp(1, exponent - exponent % binades)
        return low, math.ldexp(low, binades)
    step = math.ldexp(1, exponent - fraction_bits)
    low = magnitude // step * step
    return low, low + step
