"""AWQ (Lin et al., 2023): scale up the weights of active inputs, and clip where that helps."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numfmt.formats.packing import pad_axis
from numfmt.ptq.statistics import Statistics, checked_weight, dot, least, output_power
from numfmt.quant import QArray, Scheme, fake_quantize, get_scheme, quantize
from numfmt.quant.blocks import block_shape, from_blocks, to_blocks
from numfmt.quant.conversion import with_scales
from numfmt.quant.elements import decode_elements, encode_elements
from numfmt.quant.qarray import labelled
from numfmt.quant.scales import Scales, scale_trials, tensor_scale_for
from numfmt.quant.scheme import SchemeLike, is_fitted

_STRENGTHS = 10
_WIDEST_RATIO = 1e4  # between channels' figures, so that a dead channel gets a finite scale


def awq(w: ArrayLike, statistics: Statistics, scheme: SchemeLike) -> tuple[QArray, jax.Array]:
    """Finds `q` and `scales` such that `(X / scales) @ dequantize(q).T` is near `X @ w.T`.

    Args:
      w: the weights, of `[out, in]`.
      statistics: those of the inputs `X`.
      scheme: any scheme, or its name.

    Returns:
      The quantized `w * scales`, and float32 `scales` of `[in]`.

    Raises:
      ValueError: unless `w` is `[out, in]` and the statistics are of `in` inputs.

    Examples:
      >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
      >>> seen = Statistics.init(32).update(x)
      >>> q, scales = awq(w, seen, "int4")
      >>> q.shape, scales.shape
      ((32, 32), (32,))
    """
    w = checked_weight(w, statistics.hessian)
    scheme = get_scheme(scheme)
    scales = awq_scales(w, statistics, scheme)
    return clipped(w * scales[None], statistics.divided(scales).hessian, scheme), scales


def awq_scales(
    w: ArrayLike, statistics: Statistics, scheme: SchemeLike, sources: ArrayLike | None = None
) -> jax.Array:
    """Finds the input scales that give the least output error once `w * scales` is rounded.

    Args:
      w: the weights, of `[out, in]`.
      statistics: those of the inputs.
      scheme: the one that the weights will be rounded to.
      sources: for each input, the output of the operation before that it comes from. Inputs with
        one source get one scale, as grouped-query attention needs.

    Returns:
      float32 `[in]`.

    Raises:
      ValueError: unless `w` is `[out, in]` and the statistics are of `in` inputs.

    Examples:
      >>> w, x = jax.random.normal(jax.random.key(0), (2, 32, 32))
      >>> seen = Statistics.init(32).update(x)
      >>> scales = awq_scales(w, seen, "int4", sources=jnp.arange(32) // 2)
      >>> bool(scales[0] == scales[1])
      True
    """
    w = checked_weight(w, statistics.hessian)
    return _searched_scales(w, statistics, get_scheme(scheme), checked_sources(sources, w))


@functools.partial(jax.jit, static_argnums=2)
def _searched_scales(
    w: jax.Array, statistics: Statistics, scheme: Scheme, sources: jax.Array
) -> jax.Array:
    plain = get_scheme(scheme, scale="absmax") if scheme.scale == "search" else scheme
    activity = pooled(statistics.magnitude, sources)
    within_rows = jnp.nan_to_num(jnp.abs(w) / jnp.abs(w).max(1, keepdims=True))
    size = pooled(within_rows.mean(0), sources)
    strengths = jnp.arange(_STRENGTHS, dtype=jnp.float32)[:, None] / _STRENGTHS
    # The first row leaves the weights as they are, so the search cannot make things worse.
    options = balanced(activity, size, strengths).at[0].set(1)

    def loss(scales: jax.Array) -> jax.Array:
        error = fake_quantize(w * scales[None], plain) / scales[None] - w
        return output_power(error, statistics.hessian).sum()

    return options[least(lax.map(loss, options))]


def clipped(w: jax.Array, hessian: jax.Array, scheme: Scheme) -> QArray:
    """Rounds to nearest, under the scale of each block that gives the least output error."""
    return labelled(_clipped(w, hessian, scheme), scheme)


@functools.partial(jax.jit, static_argnums=2)
def _clipped(w: jax.Array, hessian: jax.Array, scheme: Scheme) -> QArray:
    if scheme.scale_format is None or is_fitted(scheme):
        return quantize(w, scheme)
    length = block_shape(scheme.block, w.shape)[1]
    padded = pad_axis(pad_axis(hessian, length, 0), length)
    count = len(padded) // length
    # Only the part of the Hessian within each block counts, so that blocks are judged alone.
    own = padded.reshape(count, length, count, length)[jnp.arange(count), :, jnp.arange(count)]
    blocks = to_blocks(w, scheme.block)
    tensor = tensor_scale_for(w, scheme)
    trials = scale_trials(blocks, scheme, tensor)
    zeros = jnp.broadcast_to(jnp.asarray(trials.zero, jnp.float32), trials.codes.shape)

    def loss(trial: tuple[jax.Array, jax.Array]) -> jax.Array:
        grid = Scales(trial[0], trial[1], tensor).grid(scheme)
        error = decode_elements(encode_elements(blocks, grid, scheme), grid, scheme) - blocks
        rows = error.swapaxes(0, 1).reshape(count, -1, length)
        return (dot(rows, own) * rows).reshape(count, len(blocks), -1).sum(-1).T

    best = least(lax.map(loss, (trials.codes, zeros)))[None, ..., None]
    scale, zero = (jnp.take_along_axis(x, best, 0)[0] for x in (trials.codes, zeros))
    scales = Scales(scale, zero, tensor)
    codes = encode_elements(blocks, scales.grid(scheme), scheme)
    return with_scales(from_blocks(codes, scheme.block, w.shape), scales, scheme)


def checked_sources(sources: ArrayLike | None, w: jax.Array) -> jax.Array:
    index = jnp.arange(w.shape[1]) if sources is None else jnp.asarray(sources)
    if index.shape != w.shape[1:] or not jnp.issubdtype(index.dtype, jnp.integer):
        raise ValueError(f"sources needs an integer for each of the {w.shape[1]} inputs")
    return index


def pooled(figures: jax.Array, sources: jax.Array) -> jax.Array:
    """Gives the largest figure among the inputs of each source, relative to the largest of all."""
    shared = jax.ops.segment_max(figures, sources, len(sources))[sources]
    return jnp.maximum(jnp.nan_to_num(shared / shared.max(), nan=1), 1 / _WIDEST_RATIO)


def balanced(activity: jax.Array, size: jax.Array, strengths: jax.Array) -> jax.Array:
    """Gives `activity^strength / size^(1 - strength)` for a column of strengths, centred on 1."""
    logs = strengths * jnp.log(activity)[None] - (1 - strengths) * jnp.log(size)[None]
    return jnp.exp(logs - logs.mean(1, keepdims=True))
