"""Casts through the MXFP8 and NVFP4 kernel, which pads its copies to whole tiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats.bits import to_bits
from numfmt.formats.packing import packed_length
from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device
from numfmt.ops import Choice
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.blocks import scale_shape
from numfmt.quant.scales import storable_codes, tensor_scale
from numfmt.training import amaxes, casting, counters
from numfmt.training.amaxes import Context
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
) -> list[Result]:
    """Cast as `casting.cast_matrix` does, but give every copy the counts of the first."""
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
        tensor_scales = [tensor_scale(amaxes.shared(a, context), scheme) for a in finite_maxima]
        key_at = dict(zip(places, keys, strict=True))
        settings = jnp.stack([_settings(tensor_scales[i], key_at.get(i), scheme) for i in (0, 1)])
    *copies, seen = per_device(kernels.cast, x, settings, **options)
    counts = counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)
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
