"""A call of attention once it has been checked, as both back ends take it."""

from typing import NamedTuple

import jax
import numpy as np

from numfmt.quant import QArray

Heads = jax.Array | QArray  # keys or values
UNLIMITED = 2**30  # a side of a window that hides nothing, and whose sums stay within int32
# The score of a key that a query does not see, as in `jax.nn.dot_product_attention`.
MASKED = np.float32(-0.7) * np.finfo(np.float32).max


class Operands(NamedTuple):
    """The arrays of a call. All but the last two have four axes.

    Attributes:
      sequences: int32 `[batch, 3]`: the first query's position, and the two sequence lengths.
    """

    query: jax.Array
    key: Heads
    value: Heads
    bias: jax.Array | None
    mask: jax.Array | None
    sequences: jax.Array
    scale: jax.Array


class Options(NamedTuple):
    """What is static in a call.

    Attributes:
      left: how many positions before its own a query sees.
      right: how many after it.
      cap: the size of the tanh that scores go through, or None.
      heads_first: whether keys and values have their heads before their positions.
      is_ragged: whether `sequences` may say anything but that all positions count, from zero.
      has_residual: whether the logarithms of the softmax's sums are wanted.
    """

    left: int
    right: int
    cap: float | None
    heads_first: bool
    is_ragged: bool
    has_residual: bool

    @property
    def position_axis(self) -> int:
        """The axis of keys and values along which positions run."""
        return 2 if self.heads_first else 1

    @property
    def head_axis(self) -> int:
        """The axis of keys and values along which heads run."""
        return 1 if self.heads_first else 2


Results = tuple[jax.Array, jax.Array | None]  # the output and the residual, in the query's type
