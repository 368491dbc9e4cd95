"""AWQ's mixed variant: the most active inputs keep their weights in bf16."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.ops import matmul
from numfmt.ptq.awq import clipped
from numfmt.ptq.statistics import Statistics, checked_weight, dot
from numfmt.quant import QArray, Scheme, dequantize, get_scheme
from numfmt.quant.qarray import decoded_array, labelled, leaf_bytes
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.serialization import serializable


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mixed:
    """A matrix of `[out, in]` in two precisions. `keep_salient` makes one.

    Attributes:
      quantized: most of the weights, with zeros in `columns`.
      columns: the inputs whose weights are kept in bf16.
      values: those weights, as `[out, columns]`.
    """

    quantized: QArray
    columns: jax.Array
    values: jax.Array

    @property
    def nbytes(self) -> int:
        """The bytes of all three parts."""
        return leaf_bytes(self)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.quantized.size

    def dequantize(self) -> jax.Array:
        """Gives the whole matrix in float32."""
        return dequantize(self.quantized).at[:, self.columns].add(self.values.astype(jnp.float32))

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Computes `x @ self.dequantize().T` from the packed bytes."""
        x = jnp.asarray(x)
        kept = dot(x[..., self.columns].astype(jnp.float32), self.values.T.astype(jnp.float32))
        return matmul(x, self.quantized.T) + kept.astype(x.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return decoded_array(Mixed.dequantize, self, dtype, copy)

    def __repr__(self) -> str:
        return f"Mixed({self.quantized}, {getattr(self.columns, 'size', 'some')} columns in bf16)"


def keep_salient(
    w: ArrayLike, statistics: Statistics, scheme: SchemeLike, share: float = 0.01
) -> Mixed:
    """Keeps the weights of the most active inputs in bf16, and quantizes the rest.

    Args:
      w: the weights, of `[out, in]`.
      statistics: those of the inputs, whose mean magnitudes say which are the most active.
      scheme: for the rest.
      share: that of the inputs to keep, rounded up.

    Returns:
      A `Mixed`, which multiplies when it is called.

    Raises:
      ValueError: unless `share` is from 0 to 1, and the statistics fit `w`.

    Examples:
      >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
      >>> seen = Statistics.init(32).update(x)
      >>> keep_salient(w, seen, "int4", share=0.125).values.shape
      (32, 4)
    """
    w = checked_weight(w, statistics.hessian)
    if not 0 <= share <= 1:
        raise ValueError(f"share lies between 0 and 1, not {share}")
    scheme = get_scheme(scheme)
    mixed = _split(w, statistics, scheme, math.ceil(round(share * w.shape[1], 9)))
    return dataclasses.replace(mixed, quantized=labelled(mixed.quantized, scheme))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _split(w: jax.Array, statistics: Statistics, scheme: Scheme, count: int) -> Mixed:
    columns = jnp.sort(lax.top_k(statistics.magnitude, count)[1])
    rest = clipped(w.at[:, columns].set(0), statistics.hessian, scheme)
    return Mixed(rest, columns, w[:, columns].astype(jnp.bfloat16))
