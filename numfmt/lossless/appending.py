"""The fixed layout for a tensor `[..., positions, width]` that is filled under `jit`.

No exponent range is known beforehand, so each position's vector keeps the base that fits its
largest value. Otherwise it is coded as a `Compressed` is.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.lossless.layouts import UNUSED
from numfmt.quant.leaves import check_dtype, check_shape
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.serialization import serializable

_VALUES_PER_ENTRY = 512  # of the side list, at first


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Appendable:
    plain: jax.Array
    codes: jax.Array  # the first half of a vector in the low nibbles
    bases: jax.Array
    positions: jax.Array
    values: jax.Array
    used: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.plain.shape

    @property
    def nbytes(self) -> int:
        return leaf_bytes(self)


def empty(shape: tuple[int, ...]) -> Appendable:
    *vectors, width = shape
    if math.prod(shape) >= UNUSED or width % 2:
        raise ValueError(f"a lossless cache needs an even width and under 2^31 values, not {shape}")
    plain, codes, bases = (jnp.zeros((*vectors, n), jnp.uint8) for n in (width, width // 2, 1))
    entries = 1 + math.prod(shape) // _VALUES_PER_ENTRY
    side = jnp.full(entries, UNUSED, jnp.int32), jnp.zeros(entries, jnp.uint16), jnp.int32(0)
    return Appendable(plain, codes, bases, *side)


@jax.jit
def shortfall(stored: Appendable, new: jax.Array) -> jax.Array:
    """How many more entries the side list needs before `new` fits."""
    needed = stored.used + _fields(new)[-1].sum(dtype=jnp.int32)
    return jnp.maximum(needed - len(stored.positions), 0)


@jax.jit
def appended(stored: Appendable, new: jax.Array, start: jax.Array, fits: jax.Array) -> Appendable:
    """With `new` at the empty positions from `start` on; or unchanged, unless it `fits`."""
    bits, bases, codes, listed = _fields(new)
    low, high = jnp.split(codes, 2, -1)

    def put(leaf: jax.Array, part: jax.Array) -> jax.Array:
        old = lax.dynamic_slice_in_dim(leaf, start, part.shape[-2], leaf.ndim - 2)
        part = jnp.where(fits, part.astype(jnp.uint8), old)
        return lax.dynamic_update_slice_in_dim(leaf, part, start, leaf.ndim - 2)

    capacity, width = stored.shape[-2:]
    outer, within = jnp.divmod(jnp.arange(new.size, dtype=jnp.int32), new.shape[-2] * width)
    listed = listed.reshape(-1) & fits
    entries = jnp.where(listed, stored.used + listed.cumsum(dtype=jnp.int32) - 1, UNUSED)
    return Appendable(
        put(stored.plain, bits >> 8 & 0x80 | bits & 0x7F),
        put(stored.codes, low | high << 4),
        put(stored.bases, bases),
        stored.positions.at[entries].set((outer * capacity + start) * width + within, mode="drop"),
        stored.values.at[entries].set(bits.reshape(-1), mode="drop"),
        stored.used + listed.sum(dtype=jnp.int32),
    )


def check_leaves(stored: Appendable) -> None:
    """Refuse a cache whose leaves were cast, cut or reshaped."""
    *vectors, width = stored.shape
    entries = stored.positions.shape[-1:]
    types = {
        "plain": (jnp.uint8, stored.shape),
        "codes": (jnp.uint8, (*vectors, width // 2)),
        "bases": (jnp.uint8, (*vectors, 1)),
        "positions": (jnp.int32, entries),
        "values": (jnp.uint16, entries),
        "used": (jnp.int32, ()),
    }
    for name, (dtype, shape) in types.items():
        check_dtype("this lossless cache", name, getattr(stored, name), dtype)
        check_shape("this lossless cache", name, getattr(stored, name), shape)


def decoded_bits(stored: Appendable) -> jax.Array:
    check_leaves(stored)
    plain, packed = stored.plain.astype(jnp.uint16), stored.codes.astype(jnp.uint16)
    codes = jnp.concatenate([packed & 15, packed >> 4], -1)
    exponents = jnp.where(codes == 0, 0, codes + stored.bases.astype(jnp.uint16))
    bits = ((plain & 0x80) << 8 | exponents << 7 | plain & 0x7F).reshape(-1)
    return bits.at[stored.positions].set(stored.values, mode="drop").reshape(stored.shape)


def grown(stored: Appendable, extra: int) -> Appendable:
    positions = jnp.pad(stored.positions, (0, extra), constant_values=UNUSED)
    return dataclasses.replace(
        stored, positions=positions, values=jnp.pad(stored.values, (0, extra))
    )


def _fields(new: jax.Array) -> tuple[Any, ...]:
    """Patterns, bases, codes, and which values go in the side list."""
    bits = new.view(jnp.uint16)
    exponents = bits >> 7 & 0xFF
    bases = jnp.maximum(exponents.max(-1, keepdims=True), 15) - 15
    codes = jnp.maximum(exponents, bases) - bases
    return bits, bases, codes, (codes == 0) & (exponents != 0)
