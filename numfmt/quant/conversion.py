"""Converting arrays to `QArray`s and back."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from numfmt.formats import encode
from numfmt.formats.encoding import encode_with, straight_through
from numfmt.formats.hadamard import hadamard
from numfmt.formats.narrowing import is_narrower
from numfmt.formats.rounding import Rounding, check_rounding
from numfmt.formats.widening import as_real, to_device, widen
from numfmt.native.launch import in_one_piece
from numfmt.native.partitioning import Shard, per_shard
from numfmt.quant import fitting, native, platforms, qarray
from numfmt.quant.blocks import from_blocks, to_blocks
from numfmt.quant.decoding import decoded
from numfmt.quant.elements import encode_elements
from numfmt.quant.kernel_choice import platform_branches
from numfmt.quant.qarray import QArray
from numfmt.quant.scale_codes import scale_dtype
from numfmt.quant.scales import Scales, choose_scales
from numfmt.quant.scheme import Scheme, SchemeLike, get_scheme, is_fitted
from numfmt.quant.sharding import partitioned, spec_of
from numfmt.quant.storage import merged, to_stored
from pallas_kernels.block_scaled import random as hashing


def quantize(
    w: ArrayLike,
    scheme: SchemeLike,
    axis: int = -1,
    *,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    random_bits: int | None = None,
    implementation: str | None = None,
) -> QArray:
    """Quantize `w` in blocks along `axis`, which a matmul will contract.

    Scales are rounded to their stored type before the elements are encoded. A block that holds NaN
    or infinity decodes to NaN throughout.

    Args:
      w: real numbers of any type and shape.
      scheme: a `Scheme` or its name.
      axis: the axis along which blocks run.
      rounding: how the elements are rounded; one of the modes that `encode` lists.
      key: a random key, for stochastic rounding only.
      random_bits: how many random bits stochastic rounding has for each element. The rule is that
        of `encode`, but the bits are a hash of the key and of the element's position.
      implementation: `"native"`, `"xla"`, or None for the faster. All give the same bits.

    Returns:
      A `QArray` of `w`'s shape.

    Raises:
      ValueError: if the scheme or the rounding is unknown, an option does not suit the rounding,
        or a named implementation cannot run.

    Examples:
      >>> quantize(jnp.ones((64, 256)), "mxfp4").bits_per_weight
      4.25
    """
    check_rounding(rounding, key, random_bits)
    w = to_device(as_real(w))
    scheme = get_scheme(scheme)
    # The leaves are sharded as `w` is, with the quantized axis last.
    spec = list(spec_of(w)) or [None]
    spec.append(spec.pop(normalize_axis_index(axis, len(spec))))

    def quantized(w: jax.Array, key: jax.Array | None) -> QArray:
        return quantize_with(
            w, scheme, axis, rounding, key, None, None, implementation, random_bits
        )

    return partitioned(quantized, spec, w, key)


def zeros(
    shape: Sequence[int], scheme: SchemeLike, axis: int = -1, *, amax: ArrayLike | None = None
) -> QArray:
    """Make a tensor of zeros, to be filled with `QArray.at`. No dense array of its shape is made.

    Its scale rule is part of its pytree type, as after `QArray.with_fixed_rule`.

    Args:
      shape: the shape of the tensor.
      scheme: a `Scheme` or its name.
      axis: the axis along which blocks run.
      amax: the largest magnitude that will be written. A two-level scheme such as nvfp4 needs it
        for its tensor scale, and no other takes it.

    Returns:
      A `QArray` of `shape`.

    Raises:
      ValueError: if the scheme is unknown, or `amax` does not suit it.

    Examples:
      >>> zeros((8, 64), "nvfp4", amax=10.0)
      QArray(nvfp4, shape=(8, 64), axis=-1, 292 bytes, 4.56 bits a weight)
    """
    shape = np.broadcast_shapes(shape)  # One integer is a shape too.
    scheme = get_scheme(scheme)
    if scheme.two_level and amax is None:
        raise ValueError(f"{scheme.name} needs amax, the largest magnitude that will be written")
    if amax is not None:
        if not scheme.two_level:
            raise ValueError(f"{scheme.name} has no tensor scale, so it takes no amax")
        if np.ndim(amax) or not (platforms.is_traced(amax) or 0 < np.asarray(amax) < np.inf):
            raise ValueError(f"amax must be one positive, finite number, not {amax}")
        amax = jnp.asarray(amax, jnp.float32)

    def quantized(shape: Sequence[int]) -> QArray:
        return quantize_with(jnp.zeros(shape), scheme, axis, "nearest_even", None, amax)

    # All rows are alike, so one is quantized and then repeated.
    row_shape = [1] * len(shape)
    if row_shape:
        row_shape[axis] = shape[normalize_axis_index(axis, len(shape))]
    row = quantized(row_shape)
    whole = jax.eval_shape(lambda: quantized(shape))
    q = jax.tree.map(lambda leaf, like: jnp.broadcast_to(leaf, like.shape), row, whole)
    return q.with_fixed_rule()


def dequantize(q: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Compute the values of `q` in float32, and then convert them to `dtype`.

    A value that only its rounding took past the end of `dtype`'s range becomes that end.

    Args:
      q: a quantized tensor.
      dtype: the type of the result.

    Returns:
      A dense array of `q.shape`.

    Raises:
      TypeError: unless `q` is a `QArray` whose leaves have their stored types.

    Examples:
      >>> dequantize(quantize(jnp.array([0.4, 2.2, -6.0]), "mxfp4")).tolist()
      [0.5, 2.0, -6.0]
    """
    if not isinstance(q, QArray):
        raise TypeError(f"dequantize takes a QArray, not {type(q).__name__}")
    return decoded(q, dtype)


