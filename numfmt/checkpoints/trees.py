"""Any pytree as named tensors, and back.

A tensor's name is its path in the tree, with slashes between the keys. A file's `tree` describes
the nesting in JSON. A node of it is null, or has one of these keys: `tensor`, with a name; `list`
or `tuple`, with nodes; or `dict`, with pairs of a key and a node. A node of any other class is
described as a dict of its fields, so that reading a file never runs code that the file names.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from numfmt.checkpoints.conventions.own import Tensor
from numfmt.tracing.program import Packed
from numfmt.transforms.lora import Adapter

PyTree = Any
Node = dict[str, Any] | None
_ROOT = "params"  # the name of a tree that is one tensor
_SHOWN = 3


def named_tensors(tree: PyTree) -> dict[str, Tensor]:
    """Gives a tree's tensors by their names, in the order of its leaves."""
    tensors = {}
    for path, tensor in jax.tree.leaves_with_path(tree, _is_whole):
        name = _name(path)
        if name in tensors:
            raise ValueError(f"two leaves of the tree would both be named {name}")
        tensors[name] = tensor
    return tensors


def is_flat(tree: PyTree) -> bool:
    """Says whether a tree is a mapping of names to tensors, whose nesting needs no description."""
    return isinstance(tree, Mapping) and all(
        isinstance(name, str) and _is_tensor(value) for name, value in tree.items()
    )


def described(tree: PyTree, path: jax.tree_util.KeyPath = ()) -> Node:
    """Describes a tree's nesting in JSON."""
    if tree is None:
        return None
    if _is_tensor(tree):
        return {"tensor": _name(path)}
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree)
    nodes = [described(child, (*path, *keys)) for keys, child in children]
    if type(tree) in (list, tuple):
        return {type(tree).__name__: nodes}
    keys = [_json_key(key) for (key,), _ in children]
    return {"dict": [*zip(keys, nodes, strict=True)]}


def rebuilt(node: Node, tensors: Mapping[str, Tensor]) -> PyTree:
    """Nests the tensors as `described` says, in dicts, lists and tuples."""
    if node is None:
        return None
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: rebuilt(child, tensors) for key, child in content}
    sequence = {"list": list, "tuple": tuple}[kind]
    return sequence(rebuilt(child, tensors) for child in content)


def shaped_like(like: PyTree, tensors: Mapping[str, Tensor], source: object) -> PyTree:
    """Gives `like` with each of its tensors replaced by the one of that name.

    Raises:
      ValueError: if the names or the shapes differ.
    """
    expected = named_tensors(like)
    missing = [name for name in expected if name not in tensors]
    extra = [name for name in tensors if name not in expected]
    misshapen = [
        f"{name} is {_shape_text(tensors[name])}, and not {_shape_text(tensor)}"
        for name, tensor in expected.items()
        if name in tensors and _shape_text(tensors[name]) != _shape_text(tensor)
    ]
    kinds = {"it lacks": missing, "it also has": extra, "its": misshapen}
    faults = [f"{words} {_first_few(found)}" for words, found in kinds.items() if found]
    if faults:
        raise ValueError(f"{source} does not match `like`: {'; '.join(faults)}")
    structure = jax.tree.structure(like, _is_whole)
    return jax.tree.unflatten(structure, [tensors[name] for name in expected])


def _is_whole(node: object) -> bool:
    """Says whether a node is stored as one value, though it has leaves of its own."""
    return isinstance(node, Packed | Adapter)


def _is_tensor(node: object) -> bool:
    return _is_whole(node) or jax.tree_util.all_leaves([node])


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") if path else _ROOT


def _json_key(key: object) -> str | int:
    if isinstance(key, jax.tree_util.DictKey) and isinstance(key.key, int):
        return key.key
    return _name((key,))


def _shape_text(tensor: Tensor) -> str:
    if isinstance(tensor, Adapter):
        return f"an adapter of shapes {tensor.a.shape} and {tensor.b.shape}"
    return f"of shape {tuple(np.shape(tensor))}"


def _first_few(items: list[str]) -> str:
    shown = ", ".join(items[:_SHOWN])
    return f"{shown} and {len(items) - _SHOWN} more" if len(items) > _SHOWN else shown
