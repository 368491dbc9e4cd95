"""What calibration keeps of a layer's inputs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.formats.printing import shown
from numfmt.formats.widening import as_real, to_device, widen
from numfmt.quant.platforms import is_traced

# The default would let a GPU round float32 operands to 10 mantissa bits.
dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Statistics(NamedTuple):
    """Totals over the rows `X` seen so far, in float32.

    Attributes:
      hessian: `X.T @ X`.
      magnitude: each channel's sum of magnitudes.
      amax: each channel's largest magnitude.

    Examples:
      >>> Statistics.init(2).update(jnp.array([[-1.0, 2], [-3, 2]])).amax.tolist()
      [3.0, 2.0]
    """

    hessian: jax.Array
    magnitude: jax.Array
    amax: jax.Array

    @classmethod
    def init(cls, width: int) -> "Statistics":
        """Gives the statistics before any row of `width` inputs has been seen.

        Raises:
          ValueError: unless `width` is positive.
        """
        if width < 1:
            raise ValueError(f"a layer has at least one input, not {width}")
        shapes = (width, width), width, width
        return cls(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    def update(self, x: ArrayLike, weights: ArrayLike | None = None) -> "Statistics":
        """Gives these statistics with one more batch added.

        Args:
          x: the batch, of `[..., width]`.
          weights: how much each row counts, of `[...]`. A row of weight zero is absent, from `amax`
            too.

        Raises:
          ValueError: if the shapes do not fit, or a weight is negative.
        """
        x = as_floats(x)
        if x.shape[-1:] != self.amax.shape or (
            weights is not None and jnp.shape(weights) != x.shape[:-1]
        ):
            raise ValueError(
                f"these statistics take rows of {self.amax.shape[0]}, and one weight a row; "
                f"not {x.shape}" + ("" if weights is None else f" and {jnp.shape(weights)}")
            )
        if weights is not None and not is_traced(weights) and not (np.asarray(weights) >= 0).all():
            raise ValueError("weights must be 0 or more; give a mask as ones and zeros")
        return _updated(self, x, None if weights is None else as_floats(weights))

    def divided(self, scales: ArrayLike) -> "Statistics":
        """Gives the statistics of `X / scales`."""
        s = as_floats(scales)
        return Statistics(self.hessian / jnp.outer(s, s), self.magnitude / s, self.amax / s)

    def __repr__(self) -> str:
        fields = (f"{name}={shown(leaf)}" for name, leaf in self._asdict().items())
        return f"Statistics({', '.join(fields)})"


@jax.jit
def _updated(old: Statistics, x: jax.Array, weights: jax.Array | None) -> Statistics:
    rows = x.reshape(-1, x.shape[-1])
    if weights is not None:  # padding may hold anything, NaN included
        rows = jnp.where(weights.reshape(-1, 1) == 0, 0, rows)
    weighted = rows if weights is None else rows * weights.reshape(-1, 1)
    return Statistics(
        old.hessian + dot(weighted.T, rows),
        old.magnitude + jnp.abs(weighted).sum(0),
        jnp.maximum(old.amax, jnp.abs(rows).max(0, initial=0)),
    )


def with_products(total: jax.Array | None, a: jax.Array, b: jax.Array) -> jax.Array:
    """Gives `total + a.T @ b`, and consumes `total`."""
    if total is None:
        total = jnp.zeros((a.shape[1], b.shape[1]), jnp.float32)
    return jax.block_until_ready(_with_products(total, a.T, b))


@functools.partial(jax.jit, donate_argnums=0)
def _with_products(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return total + dot(a, b)


def as_floats(x: ArrayLike) -> jax.Array:
    return widen(to_device(as_real(x)))


def checked_weight(w: ArrayLike, hessian: ArrayLike) -> jax.Array:
    w = as_floats(w)
    if w.ndim != 2 or not w.size or jnp.shape(hessian) != (w.shape[1],) * 2:
        raise ValueError(
            "the weight is [out, in] and the Hessian [in, in], "
            f"but they have shapes {w.shape} and {jnp.shape(hessian)}"
        )
    return lax.stop_gradient(w)


@jax.jit
def output_power(w: jax.Array, hessian: jax.Array) -> jax.Array:
    """Gives, for each row of `w`, the sum of squares of `X @ row`."""
    return (dot(w, hessian) * w).sum(-1)


def least(losses: jax.Array) -> jax.Array:
    """Gives the place of the least loss along the first axis, or 0 if none is a number."""
    return jnp.where(jnp.isnan(losses), jnp.inf, losses).argmin(0)
