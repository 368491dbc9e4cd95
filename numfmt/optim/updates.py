"""Applying updates that are too small for a 16-bit parameter, so that they count on average."""

import jax
import jax.numpy as jnp
import optax

from numfmt.formats import round_to


def apply_updates(params: optax.Params, updates: optax.Updates, key: jax.Array) -> optax.Params:
    """Add updates as optax does, but round parameters narrower than float32 stochastically.

    Args:
      params: any pytree of arrays.
      updates: a tree of the same structure, as from an optimizer.
      key: for the rounding. Give each step a new one.

    Returns:
      The parameters, each in its own dtype.

    Examples:
      >>> w = apply_updates(jnp.ones(9999, jnp.bfloat16), jnp.full(9999, 1e-3), jax.random.key(0))
      >>> round(float(w.mean(dtype=jnp.float32)), 3)
      1.001
    """
    keys = iter(jax.random.split(key, len(jax.tree.leaves(params))))

    def updated(w: jax.Array | None, update: jax.Array | None) -> jax.Array | None:
        if w is None or update is None:
            return w
        w = jnp.asarray(w)
        if not jnp.issubdtype(w.dtype, jnp.floating) or w.dtype.itemsize >= 4:
            return w + jnp.asarray(update, w.dtype)
        exact = w.astype(jnp.float32) + jnp.asarray(update, jnp.float32)
        rounded = round_to(exact, w.dtype, "stochastic", saturate=False, key=next(keys))
        return rounded.astype(w.dtype)

    return jax.tree.map(updated, params, updates, is_leaf=lambda leaf: leaf is None)
