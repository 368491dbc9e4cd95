"""Low-precision training for Flax NNX."""

import itertools
from typing import Any

from flax import nnx

from numfmt import training
from numfmt.nn.dot import Dot, Scaling
from numfmt.nn.swap import Model, replace_layers, stack_of, unshared
from numfmt.ops.choice import Implementation
from numfmt.quant.where import Where
from numfmt.training import DotState, Recipe
from numfmt.training.dot_state import init_stack


class LowPrecisionLinear(nnx.Linear):
    """An `nnx.Linear` whose product, and both products of its gradient, follow a recipe.

    Each call notes its amaxes, unless `model.eval()` or a view has frozen the state.

    Args:
      in_features: the size of the input.
      out_features: the size of the output.
      recipe: how the tensors are scaled.
      rngs: for the initial weights, and for stochastic rounding.
      implementation: as in `matmul`.
      **options: as for `nnx.Linear`.

    Examples:
      >>> import jax.numpy as jnp
      >>> LowPrecisionLinear(4, 2, rngs=nnx.Rngs(0))(jnp.ones((3, 4))).shape
      (3, 2)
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
    """Make each `nnx.Linear` and `nnx.LinearGeneral` of a model follow a recipe.

    Args:
      model: any NNX module. It is not changed.
      recipe: how the tensors are scaled.
      where: as in `quantize_model`.
      implementation: as in `matmul`.
      copy: whether the result has copies of the model's variables. If not, the two share them, and
        training one moves the other.

    Returns:
      The converted model, for `value_and_grad`. Its parameters keep their paths.

    Raises:
      ValueError: if no layer is chosen.

    Examples:
      >>> model = convert_for_training(nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0))))
      >>> list(scaling_states(model))
      ['layers/0']
    """
    numbers = itertools.count()

    def convert(_: str, layer: nnx.Linear | nnx.LinearGeneral) -> nnx.Module:
        state = init_stack(recipe, next(numbers), stack_of(layer))
        layer.dot_general = nnx.data(Dot(state, implementation))
        layer.precision = None
        return layer

    converted = replace_layers(model, (nnx.Linear, nnx.LinearGeneral), convert, where)
    return unshared(converted, model) if copy else converted


def advance(model: nnx.Module) -> None:
    """End a step for every converted layer, after calls of `value_and_grad(advance=False)`.

    Args:
      model: it is updated in place.

    Raises:
      ValueError: if the model has no converted layer.
    """
    nnx.update(model, training.advance(nnx.state(model, Scaling)))


def scaling_states(model: nnx.Module) -> dict[str, DotState]:
    """Return the `DotState` of each converted layer of `model`, by the layer's path."""
    variables = nnx.to_flat_state(nnx.state(model, Scaling))
    return {"/".join(map(str, path[:-2])): each.get_raw_value() for path, each in variables}
