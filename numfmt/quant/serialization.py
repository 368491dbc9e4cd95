"""Our pytrees as nested dicts of arrays, for `flax.serialization` and for Orbax with no target."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Class = TypeVar("Class", bound=type)
_FLAX = "flax.serialization"
_CLASSES: list[type] = []


def serializable(cls: Class) -> Class:
    """Tell Flax of a pytree class, now or whenever Flax is imported."""
    _CLASSES.append(cls)
    if _FLAX in sys.modules:
        _register(sys.modules[_FLAX])
    return cls


def to_state_dict(node: Any) -> Any:
    if node is None or jax.tree_util.all_leaves([node]):
        return node
    children = {name: to_state_dict(child) for name, child in _children(node)[0].items()}
    return [*children.values()] if "0" in children else children


def from_state_dict(target: Any, stored: Any, place: str = "") -> Any:
    """`target` with the stored arrays. What is static, such as a scheme, stays the target's."""
    place = place or type(target).__name__
    if target is None or stored is None or jax.tree_util.all_leaves([target]):
        # Only a lossless tensor has lists whose length depends on its values.
        kinds = [_kind(each, not place.startswith("Compressed")) for each in (stored, target)]
        if kinds[0] != kinds[1]:
            raise ValueError(f"{place} is stored as {kinds[0]}, but the target has {kinds[1]}")
        return jnp.asarray(stored) if isinstance(stored, np.ndarray | np.generic) else stored
    children, structure = _children(target)
    named = stored if isinstance(stored, Mapping) else dict(zip(children, stored, strict=True))
    return structure.unflatten(
        from_state_dict(child, named.get(name), f"{place}.{name}")
        for name, child in children.items()
    )


def _kind(leaf: Any, with_shape: bool) -> str:
    if not hasattr(leaf, "dtype"):
        return "nothing" if leaf is None else type(leaf).__name__
    return f"{leaf.dtype}{[*leaf.shape] if with_shape else ''}"


def _children(node: Any) -> tuple[dict[str, Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}, structure


def _register(flax: Any) -> None:
    for cls in _CLASSES:
        flax.register_serialization_state(cls, to_state_dict, from_state_dict, override=True)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Flax has only a registry, and importing it here would cost every user a second."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _FLAX:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _FLAX not in sys.modules:
    sys.meta_path.insert(0, _AfterImport())