def fake_quantize(
    w: ArrayLike,
    scheme: SchemeLike,
    axis: int = -1,
    *,
    rounding: Rounding = "nearest_even",
    key: jax.Array | None = None,
    random_bits: int | None = None,
) -> jax.Array:
    """Compute `dequantize(quantize(w, ...))`, with a straight-through gradient.

    Args:
      w: real numbers of any type and shape.
      scheme: a `Scheme` or its name.
      axis: the axis along which blocks run.
      rounding: how the elements are rounded; one of the modes that `encode` lists.
      key: a random key, for stochastic rounding only.
      random_bits: how many random bits stochastic rounding has for each element, as in `quantize`.

    Returns:
      An array of `w`'s shape and dtype.

    Raises:
      ValueError: as `quantize` does.

    Examples:
      >>> jax.grad(lambda w: fake_quantize(w, "int4").sum())(jnp.array([0.4, 2.2])).tolist()
      [1.0, 1.0]
    """

    def round_trip(w: jax.Array, key: jax.Array | None) -> jax.Array:
        q = quantize(w, scheme, axis, rounding=rounding, key=key, random_bits=random_bits)
        return dequantize(q, w.dtype if is_narrower(w.dtype) else jnp.float32)

    return straight_through(round_trip, to_device(as_real(w)), key)


def quantize_like(w: jax.Array, like: QArray) -> QArray:
    """Quantize `w` with new scales, and store it as `like` is stored.

    The result has `like`'s scheme, axes, permutation, rotation and channel scales. Where `like` is
    a stack whose matrices have a tensor-wide scale each, so is the result.
    """
    x = w.reshape(merged(like).shape)
    x = in_stored_basis(x.transpose(np.argsort(like._axes)), like)
    quantize_each: Callable[[jax.Array], QArray] = functools.partial(quantize, scheme=like.scheme)
    for _ in range(stack_axes(like)):
        quantize_each = jax.vmap(quantize_each)
    return dataclasses.replace(
        quantize_each(x),
        permutation=like.permutation,
        rotation=like.rotation,
        channel_scale=like.channel_scale,
        _order=like._order,
        _span=like._span,
        _fixed_rule=like._fixed_rule,
    )


def in_stored_basis(x: jax.Array, like: QArray) -> jax.Array:
    """Undo the channel scales, rotation and permutation that `decoding.in_place` applies."""

    def by_input(leaf: jax.Array) -> jax.Array:
        return lax.expand_dims(leaf, range(leaf.ndim - 1, x.ndim - 1))

    if like.channel_scale is not None:
        factors = by_input(like.channel_scale.astype(jnp.float32))
        x = jnp.where(factors == 0, 0, x / factors)
    if like.rotation > 1:
        x = hadamard(x, like.rotation)
    if like.permutation is not None:
        x = jnp.take_along_axis(x, by_input(like.permutation), -1)
    return x


