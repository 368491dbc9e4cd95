"""Causal attention with grouped queries, from the projections' outputs to the mixed values."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.llm.layers import backward
from numfmt.llm.layers.cache import KeysValues, check_fits, joined
from numfmt.llm.layers.channels import TILE, Channels
from numfmt.llm.rope import rotate
from numfmt.native import library
from numfmt.native.meshes import may_be_sharded
from numfmt.ops.attention import dot_product_attention, native
from numfmt.ops.attention.problem import UNLIMITED
from numfmt.quant import QArray
from numfmt.quant import native as quantizer
from numfmt.quant.kernel_choice import kernel_or

Rotations = tuple[jax.Array, jax.Array] | None
_WIDEST_VECTOR = 16


class Scoring(NamedTuple):
    """How a layer's queries score its keys.

    Attributes:
      groups: the heads that keys and values have.
      scale: of the products.
      window: how many positions a query sees, its own included; None for all before it.
      cap: the size of a tanh that the scores go through, or None.
      reverse_only: whether derivatives may lack a forward mode, for a quicker backward pass.
    """

    groups: int
    scale: float
    window: int | None = None
    cap: float | None = None
    reverse_only: bool = False

    @property
    def left(self) -> int:
        """How many positions before its own a query sees."""
        return min(self.window or UNLIMITED, UNLIMITED) - 1


def attend(
    qkv: jax.Array,
    rotations: Rotations,
    past: KeysValues | None,
    start: jax.Array,
    channels: Channels | None,
    scoring: Scoring,
) -> tuple[jax.Array, KeysValues | None]:
    """Return `[batch, length, heads, head_dim]`, or NaN if the cache is too short; and the cache.

    Args:
      qkv: `[batch, length, heads + 2 * groups, head_dim]`, for the positions from `start` on.
      rotations: the cosines and sines of those positions, or None.
      past: the cache's keys and values, or None to attend within these positions.
      start: an int32.
      channels: what a quantized cache takes out of the keys and the values, or None.
      scoring: the layer's settings.
    """
    for stored in past or ():
        check_fits(stored, (qkv.shape[0], scoring.groups, qkv.shape[3]), qkv.dtype)
    operands = qkv, rotations, past, start, channels
    if not _fits_one_call(qkv, past) or may_be_sharded(operands):
        return in_steps(*operands, scoring)
    kernel = functools.partial(in_one_call, scoring=scoring)
    reference = functools.partial(in_steps, scoring=scoring, implementation="xla")
    return kernel_or(kernel, reference, *operands)


def in_steps(
    qkv: jax.Array,
    rotations: Rotations,
    past: Any,
    start: jax.Array,
    channels: Channels | None,
    scoring: Scoring,
    implementation: str | None = None,
) -> tuple[jax.Array, KeysValues | None]:
    """Attend as `attend` does: rotate, write to the cache, and call `dot_product_attention`."""
    _, length, width, _ = qkv.shape
    groups = scoring.groups
    capacity = length if past is None else past[0].shape[2]
    given = qkv if channels is None else qkv.astype(jnp.float32)
    q, k, v = lax.split(given, (width - 2 * groups, groups, groups), 2)
    if rotations is not None:
        q = rotate(q, *rotations)
        k = rotate(k, *rotations)
    bias = None
    if channels is not None:
        if channels.centres_keys:
            bias = channels.centre_scores(q * scoring.scale, capacity)
        q = channels.matched_queries(q)
        k = channels.stored_keys(k, start, capacity)
        v = channels.stored_values(v)
    keys: Any = k.swapaxes(1, 2)
    values: Any = v.swapaxes(1, 2)
    if past is not None:
        keys, kept_keys = joined(past[0], keys, start)
        values, kept_values = joined(past[1], values, start)
        past = kept_keys, kept_values
    elif scoring.reverse_only and not scoring.cap and backward.takes(q):
        return backward.causal_attention(q * scoring.scale, keys, values, scoring.left), None

    mixed = dot_product_attention(
        q,
        keys,
        values,
        bias,
        scale=scoring.scale,
        is_causal=True,
        local_window_size=(scoring.window - 1, 0) if scoring.window else None,
        implementation=implementation,
        query_offset=None if past is None else start,
        soft_cap=scoring.cap or None,
        heads_first=True,
    )
    if channels is not None:
        mixed = channels.restored_outputs(mixed).astype(qkv.dtype)
    return jnp.where(start + length > capacity, jnp.nan, mixed), past


def _fits_one_call(qkv: jax.Array, past: KeysValues | None) -> bool:
    def is_writable(stored: Any) -> bool:
        if not isinstance(stored, QArray):
            return isinstance(stored, jax.Array)
        scheme = stored.scheme
        obstacle = quantizer.why_not(scheme, "nearest_even", 1) or native.why_not_stored(stored)
        return scheme.element.bits in (4, 8) and not obstacle

    if qkv.dtype != jnp.float32 or qkv.shape[-1] % _WIDEST_VECTOR or library.why_not():
        return False
    if past is None:
        return True
    structures = {jax.tree.structure(stored) for stored in past}
    return len(structures) == 1 and is_writable(past[0])


def in_one_call(
    qkv: jax.Array,
    rotations: Rotations,
    past: Any,
    start: jax.Array,
    channels: Channels | None,
    scoring: Scoring,
) -> tuple[jax.Array, KeysValues | None]:
    """Take the same steps in one native call, which ends in `dot_product_attention`'s kernel."""
    batch, length, width, head_dim = qkv.shape
    mixed = jax.ShapeDtypeStruct((batch, length, width - 2 * scoring.groups, head_dim), jnp.float32)
    scratch: Any = jax.ShapeDtypeStruct((batch, scoring.groups, length, head_dim), jnp.float32)
    keys, values = past or (scratch, scratch)
    leaves = *native.leaves(keys), *native.leaves(values)
    old = leaves if past else (None,) * len(leaves)
    nothing = jax.ShapeDtypeStruct((0,), jnp.uint8)
    new = [nothing if a is None else jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves]

    bounds = None
    encoding: list[Any] = []
    if isinstance(keys, QArray):  # A cache's tensor scale is always one.
        bounds, encoding = quantizer.with_unit_tensor_scale(keys.scheme, head_dim)
    transforms: tuple[Any, ...] = None, None, None
    if channels is not None:
        turns = channels.turns(keys.shape[2])
        transforms = channels.stacked, turns, turns[:TILE].T
    operands = (
        *old,
        qkv,
        *(rotations or (None, None)),
        start.astype(jnp.int32),
        native.tables(keys),
        bounds,
        *transforms,
    )
    settings = (
        *native.storage(keys, heads_first=True),
        *(scoring.left, 0, float(scoring.cap or 0)),
        float(scoring.scale),
        *((1, False) if channels is None else (channels.rotation, channels.centres_keys)),
        *encoding,
    )
    aliases = {index: index for index, leaf in enumerate(old) if leaf is not None}
    *written, y = library.call("self_attention", (*new, mixed), operands, settings, aliases=aliases)
    if past is None:
        return y, None
    return y, (_with_leaves(keys, *written[:3]), _with_leaves(values, *written[3:]))


def _with_leaves(stored: Any, codes: jax.Array, scales: jax.Array, zeros: jax.Array) -> Any:
    if not isinstance(stored, QArray):
        return codes
    zero_point = None if stored.scheme.symmetric else zeros
    return dataclasses.replace(stored, data=codes, _scale=scales, _zero_point=zero_point)


def einsum(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    # The default precision would let a GPU round float32 operands to 10 mantissa bits.
    options: Any = {"precision": lax.Precision.HIGHEST, "preferred_element_type": jnp.float32}
    return jnp.einsum(pattern, a, b, **options)
