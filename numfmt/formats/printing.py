"""Leaves as text. A pytree is also printed while traced, stacked, or filled with specs."""

from typing import Any

import jax
import numpy as np


def shown(leaf: Any, spec: str = ".4g") -> str:
    """Format a leaf as its number, as the range of its numbers, or else as its type."""
    if not hasattr(leaf, "dtype"):
        return format(leaf, spec) if isinstance(leaf, int | float) else repr(leaf)
    if not has_values(leaf) or not leaf.size:
        return f"{leaf.dtype}{list(leaf.shape)}"
    low, high = (format(float(end(np.asarray(leaf))), spec) for end in (np.min, np.max))
    return low if low == high else f"{low} to {high}"


def has_values(leaf: Any) -> bool:
    """Say whether this process can read the leaf's values now."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
        return not leaf.is_deleted() and (leaf.is_fully_addressable or leaf.is_fully_replicated)
    return isinstance(leaf, np.ndarray | np.generic)


def has_shapes(tree: Any) -> bool:
    """Say whether every leaf is an array, concrete or abstract."""
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and all(hasattr(leaf, "dtype") for leaf in leaves)
