"""`@` for packed tensors. It is the one place where a lower layer calls a higher one."""

from typing import Any

import jax
import jax.numpy as jnp

from numfmt.tracing.program import Packed


class Operand(Packed):
    __array_priority__ = 100  # so that NumPy leaves `x @ q` to `__rmatmul__`

    def __rmatmul__(self, x: Any) -> jax.Array:
        from numfmt.ops import matmul

        weight: Any = self
        return matmul(x, weight)

    def __matmul__(self: Any, other: Any) -> jax.Array:
        if isinstance(other, Operand):
            return other.__rmatmul__(self)
        if not hasattr(self, "T"):
            raise TypeError("a prepared weight goes on the right, as in x @ w")
        x, rank = jnp.asarray(other), len(self.shape)
        y = (self.mT if rank > 2 else self.T).__rmatmul__(x.mT if x.ndim > 1 else x)
        return y.mT if min(rank, x.ndim) > 1 else y
