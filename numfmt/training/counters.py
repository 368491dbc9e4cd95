"""What casts have seen, as one float32 vector, so that it can also travel as a cotangent."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.native.launch import in_mesh_order, varying

AMAX, CASTS, VALUES, SATURATED, FLUSHED = range(5)
SIZE = 5


def of_cast(amax: jax.Array, values: int, saturated: Any, flushed: Any) -> jax.Array:
    """NaN counts as infinity, which survives every kind of maximum."""
    fields = jnp.where(jnp.isnan(amax), jnp.inf, amax), 1, float(values), saturated, flushed
    return lax.stop_gradient(jnp.stack([jnp.asarray(field, jnp.float32) for field in fields]))


def of_parts(parts: jax.Array) -> jax.Array:
    """The counts of one cast, from those of its parts along the first axis."""
    return _where_first(2, parts.max(0, initial=0), parts.sum(0))


def noted(total: jax.Array, cast: jax.Array) -> jax.Array:
    """`total` with one more cast. Devices and `vmap` lanes that share `total` make one cast."""
    if axes := in_mesh_order(varying(cast) - varying(total)):
        cast = _where_first(2, lax.pmax(cast, axes), lax.psum(cast, axes))
    return added(total, cast)


@jax.custom_batching.custom_vmap
def added(total: jax.Array, cast: jax.Array) -> jax.Array:
    return _where_first(1, jnp.maximum(total, cast), total + cast)


@added.def_vmap
def _(_: int, batched: list[bool], total: jax.Array, cast: jax.Array) -> tuple[jax.Array, bool]:
    if batched[0]:
        return added(total, jnp.broadcast_to(cast, total.shape)), True
    return added(total, of_parts(cast)), False


def _where_first(count: int, first: jax.Array, rest: jax.Array) -> jax.Array:
    return jnp.where(np.broadcast_to(np.arange(SIZE) < count, first.shape), first, rest)
