"""The KV cache: for each layer, keys and values of `[batch, heads, capacity, head_dim]`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from numfmt.formats.printing import has_shapes, shown
from numfmt.lossless import appending
from numfmt.lossless.appending import Appendable
from numfmt.quant import QArray, Scheme, get_scheme, leaves
from numfmt.quant.conversion import quantize_with
from numfmt.quant.qarray import leaf_bytes
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.serialization import serializable


@serializable
@jax.tree_util.register_pytree_with_keys_class
class _Growing(QArray):
    """New positions are quantized by its scale rule, so here that is part of the type."""

    def tree_flatten_with_keys(self) -> tuple[list, Any]:
        leaves, structure = super().tree_flatten_with_keys()
        return leaves, dataclasses.replace(structure, storage=self.scheme)


def _quantized(x: jax.Array, scheme: Scheme) -> QArray:
    """Quantize heads. A tensor scale cannot follow later positions, so it is one."""
    tensor_scale = jnp.float32(1) if scheme.two_level else None
    return _Growing(**vars(quantize_with(x, scheme, -1, "nearest_even", None, None, tensor_scale)))


Stored = jax.Array | QArray | Appendable
KeysValues = tuple[Stored, Stored]
# In a scheme that `is_narrow`, the keys and the values are followed by their stacked `Vectors`.
Layer = tuple[Any, ...]


class Cache(NamedTuple):
    """The keys and values of the `length` positions seen so far. The layout of `layers` may change.

    `shortfall` is above zero when a lossless cache has refused an append, and so is as it was
    before. It takes no more until it is `grown`.
    """

    layers: tuple[Layer, ...]
    length: jax.Array
    shortfall: jax.Array

    @property
    def capacity(self) -> int:
        return self.layers[0][0].shape[2]

    def grown(self) -> "Cache":
        """With room for the append that was refused. Shapes change, so call it outside `jit`."""
        if not self.shortfall:
            return self
        first: Any = self.layers[0][0]
        extra = max(int(self.shortfall), len(first.positions))  # doubling keeps compilations few
        layers = jax.tree.map(lambda s: appending.grown(s, extra), self.layers, is_leaf=_appendable)
        return Cache(layers, self.length, jnp.int32(0))

    def __repr__(self) -> str:
        if not has_shapes(self):
            return f"Cache(length={self.length!r})"
        return (
            f"Cache({len(self.layers)} layers, length={shown(self.length, '.0f')} of "
            f"{self.capacity}, {leaf_bytes(self.layers):,} bytes)"
        )


def _appendable(node: Any) -> bool:
    return isinstance(node, Appendable)


def cache_scheme(scheme: SchemeLike) -> Scheme:
    """Positions arrive one at a time, so none may share a scale with another."""
    if scheme == "lossless":
        raise ValueError("a lossless KV cache is for generate and init_cache; try fp8 or int8")
    scheme = get_scheme(scheme)
    # Only a narrow cache brings its values to a known size, which a fixed tensor scale needs.
    has_tensor_scale = scheme.two_level and not is_narrow(scheme)
    if has_tensor_scale or scheme.block == "tensor" or isinstance(scheme.block, tuple):
        raise ValueError(
            f"{scheme.name} shares a scale between positions, so a KV cache cannot use it; "
            "try fp8 or int8"
        )
    return scheme


def is_narrow(scheme: Scheme) -> bool:
    """Say whether a cache has so few bits that its heads are centred, balanced and rotated."""
    return scheme.element.bits < 8


def empty(shape: tuple[int, ...], dtype: DTypeLike, scheme: SchemeLike | None) -> Stored:
    if isinstance(scheme, str) and scheme.lower() == "lossless":
        if dtype != jnp.bfloat16:
            raise ValueError(f"a lossless cache holds bfloat16, but the model computes in {dtype}")
        return appending.empty(shape)
    zeros = jnp.zeros(shape, dtype)
    return zeros if scheme is None else _quantized(zeros, cache_scheme(scheme))


def joined(stored: Stored, new: jax.Array, start: jax.Array) -> tuple[jax.Array | QArray, Any]:
    """Return all the values with `new` at `start`, and what `extended` needs to keep them."""
    if isinstance(stored, Appendable):
        old, bits = appending.decoded_bits(stored), new.view(jnp.uint16)
        return lax.dynamic_update_slice_in_dim(old, bits, start, 2).view(jnp.bfloat16), new
    part = _quantized(new, stored.scheme) if isinstance(stored, QArray) else new
    whole = jax.tree.map(
        lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, 2) if a.ndim else a, stored, part
    )
    return whole, whole


def check_fits(stored: Stored, shape: tuple[int, int, int], dtype: DTypeLike) -> None:
    """Refuse keys or values that were cast, or made for another batch, heads or head width."""
    if isinstance(stored, QArray):
        leaves.check_leaves(stored)
    elif isinstance(stored, Appendable):
        appending.check_leaves(stored)
    elif stored.dtype != dtype:
        raise TypeError(
            f"the cache was cast to {stored.dtype}, but the model computes in {jnp.dtype(dtype)}; "
            "init_cache(..., kv=) makes a smaller one"
        )
    if len(stored.shape) != 4 or (*stored.shape[:2], stored.shape[3]) != shape:
        batch, heads, width = shape
        raise ValueError(
            f"the cache has shape {stored.shape}, but these tokens need "
            f"({batch}, {heads}, capacity, {width})"
        )


def extended(cache: Cache, kept: Sequence[Any], count: int) -> Cache:
    """The cache after a pass of `count` positions. Lossless layers all append, or none does."""
    if not _appendable(cache.layers[0][0]):
        return Cache(tuple(kept), cache.length + count, cache.shortfall)

    def each(function: Any) -> Any:
        return jax.tree.map(function, cache.layers, tuple(kept), is_leaf=_appendable)

    shortfall = jnp.stack([cache.shortfall, *jax.tree.leaves(each(appending.shortfall))]).max()
    fits = (shortfall == 0) & (cache.length + count <= cache.capacity)
    layers = each(lambda stored, new: appending.appended(stored, new, cache.length, fits))
    return Cache(layers, cache.length + jnp.where(fits, count, 0), shortfall)