def stack_axes(q: QArray) -> int:
    """Count the leading stored axes along which a scale for a whole tensor differs."""
    count = 0 if q.tensor_scale is None else q.tensor_scale.ndim
    if q.scheme.block == "tensor":
        differing = [axis + 1 for axis, size in enumerate(q._scale.shape[:-1]) if size > 1]
        count = max([count, *differing])
    return count


def quantize_with(
    w: jax.Array,
    scheme: Scheme,
    axis: int,
    rounding: Rounding,
    key: jax.Array | None,
    amax: jax.Array | None,
    given: jax.Array | None = None,
    implementation: str | None = None,
    random_bits: int | None = None,
) -> QArray:
    """Quantize as `quantize` does, with `amax` and `given` as `choose_scales` takes them."""

    def why_not_native() -> str | None:
        if random_bits is not None:
            return "the kernels take no random_bits"
        return native.why_not(scheme, rounding, w.size)

    branches = platform_branches(implementation, w, why_not_native)
    q = _quantize(w, scheme, axis, rounding, branches, key, amax, given, random_bits)
    return qarray.labelled(q, scheme)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 8))
def _quantize(
    w: jax.Array,
    scheme: Scheme,
    axis: int,
    rounding: Rounding,
    branches: tuple[str, ...],
    key: jax.Array | None,
    amax: jax.Array | None,
    given: jax.Array | None,
    random_bits: int | None,
) -> QArray:
    """Quantize with a branch for each platform: native kernels for "cpu", JAX for "default"."""
    x, order = to_stored(lax.stop_gradient(w), axis)
    seed = None if key is None else hashing.seed_of(key)

    def in_jax(x: jax.Array, amax: Any, given: Any, seed: Any) -> QArray:
        x = widen(x)
        random = None if seed is None else hashing.random_bits(seed, hashing.positions(x.shape))
        if scheme.scale_format is None:  # no scale can mark infinity, so it must not saturate
            codes = encode_with(x, scheme.element, rounding, random, random_bits=random_bits)
            codes = jnp.where(jnp.isinf(x), encode(x, scheme.element, saturate=False), codes)
            return qarray.assemble(codes, None, None, None, scheme, order)
        random = None if random is None else to_blocks(random, scheme.block)
        if is_fitted(scheme):
            return fitting.quantized(x, scheme, order, rounding, random, random_bits)
        blocks = to_blocks(x, scheme.block)
        scales = choose_scales(blocks, scheme, amax, given)
        grid = lax.optimization_barrier(scales.grid(scheme))
        codes = encode_elements(blocks, grid, scheme, rounding, random, random_bits)
        codes = lax.optimization_barrier(codes)
        return with_scales(from_blocks(codes, scheme.block, x.shape), scales, scheme, order)

    def on_shard(shard: Shard, x: jax.Array, amax: Any, given: Any, seed: Any) -> QArray:
        return native.quantized(x, scheme, order, amax, given, seed, shard)

    def natively(x: jax.Array, *shared: Any) -> QArray:
        axes = " ".join(native.axis_names(x))
        names = axes, ["_ " * jnp.ndim(leaf) for leaf in jax.tree.leaves(shared)]

        def result_names(q: QArray) -> list[str]:
            return [axes if leaf.ndim else "" for leaf in jax.tree.leaves(q)]

        portable = in_jax if "default" in branches else None
        units = native.units(x, scheme)
        return per_shard(on_shard, (x, *shared), names, result_names, units, portable)

    forms: dict[str, Callable[..., QArray]] = {"cpu": natively, "default": in_jax}
    chosen = {platform: forms[platform] for platform in branches}
    on_platform = functools.partial(platforms.on_platforms, **chosen)
    q = in_one_piece(on_platform, x, *lax.stop_gradient((amax, given)), seed)
    return qarray.as_scalar(q, w.ndim == 0)


def with_scales(
    codes: jax.Array, scales: Scales, scheme: Scheme, order: tuple[int, ...] = (-1,)
) -> QArray:
    """Make a tensor from unpacked codes, and the scales that `choose_scales` gave for them."""
    assert scheme.scale_format is not None
    scale = scales.codes[..., 0].view(scale_dtype(scheme.scale_format))
    zero = None if scheme.symmetric else encode(scales.zero, scheme.element)[..., 0]
    return qarray.assemble(codes, scale, zero, scales.tensor, scheme, order)
