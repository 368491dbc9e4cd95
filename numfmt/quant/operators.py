"""The `@` operator of packed tensors."""

from typing import Any

import jax
import jax.numpy as jnp

from numfmt.tracing.program import Packed


class Operand(Packed):
    """A packed tensor for which `x @ w` means `matmul(x, w)`."""

    __array_priority__ = 100  # This makes NumPy leave `x @ w` to `__rmatmul__`.

    def __rmatmul__(self: Any, x: Any) -> jax.Array:
        # Python looks for an operator on the operand's class, and `matmul` is built on that class.
        # So this is the package's one call to a higher layer, and it waits until it is needed.
        from numfmt.ops import matmul

        return matmul(x, self)

    def __matmul__(self: Any, other: Any) -> jax.Array:
        """Compute `w @ x` as the transpose of `x.T @ w.T`."""
        if isinstance(other, Operand):
            return other.__rmatmul__(self)
        if not hasattr(self, "T"):
            raise TypeError("a prepared weight goes on the right, as in x @ w")
        x = jnp.asarray(other)
        rank = len(self.shape)
        transposed = self.mT if rank > 2 else self.T
        y = transposed.__rmatmul__(x.mT if x.ndim > 1 else x)
        return y.mT if min(rank, x.ndim) > 1 else y
