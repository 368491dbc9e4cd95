"""Casts through the FP8 kernel, which pads its copies to whole tiles."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from numfmt.formats.registry import native_dtype
from numfmt.native.launch import per_device
from numfmt.ops.choice import Choice
from numfmt.training.passes import Copy


def encoded(
    x: jax.Array, copies: tuple[Copy, ...], factors: Sequence[jax.Array], *_: object, choice: Choice
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Run `passes.encoded`, for copies that share one factor and round to the nearest FP8."""
    from pallas_kernels.fp8 import cast

    plain, transposed, seen = per_device(
        cast.cast_transpose,
        x,
        factors[0].reshape(()),
        dtype=native_dtype(copies[0].element),
        interpret=choice.implementation == "interpret",
    )
    by_axis = _unpadded(transposed, x.shape[::-1]), _unpadded(plain, x.shape)
    counts = jnp.stack([jnp.asarray(field, jnp.float32) for field in seen])
    return tuple(by_axis[copy.axis] for copy in copies), jnp.stack([counts] * len(copies))


def _unpadded(codes: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return codes.view(jnp.uint8)[: shape[0], : shape[1]]
