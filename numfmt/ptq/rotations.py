"""Quantizing in a Hadamard basis, where a block has no outliers."""

import jax
from jax.typing import ArrayLike

from numfmt.formats.hadamard import hadamard, largest_block
from numfmt.ptq.gptq import gptq
from numfmt.ptq.statistics import as_floats, checked_weight
from numfmt.quant import QArray, quantize
from numfmt.quant.qarray import with_rotation
from numfmt.quant.scheme import SchemeLike

_MOST_BLOCK = 128  # a longer one gains little, and costs more with each product


def rotated(
    w: ArrayLike, scheme: SchemeLike, hessian: ArrayLike | None = None, *, block: int | None = None
) -> QArray:
    """Quantizes `hadamard(w, block)`, for a `w` of `[out, in]`. The result still stands for `w`.

    `dequantize` rotates its values back, and `matmul` rotates the activations instead.

    Args:
      w: the weights.
      scheme: any scheme, or its name.
      hessian: with it, `gptq` chooses the codes; without, they are the nearest.
      block: a power of two that divides `in`; by default the largest, up to 128.

    Returns:
      A `QArray` whose `rotation` is the block.

    Raises:
      ValueError: if the block or the Hessian does not fit.

    Examples:
      >>> rotated(jax.random.normal(jax.random.key(0), (8, 96)), "int4").rotation
      32
    """
    w = as_floats(w) if hessian is None else checked_weight(w, hessian)
    block = block_for(w.shape[-1]) if block is None else block
    turned = hadamard(w, block)
    if hessian is None:
        return with_rotation(quantize(turned, scheme), block)
    return with_rotation(gptq(turned, both_sides(as_floats(hessian), block), scheme), block)


def block_for(width: int) -> int:
    """Gives the default block of a rotation of so many inputs."""
    return min(largest_block(width), _MOST_BLOCK)


def both_sides(hessian: jax.Array, block: int) -> jax.Array:
    """Gives the Hessian of the rotated inputs."""
    return hadamard(hadamard(hessian, block), block, -2)
