"""Leaves as text. A pytree is also printed while traced, stacked, or filled with specs."""

from typing import Any

import jax
import numpy as np


def shown(leaf: Any, spec: str = ".4g") -> str:
    """A number, the range of several, or the type of what has no values."""
    if not hasattr(leaf, "dtype"):
        return format(leaf, spec) if isinstance(leaf, int | float) else repr(leaf)
    if not has_values(leaf) or not leaf.size:
        return f"{leaf.dtype}{list(leaf.shape)}"
    low, high = (format(float(end(np.asarray(leaf))), spec) for end in (np.min, np.max))
    return low if low == high else f"{low} to {high}"


def has_values(leaf: Any) -> bool:
    """Whether this process can read them now."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        return not leaf.is_deleted() and (leaf.is_fully_addressable or leaf.is_fully_replicated)
    return isinstance(leaf, np.ndarray | np.generic)


def has_shapes(tree: Any) -> bool:
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(hasattr(leaf, "dtype") for leaf in leaves)
