"""The Walsh-Hadamard transform."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_index

from numfmt.formats.widening import as_real, to_device, widen

_RADIX = 64  # a product of this size is faster than its six butterflies


def hadamard(x: ArrayLike, block: int | None = None, axis: int = -1) -> jax.Array:
    """Rotate each `block` of values along `axis` by Sylvester's matrix, over `sqrt(block)`.

    That spreads outliers, keeps dot products, and is its own inverse. It takes O(n log n) steps.

    Args:
      x: any real array.
      block: a power of two that divides the axis; by default the largest.
      axis: the one to mix.

    Returns:
      An array of `x`'s shape, computed in float32. Floats keep their type.

    Raises:
      ValueError: for any other block.

    Examples:
      >>> hadamard(jnp.array([2.0, 0, 0, 0])).tolist()
      [1.0, 1.0, 1.0, 1.0]
    """
    x = to_device(as_real(x))
    axis = normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    block = largest_block(length) if block is None else block
    check_block(block, length)
    y = jnp.moveaxis(widen(x), axis, -1)
    done = 1
    leading = y.shape[:-1]  # These stay as they are, so that they may be sharded
    while done < block:
        size = min(block // done, _RADIX)
        runs = y.reshape(*leading, length // (size * done), size, done)
        y = rotated_rows(sylvester(size), runs).reshape(y.shape)
        done *= size
    y = jnp.moveaxis(y, -1, axis)
    return y.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32)


def sylvester(size: int) -> np.ndarray:
    """Return Sylvester's Hadamard matrix of this size, scaled to be orthonormal."""
    index = np.arange(size)
    return ((-1.0) ** np.bitwise_count(index[:, None] & index) / math.sqrt(size)).astype(np.float32)


def rotated_rows(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """Compute `matrix @ x` at full precision."""
    if x.shape[-1] == 1:  # one large product, with no transposition
        return jnp.einsum("...b,ab->...a", x[..., 0], matrix, precision="highest")[..., None]
    return jnp.einsum("ab,...bn->...an", matrix, x, precision="highest")


def largest_block(length: int) -> int:
    """Return the largest power of two that divides `length`."""
    return (length & -length) or 1


def check_block(block: int, length: int) -> None:
    """Refuse a block that is not a power of two which divides `length`."""
    is_power = isinstance(block, int | np.integer) and block >= 1 and (block & (block - 1)) == 0
    if not is_power or length % block:
        raise ValueError(
            f"a Hadamard block is a power of two that divides the length {length}, not {block!r}"
        )
