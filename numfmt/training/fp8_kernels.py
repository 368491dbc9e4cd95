"""Casts and products through the FP8 kernels, whose copies are padded to whole tiles."""

import jax
import jax.numpy as jnp

from numfmt.formats import Format
from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device
from numfmt.ops.choice import Choice
from numfmt.quant import QArray
from numfmt.quant.division import divide
from numfmt.training import casting, counters


def cast(
    x: jax.Array, amax: jax.Array, element: Format, choice: Choice
) -> tuple[QArray, QArray, jax.Array]:
    """Quantize `x`. Return it, a copy that is stored transposed, and the counts."""
    from pallas_kernels.fp8 import cast

    *copies, seen = per_device(
        cast.cast_transpose,
        x,
        casting.multiplier(amax, element),
        dtype=native_dtype(element),
        interpret=choice.implementation == "interpret",
    )
    plain, transposed = (casting.with_one_scale(c.view(jnp.uint8), amax, element) for c in copies)
    return plain, transposed.T, counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)


def cast_product(
    x: jax.Array, amax: jax.Array, element: Format, w: QArray, choice: Choice, keep: bool
) -> tuple[jax.Array, QArray | None, jax.Array]:
    """Quantize `x` and multiply it by `w` in one kernel.

    Return the product, a copy of the quantized `x` that is stored transposed (or None without
    `keep`), and the counts of `x`.
    """
    from pallas_kernels.fp8 import fused

    assert w.scale is not None
    y, kept, seen = per_device(
        fused.forward,
        x,
        w.T.codes.view(native_dtype(w.scheme.element)),
        casting.multiplier(amax, element),
        divide(amax, element.max) * w.scale.reshape(()),
        config=choice._config,
        keep=keep,
        interpret=choice.implementation == "interpret",
    )
    if kept is not None:
        kept = casting.with_one_scale(kept.view(jnp.uint8), amax, element).T
    return y, kept, counters.of_cast(seen.amax, x.size, seen.saturated, seen.flushed)
