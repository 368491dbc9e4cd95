"""Arrays to `QArray`s and back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from numfmt.formats import FloatFormat, decode, encode
from numfmt.formats.encoding import straight_through
from numfmt.formats.hadamard import hadamard
from numfmt.formats.narrowing import is_narrower, within_both
from numfmt.formats.registry import native_dtype
from numfmt.formats.rounding import Rounding, check_rounding
from numfmt.formats.widening import as_real, to_device, widen
from numfmt.native import library
from numfmt.quant import fitting, native, platforms, qarray
from numfmt.quant.blocks import from_blocks, spread, to_blocks
from numfmt.quant.elements import Grid, decode_elements, encode_elements
from numfmt.quant.qarray import QArray
from numfmt.quant.scales import Scales, choose_scales
from numfmt.quant.scheme import Scheme, SchemeLike, get_scheme, is_fitted
from numfmt.quant.sharding import is_sharded, partitioned, spec_of


def quantize(
    w: ArrayLike,
    scheme: SchemeLike,
    axis: int = -1,
    *,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> QArray:
    """Quantize `w` in blocks along `axis`, which a matmul will contract.

    Scales are rounded to their stored type before the elements are encoded; `rounding` and `key`
    apply to the elements. A block that holds NaN or infinity decodes to NaN throughout.
    `implementation` is `"native"`, `"xla"`, or None for the faster; all give the same bits.

    Returns:
      A `QArray` of `w`'s shape.

    Raises:
      ValueError: if the scheme or the rounding is unknown, `key` does not suit the rounding, or a
        named implementation cannot run.

    Examples:
      >>> quantize(jnp.ones((64, 256)), "mxfp4").bits_per_weight
      4.25
    """
    check_rounding(rounding, key)
    w, scheme = to_device(as_real(w)), get_scheme(scheme)
    spec = list(spec_of(w)) or [None]
    spec.append(spec.pop(normalize_axis_index(axis, len(spec))))
    return partitioned(
        lambda w, key: quantize_with(w, scheme, axis, rounding, key, None, None, implementation),
        spec,
        w,
        key,
    )


def dequantize(q: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The values of `q`, computed in float32 and then converted to `dtype`.

    A value that only its rounding took past the end of `dtype`'s range becomes that end.

    Returns:
      A dense array of `q.shape`.

    Raises:
      TypeError: unless `q` is a `QArray` whose leaves have their stored types.
    """
    if not isinstance(q, QArray):
        raise TypeError(f"dequantize takes a QArray, not {type(q).__name__}")
    spare = [None] * (len(q._span) - 1)
    spec = [n for axis in q._axes for n in [spec_of(q.data)[axis], *spare * (axis == -1)]]
    return partitioned(lambda q: _dequantize(q, jnp.dtype(dtype)), spec, q)


def fake_quantize(
    w: ArrayLike,
    scheme: SchemeLike,
    axis: int = -1,
    *,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
) -> jax.Array:
    """`dequantize(quantize(w, ...))` in `w`'s dtype, with a straight-through gradient.

    Returns:
      An array like `w`.

    Raises:
      ValueError: as `quantize` does.
    """

    def round_trip(w: jax.Array, key: jax.Array | None) -> jax.Array:
        q = quantize(w, scheme, axis, rounding=rounding, key=key)
        return dequantize(q, w.dtype if is_narrower(w.dtype) else jnp.float32)

    return straight_through(round_trip, to_device(as_real(w)), key)


def stored_grid(q: QArray, shape: tuple[int, ...]) -> Grid:
    """The step and zero point of each code, broadcastable to the stored `shape`."""
    step = qarray.stored_scale(q)
    if q.tensor_scale is not None:
        step *= lax.expand_dims(q.tensor_scale, range(q.tensor_scale.ndim, step.ndim))
    zero: jax.Array | int = q.scheme.implied_zero
    if not q.scheme.symmetric:
        zero = spread(decode(qarray.stored_zero_codes(q), q.scheme.element), q.scheme.block, shape)
    return Grid(spread(step, q.scheme.block, shape), zero)


def stored_offset(q: QArray, shape: tuple[int, ...]) -> jax.Array:
    return spread(qarray.stored_terms(q, q._offset), q.scheme.block, shape)


def in_place(q: QArray, stored: jax.Array) -> jax.Array:
    """Per-element data in stored order, moved, rotated and scaled to where `q`'s values are."""
    if q.permutation is not None:
        index = jnp.argsort(q.permutation)
        index = lax.expand_dims(index, range(index.ndim - 1, stored.ndim - 1))
        stored = jnp.take_along_axis(stored, index, -1)
    if q.rotation > 1:
        stored = hadamard(stored, q.rotation)
    if q.channel_scale is not None:
        factors = q.channel_scale.astype(jnp.float32)
        stored *= lax.expand_dims(factors, range(factors.ndim - 1, stored.ndim - 1))
    return qarray.from_stored(q, stored).reshape(q.shape)


