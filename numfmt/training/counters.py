"""The counts of a cast: its amax, and how many of its values saturated or became zero.

Counts are one float32 vector, so that those of a gradient can travel back as a cotangent.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from numfmt.native.launch import in_mesh_order, varying

AMAX, CASTS, VALUES, SATURATED, FLUSHED = range(5)
SIZE = 5


def of_cast(amax: jax.Array, values: int, saturated: ArrayLike, flushed: ArrayLike) -> jax.Array:
    """Return the counts of one cast. A NaN amax becomes infinity, which no maximum drops."""
    amax = jnp.where(jnp.isnan(amax), jnp.inf, amax)
    fields = amax, 1, float(values), saturated, flushed
    return lax.stop_gradient(jnp.stack([jnp.asarray(field, jnp.float32) for field in fields]))


def with_amax(cast: jax.Array, amax: jax.Array) -> jax.Array:
    """Return the counts of a cast with another amax."""
    return cast.at[AMAX].set(jnp.where(jnp.isnan(amax), jnp.inf, amax))


def of_parts(parts: jax.Array) -> jax.Array:
    """Combine the counts of a tensor's parts, along the first axis, into those of one cast."""
    return _joined(parts.max(0, initial=0), parts.sum(0), first_sum=VALUES)


def noted(total: jax.Array, cast: jax.Array) -> jax.Array:
    """Add a cast to `total`. Devices and `vmap` lanes that share `total` make one cast."""
    axes = in_mesh_order(varying(cast) - varying(total))
    if axes:
        cast = _joined(lax.pmax(cast, axes), lax.psum(cast, axes), first_sum=VALUES)
    return added(total, cast)


@jax.custom_batching.custom_vmap
def added(total: jax.Array, cast: jax.Array) -> jax.Array:
    """Keep the larger of two amaxes, and sum the other counts."""
    return _joined(jnp.maximum(total, cast), total + cast, first_sum=CASTS)


@added.def_vmap
def _added_under_vmap(
    _: int, batched: list[bool], total: jax.Array, cast: jax.Array
) -> tuple[jax.Array, bool]:
    if batched[0]:
        return added(total, jnp.broadcast_to(cast, total.shape)), True
    return added(total, of_parts(cast)), False


def _joined(largest: jax.Array, sums: jax.Array, first_sum: int) -> jax.Array:
    """Take the fields before `first_sum` from `largest`, and the others from `sums`."""
    return jnp.where(np.broadcast_to(np.arange(SIZE) < first_sum, largest.shape), largest, sums)
