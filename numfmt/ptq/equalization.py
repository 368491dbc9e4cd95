"""Scales for a layer's inputs that make its weights, or those inputs, easier to round."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat
from numfmt.formats.registry import E8M0
from numfmt.ptq.cholesky import residual_variances, shrinkage
from numfmt.quant import Scheme

_POWER = 0.2
_MOST_SCALE = 32
_FACTORS = np.exp2(np.arange(-16, 16, dtype=np.float32) / 32)  # a float grid repeats each octave
_DECISIVE = 0.5  # an ordinary column's error hardly depends on its factor


def equalizing_scales(
    w: jax.Array,
    hessian: jax.Array,
    samples: int,
    scheme: Scheme,
    activations: Scheme | None,
    sources: np.ndarray,
) -> jax.Array:
    """Gives a scale for each column of `w`. Those with the same source get the same scale."""
    powers = jnp.diag(hessian)
    squares = jnp.square(w)
    if activations is None or activations.element.bits >= 8:
        powers = residual_variances(hessian, shrinkage(hessian, samples))
        squares = jnp.nan_to_num(squares / squares.mean(1, keepdims=True))

    def by_source(values: jax.Array) -> np.ndarray:
        return np.bincount(sources, np.asarray(values, np.float64))

    with np.errstate(all="ignore"):
        ratios = by_source(powers) / by_source(squares.sum(0))
        scales = np.nan_to_num((ratios / np.median(ratios)) ** _POWER, nan=1)
    scales = scales.clip(1 / _MOST_SCALE, _MOST_SCALE).astype(np.float32)
    if scheme.scale_format == E8M0 and isinstance(scheme.element, FloatFormat):
        # A power of two cannot put a huge weight on the grid, and a model may rest on one.
        errors = _errors_by_factor(w * scales[sources][None], scheme.element.mantissa_bits)
        totals = np.stack([*map(by_source, np.asarray(errors))])
        decisive = totals.min(0) < _DECISIVE * totals.mean(0)
        scales *= np.where(decisive, _FACTORS[totals.argmin(0)], 1)
    return jnp.asarray(scales[sources], jnp.float32)


@functools.partial(jax.jit, static_argnums=1)
def _errors_by_factor(w: jax.Array, mantissa_bits: int) -> jax.Array:
    """Gives `[factors, columns]`: the squared error of rounding to so short a mantissa."""

    def errors(factor: jax.Array) -> jax.Array:
        return jnp.square(lax.reduce_precision(w * factor, 8, mantissa_bits) / factor - w).sum(0)

    return lax.map(errors, jnp.asarray(_FACTORS))
