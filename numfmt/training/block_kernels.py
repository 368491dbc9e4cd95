"""Casts through the MXFP8 and NVFP4 kernel, which pads its copies to whole tiles."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats.bits import to_bits
from numfmt.formats.packing import packed_length
from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device
from numfmt.native.partitioning import Shard, per_shard, whole_units
from numfmt.ops import Choice
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.blocks import scale_shape
from numfmt.quant.scales import storable_codes, tensor_scale
from numfmt.quant.sharding import stored_dimensions
from numfmt.training import amaxes, casting, counters, passes, shards
from numfmt.training.amaxes import Context
from numfmt.training.backends import XLA
from numfmt.training.casting import Result, Use
from numfmt.training.casts import Cast

_MXFP8 = [Cast(get_scheme("mxfp8", element=name, scale="ceil")) for name in ("e4m3", "e5m2")]
_NVFP4 = [Cast("nvfp4"), Cast(get_scheme("nvfp4", scale="ceil"), rounding="stochastic")]
_SQUARE_NVFP4 = Cast(get_scheme("nvfp4", block=(16, 16)))


def family(uses: Sequence[Use]) -> str | None:
    """Name the form of the kernel that makes these two copies of a matrix, if there is one."""
    along_first, along_last = (use.cast for use in sorted(uses, key=lambda use: use.axis))
    if along_first == along_last and along_last in _MXFP8:
        return "mxfp8_training"
    if along_first == along_last == _SQUARE_NVFP4:
        return "nvfp4_training"
    if along_first.hadamard and along_first.hadamard.points == 16:
        along_first = dataclasses.replace(along_first, hadamard=None)
    return "nvfp4_training" if along_first == along_last and along_last in _NVFP4 else None


def cast(
    x: jax.Array,
    uses: Sequence[Use],
    context: Context,
    keys: Sequence[jax.Array | None],
    choice: Choice,
    named: bool = True,
) -> list[Result]:
    """Cast as `casting.cast_matrix` does, but give every copy the counts of the first.

    Unless the caller `named` the kernel, XLA's form runs where `per_shard` cannot split the work.
    """

    def unwrapped(amax: jax.Array, key_data: list) -> tuple[Context, list]:
        wrap = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
        return context._replace(amax=amax), jax.tree.map(wrap, key_data)

    def on_shard(shard: Shard, x: jax.Array, *rest: Any) -> list[Result]:
        return _cast_shard(shard, x, uses, *unwrapped(*rest), choice)

    def in_xla(x: jax.Array, *rest: Any) -> list[Result]:
        return casting.cast_matrix(x, uses, *unwrapped(*rest), XLA)

    def result_names(results: list[Result]) -> list:
        return [(stored_dimensions(each.copy, shards.AXES).names, "_") for each in results]

    key_data = jax.tree.map(jax.random.key_data, list(keys))
    names = " ".join(shards.AXES), "", ["_" for key in keys if key is not None]
    # The kernel finds its own scales, so a shard must hold whole blocks along both axes.
    block = casting.copy_for(uses[0]).block
    units = {name: whole_units(x.shape[axis], block) for axis, name in enumerate(shards.AXES)}
    portable = None if named else in_xla
    return per_shard(on_shard, (x, context.amax, key_data), names, result_names, units, portable)


def _cast_shard(
    shard: Shard,
    x: jax.Array,
    uses: Sequence[Use],
    context: Context,
    keys: Sequence[jax.Array | None],
    choice: Choice,
) -> list[Result]:
    from pallas_kernels.block_scaled import blocks
    from pallas_kernels.block_scaled import cast as kernels

    scheme = uses[0].cast.scheme
    assert scheme is not None
    # The kernel's first copy has its blocks along the last axis.
    places = [1 - use.axis for use in uses]
    recipe = blocks.Recipe(
        fp8=None if scheme.two_level else native_dtype(scheme.element),
        square=scheme.transposable,
        stochastic=keys[0] is not None,
        signs=next((use.cast.hadamard.signs for use in uses if use.cast.hadamard), None),
        counted=places[0],
    )
    options = {"recipe": recipe, "interpret": choice.implementation == "interpret"}
    tensor_scales: list = [None, None]
    settings = jnp.zeros((2, 5), jnp.uint32)
    if scheme.two_level:
        finite_maxima = per_device(kernels.maxima, x, **options)[:, 1]
        finite_maxima = shards.largest(shard, finite_maxima, *shards.AXES)
        tensor_scales = [tensor_scale(amaxes.shared(a, context), scheme) for a in finite_maxima]
        key_at = dict(zip(places, keys, strict=True))
        settings = jnp.stack([_settings(tensor_scales[i], key_at.get(i), scheme) for i in (0, 1)])
    origin = shards.origin(shard, x)
    whole = shards.whole_shape(shard, x)
    if origin is not None and recipe.stochastic:
        # A seed's first word shifts its counters.
        for place, use in zip(places, uses, strict=True):
            first, _ = passes.first_counter(whole, casting.copy_for(use), origin)
            settings = settings.at[place, 3].add(first)
    *copies, seen = per_device(kernels.cast, x, settings, whole=whole, **options)
    amax = shards.largest(shard, seen.amax, *shards.AXES)
    lost = shard.sum((seen.saturated, seen.flushed), *shards.AXES)
    counts = counters.of_cast(amax, math.prod(whole), *lost)
    return [
        Result(_unpadded(copies[place], tensor_scales[place], use, x.shape), counts)
        for place, use in zip(places, uses, strict=True)
    ]


def _settings(tensor: jax.Array, key: jax.Array | None, scheme: Scheme) -> jax.Array:
    """Pack a copy's tensor scale, its range of scale codes and its seed into five words."""
    seed = jnp.zeros(2, jnp.uint32) if key is None else jax.random.bits(key, (2,), jnp.uint32)
    codes = (code.astype(jnp.uint32) for code in storable_codes(tensor, scheme))
    return jnp.hstack([to_bits(tensor), *codes, seed])


def _unpadded(copy: Any, tensor: jax.Array | None, use: Use, shape: tuple[int, ...]) -> QArray:
    scheme = use.cast.scheme
    assert scheme is not None and scheme.scale_format is not None
    rows = shape[1 - use.axis]
    length = casting.padded_length(shape, use)
    data = copy.codes[:rows, : packed_length(length, scheme.element.bits)]
    height = 16 if scheme.transposable else 1  # each row of a square repeats its scale
    blocks = scale_shape(scheme.block, (rows, length))[1]
    stored = copy.scales[:rows:height, :blocks].view(native_dtype(scheme.scale_format))
    return casting.assembled(data, stored, tensor, use, shape)
