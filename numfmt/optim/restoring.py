"""`restore_state`: an optimizer's state from the nested dicts in which a checkpoint holds it."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from numfmt.optim import moments
from numfmt.optim.moments import EIGHT_BITS, Moment, is_moment
from numfmt.quant import get_scheme
from numfmt.quant.scheme import SchemeLike

Tree = TypeVar("Tree")
Path = tuple[str, ...]


def restore_state(target: Tree, stored: object, scheme: SchemeLike = EIGHT_BITS) -> Tree:
    """Fill a state of `quantize_state` from a checkpoint that was read with no target.

    An array that was rounded when it was saved, and that `target` holds in full precision, is
    decoded. So this opens a state from a release that rounded more of it.

    Args:
      target: a state from `optimizer.init`, or any pytree that holds one. It may be abstract.
      stored: the same tree, from Orbax's `restore(path)` or Flax's `msgpack_restore`.
      scheme: the one that `quantize_state` was given.

    Returns:
      A tree like `target`, with the stored values.

    Raises:
      ValueError: if an array is missing or left over, or has another shape or type.

    Examples:
      >>> import optax
      >>> from flax import serialization
      >>> from numfmt.optim import quantize_state
      >>> state = quantize_state(optax.adam(1e-3)).init(jnp.ones(256))
      >>> stored = serialization.msgpack_restore(serialization.to_bytes(state))
      >>> type(restore_state(state, stored)).__name__
      'QuantizedState'
    """
    scheme = get_scheme(scheme)
    unused = _by_path(stored)

    def take_leaf(path: Path, like: Any, is_packed: bool) -> Any:
        name = "/".join(path)
        if path not in unused:
            raise ValueError(f"the stored state lacks {name}")
        value = unused.pop(path)
        if not hasattr(like, "shape"):
            return value
        value = jnp.asarray(value)
        if value.shape != like.shape or (is_packed and value.dtype != like.dtype):
            raise ValueError(
                f"{name} is stored as {value.dtype}{list(value.shape)}, "
                f"but the target has {like.dtype}{list(like.shape)}"
            )
        return value

    def take_moment(path: Path, like: Moment) -> Moment:
        return jax.tree.map_with_path(
            lambda keys, leaf: take_leaf(path + _names(keys), leaf, is_packed=True), like
        )

    def restored(keys: KeyPath, like: Any) -> Any:
        path = _names(keys)
        if is_moment(like):
            return take_moment(path, like)
        if (*path, "is_root") not in unused:
            return take_leaf(path, like, is_packed=False)
        # This array was saved rounded, but the target holds it in full precision.
        saved_as, _ = jax.eval_shape(
            lambda x: moments.rounded(x, None, scheme, jax.random.key(0)), like
        )
        return moments.decoded(take_moment(path, saved_as)).astype(like.dtype)

    state = jax.tree.map_with_path(restored, target, is_leaf=is_moment)
    if unused:
        raise ValueError(f"the target has no place for the stored {'/'.join(min(unused))}")
    return state


def has_stored_moments(state: object) -> bool:
    """Tell whether a moment is a nested dict, as `from_bytes` or `nnx.Optimizer` may leave it."""
    paths = [path for path, _ in jax.tree.leaves_with_path(state, is_leaf=is_moment)]
    return any(_names(path[-1:]) == ("is_root",) for path in paths)


def _by_path(tree: object) -> dict[Path, Any]:
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _names(path: KeyPath) -> Path:
    """Spell a path's keys as text, which is the same for a field, an index and a dict's key."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
