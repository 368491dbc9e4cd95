"""`nnx.value_and_grad` for models that train in low precision."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from numfmt import training
from numfmt.nn.dot import Dot, Scaling

Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


def value_and_grad(
    fun: Callable[..., Any] | None = None,
    *,
    argnums: Argnums = 0,
    has_aux: bool = False,
    advance: bool = True,
) -> Callable[..., Any]:
    """Differentiate as `nnx.value_and_grad` does, for models that train in low precision.

    A call updates the scaling state and the other variables of all its arguments in place. A model
    that is differentiated tracks its scales even after `eval()`.

    Args:
      fun: the loss. Without it, the result is a decorator.
      argnums: as in `nnx.value_and_grad`.
      has_aux: whether `fun` returns `(loss, aux)`.
      advance: whether a call ends a step. For microbatches pass False, and call `advance` after the
        last.

    Returns:
      A function that returns `(loss, grads)`, or `((loss, aux), grads)`.

    Raises:
      ValueError: from that function, if a state was used without being threaded.

    Examples:
      >>> from numfmt.nn import LowPrecisionLinear
      >>> layer, x = LowPrecisionLinear(4, 2, rngs=nnx.Rngs(0)), jax.numpy.ones((3, 4))
      >>> loss, grads = value_and_grad(lambda layer: layer(x).sum())(layer)
      >>> grads["kernel"].shape
      (4, 2)
    """
    if fun is None:
        return functools.partial(value_and_grad, argnums=argnums, has_aux=has_aux, advance=advance)
    several = isinstance(argnums, Sequence)
    wanted = [
        each if isinstance(each, nnx.DiffState) else nnx.DiffState(each, nnx.Param)
        for each in (argnums if isinstance(argnums, Sequence) else [argnums])
    ]

    @functools.wraps(fun)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for each in wanted:
            if not -len(args) <= each.argnum < len(args):
                raise TypeError(
                    f"argnums has {each.argnum}, but {len(args)} arguments are positional"
                )
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_stateful)
        nodes = {index: leaf for index, leaf in enumerate(leaves) if _is_stateful(leaf)}
        graph, before = nnx.split(nodes)
        paths = _tracked(nodes, [args[each.argnum] for each in wanted])
        if not paths:
            return nnx.value_and_grad(fun, argnums=argnums, has_aux=has_aux)(*args, **kwargs)

        def loss(inputs: list, states: dict[str, training.DotState]) -> tuple:
            """Run `fun` on copies of the arguments. Its aux holds the variables that changed."""
            copies = nnx.merge(graph, before, copy=True)
            copied_leaves = [copies.get(index, leaf) for index, leaf in enumerate(leaves)]
            given, named = jax.tree.unflatten(structure, copied_leaves)
            given = list(given)
            for each, values in zip(wanted, inputs, strict=True):
                given[each.argnum] = jax.tree.map(
                    _with_values, given[each.argnum], values, is_leaf=_is_stateful
                )
            variables = dict(nnx.to_flat_state(nnx.state(copies)))
            for name, path in paths.items():
                variables[path].set_value(states[name])
            values_before = {path: _raw(variable) for path, variable in variables.items()}
            result = fun(*given, **named)
            value, aux = result if has_aux else (result, None)
            changed = {
                path: variable
                for path, variable in nnx.to_flat_state(nnx.state(copies, nnx.Not(Scaling)))
                if _raw(variable) is not values_before.get(path)
            }
            states = {name: _raw(variables[path]) for name, path in paths.items()}
            return value, states, (aux, changed)

        variables = dict(nnx.to_flat_state(before))
        run = training.value_and_grad(loss, has_aux=True, advance=advance)
        (value, (aux, changed)), grads, states = run(
            [_differentiable(args[each.argnum], each.filter) for each in wanted],
            {name: _raw(variables[path]) for name, path in paths.items()},
        )
        changed |= {path: states[name] for name, path in paths.items()}
        for index, state in nnx.from_flat_state(changed).items():
            nnx.update(nodes[index], state)
        value = (value, aux) if has_aux else value
        grads = tuple(grads) if several else grads[0]
        return value, grads

    return differentiated


def _is_stateful(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _raw(variable: Any) -> Any:
    return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _tracked(nodes: Any, differentiated: Any) -> dict[str, tuple]:
    """Find the paths of the scaling states that a step updates.

    A layer that is evaluating and is not differentiated, as in a teacher, is left out.
    """
    frozen = {id(n.state) for _, n in nnx.iter_graph(nodes) if isinstance(n, Dot) and n.evaluating}
    frozen -= {id(node) for _, node in nnx.iter_graph(differentiated)}
    found = nnx.to_flat_state(nnx.state(nodes, Scaling))
    return {"/".join(map(str, path)): path for path, each in found if id(each) not in frozen}


def _differentiable(argument: Any, where: Any) -> Any:
    """Replace each module in `argument` by those of its variables that the filter picks."""

    def chosen(node: Any) -> Any:
        is_graph = isinstance(node, nnx.Pytree)
        return nnx.state(node, nnx.All(where, nnx.Not(Scaling))) if is_graph else node

    return jax.tree.map(chosen, argument, is_leaf=_is_stateful)


def _with_values(node: Any, values: Any) -> Any:
    """Put differentiated values back: into a module, or in place of a plain array."""
    if not _is_stateful(node):
        return values
    nnx.update(node, values)
    return node
