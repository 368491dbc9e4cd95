"""Our pytrees as nested dicts of arrays, for `flax.serialization` and for Orbax with no target."""

from collections.abc import Mapping
from typing import Any, TypeVar

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np

Class = TypeVar("Class", bound=type)


def serializable(cls: Class) -> Class:
    """Register a pytree class with `flax.serialization`. This is a class decorator."""
    flax.serialization.register_serialization_state(
        cls, to_state_dict, from_state_dict, override=True
    )
    return cls


def to_state_dict(node: Any) -> Any:
    """Turn a pytree into dicts and lists of its arrays. What is static is left out."""
    if _is_leaf(node):
        return node
    children, _ = _children(node)
    stored = {name: to_state_dict(child) for name, child in children.items()}
    is_sequence = "0" in stored
    return list(stored.values()) if is_sequence else stored


def from_state_dict(target: Any, stored: Any, place: str = "") -> Any:
    """Fill `target` with the stored arrays. What is static, such as a scheme, stays the target's.

    Raises:
      ValueError: if a stored array differs from the target's in type or shape. The message names
        it by its path below `place`.
    """
    place = place or type(target).__name__
    if stored is None or _is_leaf(target):
        _check_alike(target, stored, place)
        return jnp.asarray(stored) if isinstance(stored, np.ndarray | np.generic) else stored
    children, structure = _children(target)
    if not isinstance(stored, Mapping):
        stored = dict(zip(children, stored, strict=True))
    return structure.unflatten(
        from_state_dict(child, stored.get(name), f"{place}.{name}")
        for name, child in children.items()
    )


def _is_leaf(node: object) -> bool:
    return node is None or jax.tree_util.all_leaves([node])


def _check_alike(target: object, stored: object, place: str) -> None:
    # Only a lossless tensor has lists whose length depends on its values.
    with_shape = not place.startswith("Compressed")
    found = _described(stored, with_shape)
    wanted = _described(target, with_shape)
    if found != wanted:
        raise ValueError(f"{place} is stored as {found}, but the target has {wanted}")


def _described(leaf: Any, with_shape: bool) -> str:
    if not hasattr(leaf, "dtype"):
        return "nothing" if leaf is None else type(leaf).__name__
    return f"{leaf.dtype}{list(leaf.shape)}" if with_shape else str(leaf.dtype)


def _children(node: object) -> tuple[dict[str, Any], Any]:
    """Return a node's direct children by name, and the structure that puts them back."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, structure
