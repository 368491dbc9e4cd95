"""SmoothQuant (Xiao et al., 2022): move the activations' outliers into the weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.ptq.awq import balanced, checked_sources, pooled
from numfmt.ptq.statistics import Statistics, as_floats, checked_weight, dot, least
from numfmt.quant import Scheme, dequantize, fake_quantize, get_scheme
from numfmt.quant.conversion import quantize_with
from numfmt.quant.elements import SMALLEST_NORMAL
from numfmt.quant.scale_codes import largest_scale
from numfmt.quant.scheme import SchemeLike, takes_one_scale

_STRENGTHS = np.linspace(0.4, 0.9, 6, dtype=np.float32)[:, None]


def smoothquant_scales(
    w: ArrayLike,
    statistics: Statistics,
    strength: float | None = 0.5,
    *,
    sources: ArrayLike | None = None,
    sample: ArrayLike | None = None,
    scheme: SchemeLike = "int8",
    activations: SchemeLike = "int8",
) -> jax.Array:
    """Finds the scale for each input with which to quantize `X / scales` and `w * scales`.

    Args:
      w: the weights, of `[out, in]`.
      statistics: those of the inputs `X`.
      strength: from 0 to 1, how much of the activations' range moves. None searches for it.
      sources: as in `awq_scales`.
      sample: for the search: a few hundred input rows, on which the output error is measured.
      scheme: for the search: the weights'.
      activations: for the search: the inputs'. One scale for the tensor is taken to be static.

    Returns:
      float32 `[in]`.

    Raises:
      ValueError: unless exactly one of `strength` and `sample` is given.

    Examples:
      >>> seen = Statistics.init(2).update(jnp.array([[16.0, 1.0]]))
      >>> smoothquant_scales(jnp.ones((3, 2)), seen).round(3).tolist()
      [2.0, 0.5]
    """
    w = checked_weight(w, statistics.hessian)
    sources = checked_sources(sources, w)
    if (strength is None) == (sample is None):
        raise ValueError("give either a strength, or strength=None and a sample of inputs")
    if sample is not None:
        rows = as_floats(sample).reshape(-1, w.shape[1])
        return _searched(w, statistics, sources, rows, get_scheme(scheme), get_scheme(activations))
    if isinstance(strength, int | float) and not 0 <= strength <= 1:
        raise ValueError(f"strength lies between 0 and 1, not {strength}")
    return _options(w, statistics, sources, jnp.asarray(strength, jnp.float32).reshape(1, 1))[0]


def static_scale(statistics: Statistics, activations: SchemeLike) -> jax.Array:
    """Finds the `input_scale` under which none of the inputs seen would clip.

    Args:
      statistics: those of a layer's inputs.
      activations: a scheme with one scale for the tensor, or with two levels.

    Returns:
      A float32 scalar.

    Raises:
      ValueError: if the scheme has no single scale.

    Examples:
      >>> seen = Statistics.init(2).update(jnp.array([[896.0, 1.0]]))
      >>> round(float(static_scale(seen, "fp8-tensor")), 3)
      2.0
    """
    scheme = get_scheme(activations)
    if not takes_one_scale(scheme):
        raise ValueError(f"{scheme.name} has no single scale to fix; give it block='tensor'")
    top = largest_scale(scheme.scale_format) if scheme.scale_format and scheme.two_level else 1
    largest = statistics.amax.max()
    scale = jnp.maximum(largest / (scheme.range[1] * top), SMALLEST_NORMAL)
    return jnp.where(largest == 0, 1, scale)


@jax.jit
def _options(
    w: jax.Array, statistics: Statistics, sources: jax.Array, strengths: ArrayLike
) -> jax.Array:
    """Gives the scales at each of a column of strengths."""
    of_inputs = pooled(statistics.amax, sources)
    of_weights = pooled(jnp.abs(w).max(0), sources)
    return balanced(of_inputs, of_weights, jnp.asarray(strengths))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _searched(
    w: jax.Array,
    statistics: Statistics,
    sources: jax.Array,
    rows: jax.Array,
    scheme: Scheme,
    activations: Scheme,
) -> jax.Array:
    plain = get_scheme(scheme, scale="absmax") if scheme.scale == "search" else scheme
    options = _options(w, statistics, sources, _STRENGTHS)
    exact = dot(rows, w.T)
    # One extreme token can set a channel's amax, so root mean squares are tried in its place too.
    typical = statistics._replace(amax=jnp.sqrt(jnp.diag(statistics.hessian)))
    by_power = _options(jnp.linalg.norm(w, axis=0)[None], typical, sources, _STRENGTHS)
    options = jnp.concatenate([jnp.ones_like(options[:1]), options, by_power])

    def loss(scales: jax.Array) -> jax.Array:
        fixed = None
        if takes_one_scale(activations):
            fixed = static_scale(statistics.divided(scales), activations)
        x = quantize_with(rows / scales[None], activations, -1, "nearest_even", None, None, fixed)
        product = dot(dequantize(x), fake_quantize(w * scales[None], plain).T)
        return jnp.square(product - exact).sum()

    return options[least(lax.map(loss, options))]
