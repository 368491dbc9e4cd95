"""`value_and_grad`: the loss, the gradients and the new state, as three separate things."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from numfmt.quant.platforms import is_traced
from numfmt.training import counters, dot_state, misuse
from numfmt.training.dot_state import DotState, Tree, dot_states_by_path, is_dot_state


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
      TypeError: from that function, if `fun` does not return a scalar loss and the state.

    Examples:
      >>> import numfmt as nf
      >>> def loss(w, state, x):
      ...     return nf.training.dot_general(x, w, (([0], [0]), ([], [])), state=state)
      >>> state = nf.DelayedScaling().init_dot()
      >>> value, grads, state = value_and_grad(loss)(jnp.ones(2), state, jnp.full(2, 3.0))
      >>> float(value), float(state.lhs.history[0]), float(state.grad.history[0])
      (6.0, 3.0, 1.0)
    """

    @functools.wraps(fun)
    def differentiated(params: Any, state: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        before = dot_states(state)
        if not before:
            raise ValueError("the second argument holds no state from recipe.init_dot()")
        for each in before:
            dot_state.check_dot_types(each)
        if any(each._probe is not None for each in before):
            raise ValueError("a state cannot pass through two nested calls of value_and_grad")

        trainable, merge = _partitioned(params)

        def probed(trainable: Any, probes: list[jax.Array]) -> tuple[tuple, tuple]:
            """Run `fun` with a probe in each state, and return the probes beside the loss."""
            given = _with_probes(state, probes)
            result = fun(merge(trainable), given, *args, **kwargs)
            _check_result(result, given, has_aux)
            loss, returned, *aux = result
            returned_probes = [each._probe for each in dot_states(returned)]
            returned = _with_probes(returned, [None] * len(probes))
            return (loss, returned_probes), (returned, aux)

        zeros = [jnp.zeros_like(each.grad._this_step)[..., None] for each in before]
        (loss, _), pull_back, (state, aux) = jax.vjp(probed, trainable, zeros, has_aux=True)
        (grads, gradient_counts), backward = _pulled_back(pull_back, (jnp.ones_like(loss), zeros))

        after = dot_states(state)
        names = [f"state{jax.tree_util.keystr(path)}" for path in dot_states_by_path(state)]
        faults = map(misuse.is_broken, gradient_counts, before, after)
        broken = misuse.checked(dict(zip(names, faults, strict=True)), backward)
        finished = [
            _finished(*each, advance) for each in zip(after, gradient_counts, broken, strict=True)
        ]
        value = (loss, *aux) if has_aux else loss
        return value, grads, _replaced(state, finished)

    return differentiated


def dot_states(tree: object) -> list[DotState]:
    """List every `DotState` in a pytree."""
    return list(filter(is_dot_state, jax.tree.leaves(tree, is_leaf=is_dot_state)))


def _partitioned(params: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """Put None for each leaf that has no gradient. Also return a function that puts those back."""
    structure: Any
    leaves, structure = jax.tree.flatten(params)
    arrays = jax.Array | np.ndarray | np.generic
    if all(isinstance(leaf, arrays | float | complex) for leaf in leaves):
        return params, lambda params: params

    def is_trainable(leaf: Any) -> bool:
        return isinstance(leaf, arrays) and jnp.issubdtype(leaf.dtype, jnp.inexact)

    def merge(trainable: Tree) -> Tree:
        given = iter(jax.tree.leaves(trainable))
        return structure.unflatten(next(given) if is_trainable(leaf) else leaf for leaf in leaves)

    return structure.unflatten(leaf if is_trainable(leaf) else None for leaf in leaves), merge


def _replaced(tree: Tree, states: list[DotState]) -> Tree:
    """Put `states` in place of the tree's own, in the order of `dot_states`."""
    remaining = iter(states)
    return jax.tree.map(
        lambda node: next(remaining) if is_dot_state(node) else node, tree, is_leaf=is_dot_state
    )


def _with_probes(tree: Tree, probes: Sequence[jax.Array | None]) -> Tree:
    pairs = zip(dot_states(tree), probes, strict=True)
    return _replaced(tree, [dataclasses.replace(state, _probe=probe) for state, probe in pairs])


def _check_result(result: object, given_state: object, has_aux: bool) -> None:
    parts = ("loss", "state", "aux") if has_aux else ("loss", "state")
    if not isinstance(result, tuple) or len(result) != len(parts):
        raise TypeError(f"the function must return ({', '.join(parts)})")
    loss, returned_state = result[:2]
    if jnp.ndim(loss):
        raise TypeError(f"the loss must be a scalar, not of shape {jnp.shape(loss)}")
    given_shapes = jax.tree.map(jnp.shape, dot_states(given_state))
    returned_shapes = jax.tree.map(jnp.shape, dot_states(returned_state))
    if jax.tree.flatten(given_shapes) != jax.tree.flatten(returned_shapes):
        raise ValueError(
            "the function must return the state with the structure and shapes that it was given; "
            "under vmap, give a shared state None in both in_axes and out_axes"
        )


def _pulled_back(pull_back: Callable[[tuple], tuple], seeds: tuple) -> tuple[tuple, Jaxpr | None]:
    """Run the backward pass. Return its cotangents and, while tracing, its jaxpr."""
    if not is_traced((pull_back, seeds)):
        return pull_back(seeds), None
    traced_once = jax.jit(lambda pull_back, seeds: pull_back(seeds))
    return traced_once(pull_back, seeds), traced_once.trace(pull_back, seeds).jaxpr.jaxpr


@functools.partial(jax.jit, static_argnums=3)
def _finished(state: DotState, counts: jax.Array, broken: jax.Array, advance: bool) -> DotState:
    """Note the gradient's counts in `state`, and end the step if `advance` is set."""
    # The counts depend on the check, so that the compiler cannot drop it.
    counts = jnp.where(broken, jnp.inf, counts[..., 0])
    grad = dataclasses.replace(state.grad, _this_step=counters.added(state.grad._this_step, counts))
    state = dataclasses.replace(state, grad=grad)
    return dot_state.advance(state) if advance else state
