"""The KV cache: for each layer, keys and values of `[batch, heads, capacity, head_dim]`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize
from numfmt.quant.scheme import SchemeLike

Stored = jax.Array | QArray
KeysValues = tuple[Stored, Stored]


class Cache(NamedTuple):
    """The keys and values of the `length` positions seen so far. Its layout may change."""

    layers: tuple[KeysValues, ...]
    length: jax.Array

    @property
    def capacity(self) -> int:
        return self.layers[0][0].shape[2]


def cache_scheme(scheme: SchemeLike) -> Scheme:
    """Positions arrive one at a time, so none may share a scale with another."""
    scheme = get_scheme(scheme)
    if scheme.two_level or scheme.block == "tensor" or isinstance(scheme.block, tuple):
        raise ValueError(
            f"{scheme.name} shares a scale between positions, so a KV cache cannot use it; "
            "try fp8 or int8"
        )
    return scheme


def empty(shape: tuple[int, ...], dtype: DTypeLike, scheme: SchemeLike | None) -> Stored:
    zeros = jnp.zeros(shape, dtype)
    return zeros if scheme is None else quantize(zeros, cache_scheme(scheme))


def written(stored: Stored, new: jax.Array, start: jax.Array) -> Stored:
    part = quantize(new, stored.scheme) if isinstance(stored, QArray) else new
    return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 2), stored, part)


def read(stored: Stored, dtype: DTypeLike) -> jax.Array:
    return dequantize(stored, dtype) if isinstance(stored, QArray) else stored
