"""Updates too small for a 16-bit parameter, kept on average."""

from typing import Any

import jax
import jax.numpy as jnp

from numfmt.formats import round_to


def apply_updates(params: Any, updates: Any, key: jax.Array) -> Any:
    """As `optax.apply_updates`, but parameters narrower than float32 are rounded stochastically.

    Give each step a new `key`.

    Returns:
      The parameters, each in its own dtype.

    Examples:
      >>> w = apply_updates(jnp.ones(9999, jnp.bfloat16), jnp.full(9999, 1e-3), jax.random.key(0))
      >>> round(float(w.mean(dtype=jnp.float32)), 3)
      1.001
    """
    keys = iter(jax.random.split(key, len(jax.tree.leaves(params))))

    def updated(w: Any, update: Any) -> Any:
        if w is None or update is None:
            return w
        w = jnp.asarray(w)
        if not jnp.issubdtype(w.dtype, jnp.floating) or w.dtype.itemsize >= 4:
            return w + jnp.asarray(update, w.dtype)
        exact = w.astype(jnp.float32) + jnp.asarray(update, jnp.float32)
        return round_to(exact, w.dtype, "stochastic", saturate=False, key=next(keys)).astype(
            w.dtype
        )

    return jax.tree.map(updated, params, updates, is_leaf=lambda leaf: leaf is None)
