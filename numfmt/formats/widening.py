"""Any real input as float32, in a way that leaves the later rounding a single one.

Narrower types widen exactly. Wider ones are rounded to odd: truncated, with the last bit set if
anything was lost. Rounding that to a format at least two bits shorter gives the same result as
rounding the original.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numfmt.formats.bits import from_bits, to_bits
from numfmt.formats.decoding import codes_of, decode
from numfmt.formats.registry import get_format


def as_real(x: ArrayLike) -> jax.Array | np.ndarray:
    """Convert `x` to an array at its own precision. Host float64 stays on the host."""
    array = x if isinstance(x, jax.Array) else np.asarray(x)
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds) and not _is_narrow(array):
        raise TypeError(f"expected real numbers, got {type(x).__name__} of {array.dtype}")
    return array


def is_wide(x: jax.Array | np.ndarray) -> bool:
    """Say whether `x`'s type has values that float32 cannot hold."""
    return x.dtype.itemsize > 4 or (x.dtype.itemsize == 4 and x.dtype != np.float32)


def to_device(x: jax.Array | np.ndarray) -> jax.Array:
    """Convert `x` to a JAX array, without the rounding to nearest that JAX gives host float64."""
    if isinstance(x, jax.Array):
        return x
    if is_wide(x):
        return jnp.asarray(_odd_bits(x.astype(np.float64).view(np.uint64), np).view(np.float32))
    return jnp.asarray(x.astype(np.float32) if _is_narrow(x) else x)


def widen(x: jax.Array) -> jax.Array:
    """Convert `x` to float32: exactly if possible, and otherwise rounded to odd."""
    if x.dtype == jnp.bfloat16:
        return from_bits(x.view(jnp.uint16).astype(jnp.uint32) << 16)
    if _is_narrow(x):
        fmt = get_format(x.dtype)
        return decode(codes_of(x, fmt), fmt)
    if x.dtype.itemsize == 8:
        return from_bits(_odd_bits(x.astype(jnp.float64).view(jnp.uint64), jnp))
    if is_wide(x):
        magnitude = jnp.abs(x).astype(jnp.uint32)
        dropped = 8 - jnp.minimum(lax.clz(magnitude), 8)
        kept = magnitude >> dropped
        inexact = (kept << dropped) != magnitude
        odd = (kept | inexact.astype(jnp.uint32)) << dropped
        return jnp.where(x < 0, -odd.astype(jnp.float32), odd.astype(jnp.float32))
    return x.astype(jnp.float32)


def from_float32(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Compute `x.astype(dtype)`, but keep float32 subnormals on the way to float64."""
    if np.dtype(dtype) != np.float64:
        return x.astype(dtype)
    magnitude = to_bits(x) & 0x7FFF_FFFF
    tiny = jnp.copysign(magnitude.astype(dtype) * 2.0**-149, x.astype(dtype))
    return jnp.where(magnitude < 1 << 23, tiny, x.astype(dtype))


def _is_narrow(x: jax.Array | np.ndarray) -> bool:
    """Say whether `x` holds floats of 8 bits or fewer."""
    return x.dtype.name.startswith(("float8_", "float6_", "float4_"))


def _odd_bits(bits: jax.Array | np.ndarray, xp: ModuleType) -> Any:
    """Round float64 bits to odd float32 bits. `xp` is NumPy or `jax.numpy`."""
    magnitude = bits & (2**63 - 1)
    lowest_normal = 1023 - 126
    exponent = xp.clip(magnitude >> 52, 1, lowest_normal)
    significand = magnitude - ((exponent - 1) << 52)
    shift = xp.minimum(29 + lowest_normal - exponent, 63)
    kept = significand >> shift
    inexact = (kept << shift) != significand
    odd = kept | inexact.astype(xp.uint64)
    special = 0x7F80_0000 | (odd & 0x7F_FFFF)
    result = xp.where(magnitude >> 52 == 2047, special, xp.minimum(odd, 0x7F7F_FFFF))
    sign = (bits >> 63) << 31
    return xp.asarray(result | sign).astype(xp.uint32)
