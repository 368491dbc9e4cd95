"""How scales are stored, in any format.

A scale must be able to say that its block held NaN or infinity. Where the format has no NaN, the
integer that stores a scale says so by having all of its bits set. For a format that is narrower
than that integer, this is no code at all. For a signed one it is a negative value, which no rule
picks. Only a table or an unsigned format that fills the integer gives something up: its largest
value.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import FloatFormat, Format, TableFormat, decode, encode
from numfmt.formats.registry import E5M3FNU, native_dtype
from numfmt.formats.rounding import Rounding
from numfmt.formats.types import code_dtype


def has_own_dtype(fmt: Format) -> bool:
    """Say whether scales are stored in a float type of this very format, and not as integers."""
    # JAX has no arrays of E5M3. Files hold its codes, so this must stay even if it gains them.
    return fmt.has_nan and native_dtype(fmt) is not None and fmt != E5M3FNU


def scale_dtype(fmt: Format) -> np.dtype:
    """Return the type of the leaf that holds scales of this format."""
    own = native_dtype(fmt) if has_own_dtype(fmt) else None
    return code_dtype(fmt.bits) if own is None else own


def largest_scale(fmt: Format) -> float:
    """Return the largest value that a stored scale can have."""
    if fmt.has_nan or 2**fmt.bits <= _all_ones(fmt):
        return fmt.max
    if isinstance(fmt, TableFormat):
        return fmt.values[: _all_ones(fmt)][-1]
    if fmt.signed:
        return fmt.max
    if not isinstance(fmt, FloatFormat):
        return fmt.max - fmt.smallest
    if not fmt.mantissa_bits:
        return fmt.max / 2
    return fmt.max - fmt.max / (2**fmt.precision - 1)


def encode_scales(x: ArrayLike, fmt: Format, rounding: Rounding = "nearest_even") -> jax.Array:
    """Round scales to their codes, with saturation, and keep NaN."""
    if fmt.has_nan:
        return encode(x, fmt, rounding)
    codes = encode(jnp.minimum(x, largest_scale(fmt)), fmt, rounding)
    return jnp.where(jnp.isnan(x), _all_ones(fmt), codes)


def decode_scales(codes: jax.Array, fmt: Format) -> jax.Array:
    """Undo `encode_scales`, to float32."""
    values = decode(codes, fmt)
    return values if fmt.has_nan else jnp.where(codes == _all_ones(fmt), jnp.nan, values)


def _all_ones(fmt: Format) -> np.unsignedinteger:
    dtype = code_dtype(fmt.bits)
    return dtype.type(np.iinfo(dtype).max)
