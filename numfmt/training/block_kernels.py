"""The way from an MXFP8 or NVFP4 product to its cast kernel, whose copies are whole tiles."""

from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats.bits import to_bits
from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device
from numfmt.ops import Choice
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.scales import storable_codes, tensor_scale
from numfmt.training import casting, counters


def cast(
    x: jax.Array,
    scheme: Scheme,
    state_amax: jax.Array,
    keys: Any,
    seed: int | None,
    counted: int,
    choice: Choice,
) -> tuple[QArray, QArray, jax.Array]:
    """What `cast_blocks` gives along the last axis and along the first, and the counts of one.

    With a `seed`, the second passes through the Hadamard transform.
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
    tensors: list[Any] = [None, None]
    settings = jnp.zeros((2, 5), jnp.uint32)
    if scheme.two_level:
        tensors = [
            tensor_scale(jnp.maximum(finite, casting.shared_amax(amax, state_amax)), scheme)
            for amax, finite in per_device(kernels.maxima, x, **options)
        ]
        settings = jnp.stack([_settings(*each, scheme) for each in zip(tensors, keys, strict=True)])
    *copies, seen = per_device(kernels.cast, x, settings, **options)
    by_row = get_scheme(scheme, block=recipe.block)  # a square's rows each repeat its scale
    scale_type = native_dtype(by_row.scale_format)  # type: ignore[arg-type]
    last, first = (
        QArray(copy.codes, copy.scales.view(scale_type), None, tensor, None, by_row, (-1,), (0, 0))
        for copy, tensor in zip(copies, tensors, strict=True)
    )
    return last, first.T, counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)


def _settings(tensor: jax.Array, key: Any, scheme: Scheme) -> jax.Array:
    words = jnp.zeros(2, jnp.uint32) if key is None else jax.random.key_data(key)
    codes = (code.astype(jnp.uint32) for code in storable_codes(tensor, scheme))
    return jnp.hstack([to_bits(tensor), *codes, words])
