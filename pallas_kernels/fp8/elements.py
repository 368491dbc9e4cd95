"""The cast of values in registers, and the running record of what it did."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64  # of one wgmma


class Seen(NamedTuple):
    """The largest magnitude (NaN if there is one), and how many values saturated or became zero."""

    amax: jax.Array
    saturated: jax.Array
    flushed: jax.Array


def to_fp8(x: jax.Array, multiplier: jax.Array, dtype: Any, interpret: bool) -> jax.Array:
    """Saturating, except that infinity becomes NaN."""
    x = x.astype(jnp.float32)
    return saturated(x * multiplier + x * 0.0, dtype, interpret)


def saturated(x: jax.Array, dtype: Any, interpret: bool) -> jax.Array:
    if interpret:  # the hardware's conversion saturates by itself
        x = jnp.clip(x, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))
    return x.astype(dtype)


def transposed_fp8(x_smem: Any, multiplier: jax.Array, dtype: Any, interpret: bool) -> jax.Array:
    """The hardware transposes 16-bit values only, so a transposed copy is a cast of its own."""
    transposed = plgpu.load(x_smem.T, layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return to_fp8(plgpu.layout_cast(transposed, plgpu.Layout.WGMMA), multiplier, dtype, interpret)


def nothing_seen(layout: Any) -> Seen:
    """An int32 for each row; `amax` holds float bits, among which NaN sorts highest."""
    return Seen(*[plgpu.layout_cast(jnp.zeros(ROWS, jnp.int32), layout.reduce(1))] * 3)


def also_seen(seen: Seen, x: jax.Array, multiplier: jax.Array, dtype: Any) -> Seen:
    info = jnp.finfo(dtype)
    limit = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2)  # half a step beyond
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFF_FFFF
    scaled = lax.bitcast_convert_type(bits, jnp.float32) * multiplier
    flushed = (scaled <= float(info.smallest_subnormal) / 2) & (bits > 0)
    both = jnp.where(scaled > limit, 1 << 16, flushed.astype(jnp.int32)).sum(axis=1)
    amax = jnp.maximum(seen.amax, bits.max(axis=1))
    return Seen(amax, seen.saturated + (both >> 16), seen.flushed + (both & 0xFFFF))


def store_seen(ref: Any, seen: Seen) -> None:
    for field, by_row in enumerate(seen):
        ref[field] = by_row


def seen_type(*blocks: int) -> jax.ShapeDtypeStruct:
    """Each block of threads stores its own, which needs no atomics."""
    return jax.ShapeDtypeStruct((*blocks, len(Seen._fields), ROWS), jnp.int32)


def seen_in_all(stored: jax.Array) -> Seen:
    counts = (stored[..., field, :].astype(jnp.float32).sum() for field in (1, 2))
    return Seen(stored[..., 0, :].max().view(jnp.float32), *counts)
