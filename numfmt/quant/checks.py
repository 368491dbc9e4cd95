"""Checks of the codes, scales and permutations that `QArray.from_codes` is given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import IntFormat, encode
from numfmt.formats.decoding import as_codes, codes_of, decode
from numfmt.formats.registry import native_dtype
from numfmt.formats.types import code_dtype
from numfmt.quant.scheme import Scheme


def checked_codes(codes: ArrayLike, scheme: Scheme, name: str) -> jax.Array:
    """Return `codes` as unsigned integers, or refuse them if they do not fit the element."""
    element = scheme.element
    array = codes if isinstance(codes, jax.Array) else np.asarray(codes)
    if array.dtype.name == str(native_dtype(element)):
        if isinstance(array, jax.Array):
            return codes_of(array, element)
        array = array.view(f"u{array.itemsize}")
    array = as_codes(array)
    lowest = element.min if isinstance(element, IntFormat) else 0
    if not isinstance(array, jax.core.Tracer) and array.size:
        low = int(np.min(array))
        high = int(np.max(array))
        if low < lowest or high >= 2**element.bits:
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
    dtype = native_dtype(fmt)
    if array.dtype == dtype:
        return array
    if fmt.bits == 8 and array.dtype == jnp.uint8:
        return array.view(dtype)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"a {scheme.name} scale is {fmt.name}, not {array.dtype}")
    if fmt.bits > 8:
        return array.astype(jnp.float32) if array.dtype == jnp.float64 else array
    codes = encode(array, fmt, saturate=False)
    if isinstance(codes, jax.core.Tracer) or not np.array_equal(
        decode(codes, fmt), np.asarray(array, np.float32), equal_nan=True
    ):
        raise ValueError(
            f"a {scheme.name} scale is {fmt.name}; convert the {array.dtype} one first"
        )
    return codes.view(dtype)


def checked_permutation(permutation: ArrayLike, length: int) -> jax.Array:
    """Return `permutation` as int32, or refuse it unless it holds each index once."""
    array = jnp.asarray(permutation)
    if array.shape != (length,) or not (
        isinstance(array, jax.core.Tracer) or np.array_equal(np.sort(array), np.arange(length))
    ):
        raise ValueError(f"permutation must hold each index from 0 to {length - 1} once")
    return array.astype(jnp.int32)
