"""Low-precision training for Flax NNX."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from numfmt import training
from numfmt.nn.dot import Dot, Scaling
from numfmt.nn.swap import Filter, Model, replace_layers
from numfmt.ops.choice import Implementation
from numfmt.training import DotState, Recipe


class LowPrecisionLinear(nnx.Linear):
    """An `nnx.Linear` whose three products follow `recipe`; other options are `nnx.Linear`'s.

    Each call notes its amaxes, unless `model.eval()` has frozen the state.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        recipe: Recipe = training.DelayedScaling(),  # noqa: B008
        *,
        rngs: nnx.Rngs,
        implementation: Implementation | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, rngs=rngs, **options)
        self.dot_general = nnx.data(Dot(recipe.init_dot(rngs.params()), implementation))


def convert_for_training(
    model: Model,
    recipe: Recipe = training.DelayedScaling(),  # noqa: B008
    *,
    where: Filter | None = None,
    implementation: Implementation | None = None,
) -> Model:
    """A copy of `model` in which each `nnx.Linear` and `nnx.LinearGeneral` follows `recipe`.

    The copy shares its parameters with `model`, under the same paths. `where` is as in
    `quantize_model`.
    """
    root, numbers = jax.random.key(getattr(recipe, "seed", 0)), itertools.count()

    def convert(_: str, layer: Any) -> Any:
        state = recipe.init_dot(jax.random.fold_in(root, next(numbers)))
        if isinstance(layer, nnx.Linear):  # layers stacked for a scan each get their own
            for size in reversed(layer.kernel.shape[:-2]):
                state = jax.tree.map(lambda leaf, n=size: leaf[None].repeat(n, 0), state)
        layer.dot_general, layer.precision = nnx.data(Dot(state, implementation)), None
        return layer

    return replace_layers(model, (nnx.Linear, nnx.LinearGeneral), convert, where)


def value_and_grad(
    fun: Callable[..., Any], *, has_aux: bool = False, advance: bool = True
) -> Callable[..., tuple[Any, Any]]:
    """As `nnx.value_and_grad` of `fun(model, ...)`, for a model that trains in low precision.

    It returns `(loss, grads)`, or `((loss, aux), grads)`, and updates the model's scaling state and
    other variables in place. For microbatches pass `advance=False`, and call `advance` last.
    """

    @functools.wraps(fun)
    def differentiated(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        graph, (params, rest) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)

        def loss(params: Any, rest: Any) -> tuple:
            copy = nnx.merge(graph, params, rest, copy=True)
            result = fun(copy, *args, **kwargs)
            value, *aux = result if has_aux else [result]
            return value, nnx.state(copy, nnx.Not(nnx.Param)), *aux

        run = training.value_and_grad(loss, has_aux=has_aux, advance=advance)
        value, grads, rest = run(params, rest)
        nnx.update(model, rest)
        return value, grads

    return differentiated


def advance(model: nnx.Module) -> None:
    """End a step for every layer of `model`, in place."""
    nnx.update(model, training.advance(nnx.state(model, Scaling)))


def scaling_states(model: nnx.Module) -> dict[str, DotState]:
    """Each converted layer's state, by its path."""
    variables = nnx.to_flat_state(nnx.state(model, Scaling))
    return {"/".join(map(str, path[:-2])): variable.get_value() for path, variable in variables}
