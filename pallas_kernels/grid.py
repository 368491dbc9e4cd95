"""A grid of any size. CUDA allows only 65,535 blocks along its second and third axes."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

_MOST_BLOCKS = 2**31 - 1  # along the first axis
_AXIS = "block"


def flat(*sizes: int) -> dict[str, Any]:
    """Return the options of `plgpu.kernel` that launch a grid on one axis, in row-major order."""
    count = math.prod(sizes)
    if count > _MOST_BLOCKS:
        raise ValueError(f"these operands need {count} blocks, and CUDA launches {_MOST_BLOCKS}")
    return {"grid": (count,), "grid_names": (_AXIS,)}


def position(*sizes: int) -> list[jax.Array]:
    """Return this block's index along each axis of a `flat` grid."""
    rest = lax.axis_index(_AXIS)
    indices = []
    for size in map(np.int32, sizes[:0:-1]):
        indices.append(lax.rem(rest, size))
        rest = lax.div(rest, size)
    return [rest, *indices[::-1]]