def quantize_with(
    w: jax.Array,
    scheme: Scheme,
    axis: int,
    rounding: Rounding,
    key: jax.Array | None,
    amax: jax.Array | None,
    given: jax.Array | None = None,
    implementation: str | None = None,
) -> QArray:
    """`quantize`, with `amax` and `given` as `choose_scales` takes them."""
    if implementation not in (None, "native", "xla"):
        raise ValueError(f"unknown implementation {implementation!r}; use None, native or xla")
    possible = platforms.possible_platforms(w)
    if implementation == "xla" or (implementation is None and is_sharded(w)):
        obstacle: str | None = "XLA is to run it"
    elif "cpu" not in possible:
        obstacle = "the array is not on a cpu device"
    else:
        warn = implementation is None and platforms.likely_platform(w) == "cpu"
        obstacle = native.why_not(scheme, rounding, w.size) or library.why_not(warn)
    if obstacle and implementation == "native":
        raise ValueError(f"implementation='native' cannot run: {obstacle}")
    only_cpu = implementation or possible == ("cpu",)
    where = ("default",) if obstacle else ("cpu",) if only_cpu else ("cpu", "default")
    return qarray.labelled(_quantize(w, scheme, axis, rounding, where, key, amax, given), scheme)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantize(
    w: jax.Array,
    scheme: Scheme,
    axis: int,
    rounding: Rounding,
    where: tuple[str, ...],
    key: jax.Array | None,
    amax: jax.Array | None,
    given: jax.Array | None,
) -> QArray:
    """The platform "cpu" has the native kernels, and "default" the JAX form."""
    x, order = qarray.to_stored(lax.stop_gradient(w), axis)

    def in_jax(x: jax.Array) -> QArray:
        x = widen(x)
        if scheme.scale_format is None:  # no scale can mark infinity, so it must not saturate
            codes = encode(x, scheme.element, rounding, key=key)
            codes = jnp.where(jnp.isinf(x), encode(x, scheme.element, saturate=False), codes)
            return qarray.assemble(codes, None, None, None, scheme, order)
        if is_fitted(scheme):
            return fitting.quantized(x, scheme, order, rounding, key)
        blocks = to_blocks(x, scheme.block)
        scales = choose_scales(blocks, scheme, amax, given)
        grid = lax.optimization_barrier(scales.grid(scheme))
        codes = lax.optimization_barrier(encode_elements(blocks, grid, scheme, rounding, key))
        return with_scales(from_blocks(codes, scheme.block, x.shape), scales, scheme, order)

    natively = functools.partial(
        native.quantized, scheme=scheme, order=order, amax=amax, given=given
    )
    forms: dict[str, Any] = {"cpu": natively, "default": in_jax}
    q = platforms.on_platforms(x, **{platform: forms[platform] for platform in where})
    return qarray.as_scalar(q, w.ndim == 0)


def with_scales(
    codes: jax.Array, scales: Scales, scheme: Scheme, order: tuple[int, ...] = (-1,)
) -> QArray:
    assert scheme.scale_format is not None
    scale = scales.codes[..., 0].view(native_dtype(scheme.scale_format))
    zero = None if scheme.symmetric else encode(scales.zero, scheme.element)[..., 0]
    return qarray.assemble(codes, scale, zero, scales.tensor, scheme, order)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(q: QArray, dtype: DTypeLike) -> jax.Array:
    values, element = in_place(q, stored_values(q)), q.scheme.element
    if not is_narrower(dtype):
        return values.astype(dtype)
    top_step = 2.0 ** (
        -element.mantissa_bits if isinstance(element, FloatFormat) else 2 - element.bits
    )
    largest = float(jnp.finfo(dtype).max)
    # Anything further out was never in this type's range, and overflows as in any cast.
    rounded_out = (jnp.abs(values) > largest) & (jnp.abs(values) / (1 + top_step) <= largest)
    if q.scheme.scale_format is None and not qarray.moves_inputs(q):
        fits = rounded_out | (jnp.abs(values) <= largest)
        return jnp.where(fits, within_both(values, element, dtype), values).astype(dtype)
    return jnp.where(rounded_out, jnp.copysign(largest, values), values).astype(dtype)


def stored_values(q: QArray) -> jax.Array:
    codes = qarray.stored_codes(q)
    if q.scheme.scale_format is None:
        values = decode(codes, q.scheme.element)
    else:
        values = decode_elements(codes, stored_grid(q, codes.shape), q.scheme)
    if q.scheme.offsets:
        # The select stops a fused multiply-add, which would skip a rounding.
        values = jnp.where(values == values, values, jnp.nan) - stored_offset(q, codes.shape)
    return values
