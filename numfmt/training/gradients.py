"""`value_and_grad`: the loss, the gradients and the new state, as three separate things."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.quant.platforms import is_traced
from numfmt.training import counters, misuse, recipes
from numfmt.training.recipes import DotState


def value_and_grad(
    fun: Callable[..., tuple], *, has_aux: bool = False, advance: bool = True
) -> Callable[..., tuple[Any, Any, Any]]:
    """Differentiate `fun(params, state, ...) -> (loss, state)` with respect to `params`.

    The result takes the same arguments and returns `(loss, grads, state)`. `state` is any pytree
    that holds `DotState`s. Each must be threaded through all its uses and returned; otherwise the
    call raises, under `jit` when it runs. If `params` has leaves such as functions, as an Equinox
    model does, only its float arrays are differentiated, and every other gradient is None.

    Args:
      fun: the loss.
      has_aux: if true, `fun` returns `(loss, state, aux)` and the result
        `((loss, aux), grads, state)`.
      advance: whether the call ends a step. For microbatches pass False, and call `advance` after
        the last.

    Returns:
      The function that differentiates `fun`.

    Raises:
      ValueError: from that function, if there is no state, or one was not threaded.
    """

    @functools.wraps(fun)
    def differentiated(params: Any, state: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        before = dot_states(state)
        if not before:
            raise ValueError("the second argument holds no state from recipe.init_dot()")
        for each in before:
            recipes.check_dot_types(each)
        if any(each._probe is not None for each in before):
            raise ValueError("a state cannot pass through two nested calls of value_and_grad")

        moving, merged = _partitioned(params)

        def probed(moving: Any, probes: list[jax.Array]) -> tuple[tuple, tuple]:
            carried = [
                dataclasses.replace(s, _probe=p) for s, p in zip(before, probes, strict=True)
            ]
            given = _replaced(state, carried)
            result = fun(merged(moving), given, *args, **kwargs)
            loss, returned, *aux = _checked(result, given, has_aux)
            after = dot_states(returned)
            plain = _replaced(returned, [dataclasses.replace(s, _probe=None) for s in after])
            return (loss, [s._probe for s in after]), (plain, aux)

        zeros = [jnp.zeros_like(each.grad._this_step)[..., None] for each in before]
        (loss, _), pull_back, (state, aux) = jax.vjp(probed, moving, zeros, has_aux=True)
        seeds = jnp.ones_like(loss), zeros
        (grads, probes), backward = _pulled_back(pull_back, seeds)

        after = dot_states(state)
        faults = dict(zip(_names(state), map(misuse.is_broken, probes, before, after), strict=True))
        broken = misuse.checked(faults, backward)
        state = _replaced(
            state, [_ended(*each, advance) for each in zip(after, probes, broken, strict=True)]
        )
        return (loss, *aux) if has_aux else loss, grads, state

    return differentiated


def _partitioned(params: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What to differentiate, with None for each other leaf; and the way back to `params`."""
    structure: Any
    leaves, structure = jax.tree.flatten(params)
    arrays = jax.Array | np.ndarray | np.generic
    if all(isinstance(leaf, arrays | float | complex) for leaf in leaves):
        return params, lambda params: params
    chosen = [isinstance(a, arrays) and jnp.issubdtype(a.dtype, jnp.inexact) for a in leaves]
    pairs = list(zip(leaves, chosen, strict=True))

    def merged(moving: Any) -> Any:
        given = iter(jax.tree.leaves(moving))
        return structure.unflatten(next(given) if moves else leaf for leaf, moves in pairs)

    return structure.unflatten(leaf if moves else None for leaf, moves in pairs), merged


def _is_dot_state(node: Any) -> bool:
    return isinstance(node, DotState)


def dot_states(tree: Any) -> list[DotState]:
    return list(filter(_is_dot_state, jax.tree.leaves(tree, is_leaf=_is_dot_state)))


def _names(tree: Any) -> list[str]:
    paths = jax.tree.leaves_with_path(tree, is_leaf=_is_dot_state)
    return [f"state{jax.tree_util.keystr(path)}" for path, node in paths if _is_dot_state(node)]


def _replaced(tree: Any, states: list[DotState]) -> Any:
    new = iter(states)
    return jax.tree.map(lambda n: next(new) if _is_dot_state(n) else n, tree, is_leaf=_is_dot_state)


def _checked(result: Any, given: Any, has_aux: bool) -> tuple:
    if not isinstance(result, tuple) or len(result) != 2 + has_aux:
        raise TypeError(f"the function must return (loss, state{', aux' * has_aux})")
    if jnp.ndim(result[0]):
        raise TypeError(f"the loss must be a scalar, not of shape {jnp.shape(result[0])}")
    shapes = [jax.tree.map(jnp.shape, dot_states(tree)) for tree in (given, result[1])]
    if jax.tree.flatten(shapes[0]) != jax.tree.flatten(shapes[1]):
        raise ValueError(
            "the function must return the state with the structure and shapes that it was given; "
            "under vmap, give a shared state None in both in_axes and out_axes"
        )
    return result


def _pulled_back(pull_back: Any, seeds: Any) -> tuple[Any, Any]:
    """The cotangents; and while tracing, the backward pass as a jaxpr."""
    if not is_traced((pull_back, seeds)):
        return pull_back(seeds), None
    once = jax.jit(lambda pull_back, seeds: pull_back(seeds))
    return once(pull_back, seeds), once.trace(pull_back, seeds).jaxpr.jaxpr


@functools.partial(jax.jit, static_argnums=3)
def _ended(state: DotState, probe: jax.Array, broken: jax.Array, advance: bool) -> DotState:
    """With its gradient's counts. Those depend on the check, so that it cannot be dropped."""
    seen = jnp.where(broken, jnp.inf, probe[..., 0])
    grad = dataclasses.replace(state.grad, _this_step=counters.added(state.grad._this_step, seen))
    state = dataclasses.replace(state, grad=grad)
    return recipes.advance(state) if advance else state
