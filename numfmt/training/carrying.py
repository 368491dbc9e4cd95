"""`carry_over`: changing the recipe in the middle of a run."""

import dataclasses

import jax
import jax.numpy as jnp

from numfmt.training.casts import Delayed
from numfmt.training.dot_state import FIELD_OF, DotState, Tree, dot_states_by_path, is_dot_state
from numfmt.training.state import ScalingState, check_types, next_or_same


def carry_over(old: object, new: Tree) -> Tree:
    """Give the states of a new recipe the amaxes that those of an earlier one have seen.

    States are matched by their paths. A window keeps as many of the newest amaxes as it holds, and
    the scale follows from them by the new recipe's rule. A state of `new` that has no match starts
    afresh. Call this between steps.

    Args:
      old: a `DotState`, or any pytree that holds some.
      new: the same for the new recipe, as from `init_dot` or a transform's `init`.

    Returns:
      `new`, with the amaxes of `old`.

    Raises:
      ValueError: if no path is in both, or two matching states are stacked differently.

    Examples:
      >>> import numfmt as nf
      >>> old = nf.CurrentScaling().init_dot()
      >>> x, dimensions = jnp.full(4, 896.0), (([0], [0]), ([], []))
      >>> old = nf.training.advance(nf.training.dot_general(x, x, dimensions, state=old)[1])
      >>> float(carry_over(old, nf.DelayedScaling().init_dot()).lhs.scale)
      2.0
    """
    earlier = dot_states_by_path(old)
    if not earlier.keys() & dot_states_by_path(new).keys():
        raise ValueError("no scaling state has the same path in the old tree and in the new one")

    def carried(path: jax.tree_util.KeyPath, node: object) -> object:
        if not isinstance(node, DotState) or path not in earlier:
            return node
        source = earlier[path]
        if source.lhs.amax.shape != node.lhs.amax.shape:
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} is a stack of {source.lhs.amax.shape} in the "
                f"old tree, and of {node.lhs.amax.shape} in the new one"
            )
        # The old key goes on, so that the run does not repeat its random bits.
        keeps_key = node._key is not None and source._key is not None
        tensors = {
            name: _with_history(
                getattr(node, name), getattr(source, name), node.recipe._delay(role)
            )
            for role, name in FIELD_OF.items()
        }
        key = source._key if keeps_key else node._key
        return dataclasses.replace(node, _key=key, **tensors)  # type: ignore[arg-type]

    return jax.tree.map_with_path(carried, new, is_leaf=is_dot_state)


def _with_history(new: ScalingState, old: ScalingState, delay: Delayed) -> ScalingState:
    """Give `old` the window and the format of `new`, and the amax that `delay` then finds."""
    check_types(old)
    if new.amax.ndim:
        return jax.vmap(lambda new, old: _with_history(new, old, delay))(new, old)
    newest = old.history[: len(new.history)]
    history = jnp.pad(newest, (0, len(new.history) - len(newest)))
    amax = delay.next_amax(history)
    amax = next_or_same(amax, new.amax, new.element)
    return dataclasses.replace(old, history=history, amax=amax, element=new.element)
