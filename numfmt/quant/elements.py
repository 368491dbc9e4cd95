"""Elements to and from values, given the scales of their blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from numfmt.formats import decode
from numfmt.formats.bits import to_bits
from numfmt.formats.encoding import encode_with
from numfmt.formats.registry import E8M0
from numfmt.formats.rounding import Rounding, round_to_integer
from numfmt.formats.types import IntFormat
from numfmt.quant.division import divide
from numfmt.quant.scheme import Scheme

SMALLEST_NORMAL = 2.0**-126
SAFELY_FINITE = float(jnp.finfo(jnp.float32).max) * (1 - 2.0**-22)


class Grid(NamedTuple):
    """The values that a block can hold: `(element - zero) * step`, both in float32."""

    step: jax.Array
    zero: jax.Array | int


def in_steps(x: jax.Array, step: jax.Array, scheme: Scheme) -> jax.Array:
    """Compute `x / step`, correctly rounded."""
    if scheme.scale_format == E8M0:  # its least value is a subnormal, but the reciprocal is not
        steps = x * decode(254 - (to_bits(step) >> 23), E8M0)
        return jnp.where(jnp.isnan(step), step, steps)  # of two NaNs, a product may keep either
    return divide(x, step)


def encode_elements(
    x: jax.Array,
    grid: Grid,
    scheme: Scheme,
    rounding: Rounding = "nearest_even",
    random: jax.Array | None = None,
    random_bits: int | None = None,
) -> jax.Array:
    """Round float32 values to the codes of their grid.

    Stochastic rounding takes a `random` uint32 for each value, and may use only its lowest
    `random_bits`.
    """
    steps = in_steps(x, grid.step, scheme)
    if not isinstance(scheme.element, IntFormat):
        return encode_with(steps, scheme.element, rounding, random, random_bits=random_bits)
    # Round before adding the zero point: the sum would round a second time, and move the sign.
    element = scheme.element
    whole = round_to_integer(to_bits(steps), rounding, random, random_bits)
    if not scheme.symmetric:  # its grid may run past float32 on one side
        most = jnp.fmin(SAFELY_FINITE / grid.step, 512).astype(jnp.int32)
        whole = jnp.clip(whole, -most, most)
    integers = jnp.clip(whole + jnp.asarray(grid.zero, jnp.int32), element.min, element.max)
    return (integers & ((1 << element.bits) - 1)).astype(jnp.uint8)


def decode_elements(codes: jax.Array, grid: Grid, scheme: Scheme) -> jax.Array:
    """Compute the float32 values that codes have on their grid."""
    elements = decode(codes, scheme.element)
    if isinstance(scheme.element, IntFormat):
        elements -= grid.zero
    if scheme.scale_format != E8M0:
        return elements * grid.step
    tiny = to_bits(grid.step) < 1 << 23  # 2^-127, which a multiplication would read as zero
    return jnp.where(tiny, elements * 0.5, elements) * jnp.where(tiny, SMALLEST_NORMAL, grid.step)
