"""Low-precision training for Flax NNX."""

import itertools
from typing import Any

import jax
from flax import nnx

from numfmt import training
from numfmt.nn.dot import Dot, Scaling
from numfmt.nn.swap import Model, replace_layers, stack_of, unshared
from numfmt.ops.choice import Implementation
from numfmt.quant.where import Where
from numfmt.training import DotState, Recipe


class LowPrecisionLinear(nnx.Linear):
    """An `nnx.Linear` whose three products follow `recipe`; other options are `nnx.Linear`'s.

    Each call notes its amaxes, unless `model.eval()` or a view has frozen the state.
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
    where: Where | None = None,
    implementation: Implementation | None = None,
    copy: bool = True,
) -> Model:
    """`model` with each `nnx.Linear` and `nnx.LinearGeneral` following `recipe`.

    The result has copies of `model`'s variables, under the same paths. With `copy=False` the two
    share them, so training one moves the other. `where` is as in `quantize_model`.

    Returns:
      The converted model, for `value_and_grad`.

    Raises:
      ValueError: if no layer is chosen.
    """
    root, numbers = jax.random.key(getattr(recipe, "seed", 0)), itertools.count()

    def convert(_: str, layer: Any) -> Any:
        stack, init = stack_of(layer), recipe.init_dot
        key = jax.random.fold_in(root, next(numbers))
        for _size in stack:  # layers stacked for a scan each get their own
            init = jax.vmap(init)
        state = init(jax.random.split(key, stack) if stack else key)
        layer.dot_general, layer.precision = nnx.data(Dot(state, implementation)), None
        return layer

    converted = replace_layers(model, (nnx.Linear, nnx.LinearGeneral), convert, where)
    return unshared(converted, model) if copy else converted


def advance(model: nnx.Module) -> None:
    """End a step for every layer of `model`, in place."""
    nnx.update(model, training.advance(nnx.state(model, Scaling)))


def scaling_states(model: nnx.Module) -> dict[str, DotState]:
    """Each converted layer's state, by its path."""
    variables = nnx.to_flat_state(nnx.state(model, Scaling))
    return {"/".join(map(str, path[:-2])): each.get_raw_value() for path, each in variables}
