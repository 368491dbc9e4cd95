"""Casts through the MXFP8 and NVFP4 kernel, whose copies are padded to whole tiles."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from numfmt.formats.bits import to_bits
from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device
from numfmt.ops import Choice
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.scales import storable_codes, tensor_scale
from numfmt.training import casting, counters
from pallas_kernels.block_scaled.random import seed_of


def cast(
    x: jax.Array,
    scheme: Scheme,
    state_amax: jax.Array,
    keys: Sequence[jax.Array | None],
    seed: int | None,
    counted: int,
    choice: Choice,
) -> tuple[QArray, QArray, jax.Array]:
    """Cast the matrix `x` as `cast_blocks` does, along its last axis and along its first.

    Each copy has its own entry in `keys`. With a `seed`, the second passes through the Hadamard
    transform. Return both copies, and the counts of the one whose index is `counted`.
    """
    from pallas_kernels.block_scaled import blocks
    from pallas_kernels.block_scaled import cast as kernels

    recipe = blocks.Recipe(
        fp8=None if scheme.two_level else native_dtype(scheme.element),
        square=scheme.transposable,
        stochastic=keys[0] is not None,
        signs=None if seed is None else casting.hadamard_signs(seed),
        counted=counted,
    )
    options = {"recipe": recipe, "interpret": choice.implementation == "interpret"}
    tensor_scales: list = [None, None]
    settings = jnp.zeros((2, 5), jnp.uint32)
    if scheme.two_level:
        tensor_scales = [
            tensor_scale(jnp.maximum(finite, casting.shared_amax(amax, state_amax)), scheme)
            for amax, finite in per_device(kernels.maxima, x, **options)
        ]
        settings = jnp.stack(
            [_settings(*each, scheme) for each in zip(tensor_scales, keys, strict=True)]
        )
    *copies, seen = per_device(kernels.cast, x, settings, **options)
    by_row = get_scheme(scheme, block=recipe.block)  # a square's rows each repeat its scale
    scale_type = native_dtype(by_row.scale_format)  # type: ignore[arg-type]
    last, first = (
        QArray(copy.codes, copy.scales.view(scale_type), None, tensor, None, by_row, (-1,), (0, 0))
        for copy, tensor in zip(copies, tensor_scales, strict=True)
    )
    return last, first.T, counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)


def _settings(tensor: jax.Array, key: jax.Array | None, scheme: Scheme) -> jax.Array:
    """Pack a copy's tensor scale, its range of scale codes and its seed into five words."""
    words = jnp.zeros(2, jnp.uint32) if key is None else seed_of(key)
    codes = (code.astype(jnp.uint32) for code in storable_codes(tensor, scheme))
    return jnp.hstack([to_bits(tensor), *codes, words])
