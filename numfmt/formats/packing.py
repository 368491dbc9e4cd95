"""Codes of 1 to 8 bits as a little-endian bit stream: the first code takes the lowest bits."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats.decoding import as_codes


def pack(codes: ArrayLike, bits: int, axis: int = -1) -> jax.Array:
    """Pack codes along `axis` into `ceil(length * bits / 8)` bytes; spare bits are zero.

    Args:
      codes: integers, of which only the lowest `bits` are kept.
      bits: the width of a code.
      axis: the axis along which codes share bytes.

    Returns:
      A uint8 array. The first code takes the lowest bits.

    Raises:
      ValueError: unless `bits` is from 1 to 8.
      TypeError: if the codes are not integers.

    Examples:
      >>> pack(jnp.array([1, 2, 3]), 4).tolist()
      [33, 3]
    """
    _check_width(bits)
    codes = jnp.moveaxis(as_codes(codes), axis, -1).astype(jnp.uint8) & ((1 << bits) - 1)
    length = packed_length(codes.shape[-1], bits)
    return jnp.moveaxis(_regroup(codes, bits, 8, length), -1, axis)


def unpack(packed: ArrayLike, bits: int, axis: int = -1, *, length: int | None = None) -> jax.Array:
    """Undo `pack`.

    Args:
      packed: uint8 bytes.
      bits: the width of a code.
      axis: the axis along which they were packed.
      length: the number of codes along it; by default, all that the bytes can hold.

    Returns:
      A uint8 array, with one code in each byte.

    Raises:
      TypeError: unless `packed` is uint8.
      ValueError: if the bytes hold fewer than `length` codes.

    Examples:
      >>> unpack(jnp.array([33, 3], jnp.uint8), 4, length=3).tolist()
      [1, 2, 3]
    """
    _check_width(bits)
    data = jnp.moveaxis(jnp.asarray(packed), axis, -1)
    if data.dtype != jnp.uint8:
        raise TypeError(f"packed codes must be uint8, not {data.dtype}")
    available = data.shape[-1] * 8 // bits
    length = available if length is None else length
    if not 0 <= length <= available:
        raise ValueError(f"{data.shape[-1]} bytes hold {available} {bits}-bit codes, not {length}")
    return jnp.moveaxis(_regroup(data, 8, bits, length), -1, axis)


def packed_length(length: int, bits: int) -> int:
    """Count the bytes that `length` codes of this width take."""
    return -(-length * bits // 8)


def pad_axis(x: jax.Array, multiple: int, axis: int = -1) -> jax.Array:
    """Append zeros until `multiple` divides the axis."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x


def _check_width(bits: int) -> None:
    if bits not in range(1, 9):
        raise ValueError(f"codes of 1 to 8 bits can be packed, not {bits!r}")


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _regroup(fields: jax.Array, old: int, new: int, length: int) -> jax.Array:
    """Read a stream of `old`-bit fields as `length` fields of `new` bits."""
    span = math.lcm(old, new)
    fields = pad_axis(fields, span // old)
    batch = fields.shape[:-1]
    groups = fields.shape[-1] * old // span
    fields = fields.reshape(*batch, groups, 1, span // old)
    offsets = np.arange(0, span, old) - np.arange(0, span, new)[:, None]
    left, right = (
        np.broadcast_to(shift.clip(0, 8).astype(np.uint8), (1,) * (fields.ndim - 2) + shift.shape)
        for shift in (offsets, -offsets)
    )
    # As a sum, this fuses with whatever made the fields; strided slices run 15 times slower.
    regrouped = ((fields << left) >> right).sum(-1, dtype=jnp.uint8) & ((1 << new) - 1)
    return regrouped.reshape(*batch, groups * span // new)[..., :length]
