"""Checks of the codes, scales and permutations that `QArray.from_codes` is given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import Format, IntFormat, TableFormat, encode
from numfmt.formats.decoding import as_codes, codes_of
from numfmt.formats.registry import native_dtype
from numfmt.formats.types import code_dtype
from numfmt.quant.scale_codes import decode_scales, encode_scales, has_own_dtype, scale_dtype
from numfmt.quant.scheme import Scheme


def checked_codes(codes: ArrayLike, element: Format, name: str) -> jax.Array:
    """Return `codes` as unsigned integers, or refuse them if they do not fit the format."""
    array = codes if isinstance(codes, jax.Array) else np.asarray(codes)
    if array.dtype.name == str(native_dtype(element)):
        if isinstance(array, jax.Array):
            return codes_of(array, element)
        array = array.view(f"u{array.itemsize}")
    array = as_codes(array)
    lowest = element.min if isinstance(element, IntFormat) else 0
    count = len(element.values) if isinstance(element, TableFormat) else 2**element.bits
    if not isinstance(array, jax.core.Tracer) and array.size:
        low = int(np.min(array))
        high = int(np.max(array))
        if low < lowest or high >= count:
            raise ValueError(
                f"{name} spans {low} to {high}, which does not fit {element.name}; "
                "packed bytes must go through unpack first"
            )
    unsigned = code_dtype(element.bits)
    return array.astype(unsigned) & unsigned.type(2**element.bits - 1)


def checked_scale(scale: ArrayLike, scheme: Scheme) -> jax.Array:
    """Return `scale` in a type that can be stored, or refuse it if that would round it."""
    fmt = scheme.scale_format
    array = jnp.asarray(scale)
    assert fmt is not None
    dtype = scale_dtype(fmt)
    if not has_own_dtype(fmt) and jnp.issubdtype(array.dtype, jnp.integer):
        return _checked_scale_codes(array, fmt)
    if array.dtype == dtype:
        return array
    if fmt.bits == 8 and array.dtype == jnp.uint8:
        return array.view(dtype)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"a {scheme.name} scale is {fmt.name}, not {array.dtype}")
    if has_own_dtype(fmt) and fmt.bits > 8:
        return array.astype(jnp.float32) if array.dtype == jnp.float64 else array
    values = array.astype(jnp.float32)
    codes = encode(values, fmt, saturate=False) if fmt.has_nan else encode_scales(values, fmt)
    if isinstance(codes, jax.core.Tracer) or not np.array_equal(
        decode_scales(codes, fmt), np.asarray(values), equal_nan=True
    ):
        raise ValueError(
            f"a {scheme.name} scale is {fmt.name}; convert the {array.dtype} one first"
        )
    return codes.view(dtype)


def _checked_scale_codes(codes: jax.Array, fmt: Format) -> jax.Array:
    """Refuse codes that do not fit the format, or that would be read as the mark of a NaN."""
    codes = checked_codes(codes, fmt, "scale")
    is_concrete = not isinstance(codes, jax.core.Tracer)
    if is_concrete and not fmt.has_nan and np.isnan(decode_scales(codes, fmt)).any():
        raise ValueError(
            f"{fmt.name} has no NaN, so as a scale its code {2**fmt.bits - 1} stands for one; "
            "use a wider scale format"
        )
    return codes


def checked_permutation(permutation: ArrayLike, length: int) -> jax.Array:
    """Return `permutation` as int32, or refuse it unless it holds each index once."""
    array = jnp.asarray(permutation)
    if array.shape != (length,) or not (
        isinstance(array, jax.core.Tracer) or np.array_equal(np.sort(array), np.arange(length))
    ):
        raise ValueError(f"permutation must hold each index from 0 to {length - 1} once")
    return array.astype(jnp.int32)
