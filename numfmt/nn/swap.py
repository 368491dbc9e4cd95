"""Replace the linear layers of any NNX model."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from numfmt.lossless.naming import Lossless, get_storage
from numfmt.nn.dot import Dot
from numfmt.nn.linear import QuantizedLinear
from numfmt.nn.lossless import lossless_kernels
from numfmt.ops.prepared import Weight
from numfmt.quant import QArray, quantize
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.where import Where, predicate

Model = TypeVar("Model", bound=nnx.Module)


def quantize_model(
    model: Model,
    scheme: SchemeLike,
    *,
    where: Where | None = None,
    activations: SchemeLike | None = None,
    copy: bool = True,
) -> Model:
    """Return a copy of `model` that has a `QuantizedLinear` in place of each `nnx.Linear`.

    A layer used in two places stays one layer. A subclass or layer with its own product is left
    alone, with a warning.

    Args:
      model: any NNX module.
      scheme: for the weights. `"lossless"` keeps bf16 weights exact, in the layout that suits the
        device; `"lossless-fixed"` and `"lossless-tiered"` name one.
      where: `where(name)` gets a layer's path, such as `"layers/0/mlp/up_proj"`, and says whether
        to replace it.
      activations: a scheme for each layer's input, or None to leave inputs as they are.
      copy: whether the other variables, such as biases and norms, are copied. If not, they are
        shared, and training one model moves the other.

    Returns:
      The quantized model.

    Raises:
      ValueError: if no layer is chosen.

    Examples:
      >>> model = nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0)), nnx.relu)
      >>> type(quantize_model(model, "int8").layers[0]).__name__
      'QuantizedLinear'
    """
    storage = get_storage(scheme)
    if isinstance(storage, Lossless):
        kernels = lossless_kernels(model, storage.layout, where)
        swapped = swap_linears(model, kernels, where, activations)
    else:
        swapped = swap_linears(model, lambda _, w: _quantized(w, storage), where, activations)
    return unshared(swapped, model) if copy else swapped


def _quantized(kernel: jax.Array, scheme: SchemeLike) -> QArray:
    convert = functools.partial(quantize, scheme=scheme, axis=0)
    for _axis in kernel.shape[:-2]:  # layers stacked for a scan each get their own scales
        convert = jax.vmap(convert)
    return convert(kernel)


def swap_linears(
    model: Model,
    quantized_kernel: Callable[[str, jax.Array], Weight],
    where: Where | None,
    activations: SchemeLike | None,
) -> Model:
    """Swap layers as `quantize_model(copy=False)` does, with kernels that the caller makes."""

    def swap(name: str, layer: nnx.Linear) -> QuantizedLinear:
        kernel = quantized_kernel(name, layer.kernel.get_value())
        return with_kernel(layer, kernel, activations=activations)

    return replace_layers(model, (nnx.Linear,), swap, where)


def unshared(model: Model, original: nnx.Module) -> Model:
    """Give `model` variables of its own, and a copy of each array that `original` holds too.

    A step that donates a shared array would delete the original's.
    """
    held = jax.tree.leaves(nnx.state(original))
    shared = {id(leaf) for leaf in held if isinstance(leaf, jax.Array | np.ndarray)}
    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map(lambda a: a.copy() if id(a) in shared else a, state))


def stack_of(layer: nnx.Linear | nnx.LinearGeneral) -> tuple[int, ...]:
    """Return the leading axes that `nnx.vmap` or `nnx.scan` gave a layer's kernel."""
    own = 2
    if isinstance(layer, nnx.LinearGeneral):
        own = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    return layer.kernel.shape[:-own]


def with_kernel(layer: nnx.Linear, kernel: Weight, **rounding: Any) -> QuantizedLinear:
    """Make a `QuantizedLinear` with the bias and the dtypes of `layer`, and another kernel."""
    types = {"dtype": layer.dtype, "param_dtype": layer.kernel.dtype}
    return QuantizedLinear(kernel, layer.bias, **rounding, **types)


def replace_layers(
    model: Model, kinds: tuple[type, ...], replace: Callable[[str, Any], Any], where: Where | None
) -> Model:
    """Copy `model`, with `replace(path, layer)` for each chosen layer of these kinds."""
    replaced, takes = [], predicate(where)

    def visit(path: tuple, node: Any) -> Any:
        name = "/".join(map(str, path))
        if not isinstance(node, kinds) or not takes(name):
            return node
        if _has_own_product(node, kinds):
            warnings.warn(f"{name} has its own product, so it is left alone", stacklevel=2)
            return node
        replaced.append(name)
        return replace(name, node)

    copy = nnx.recursive_map(visit, model)
    if not replaced:
        condition = "" if where is None else " that `where` accepts"
        raise ValueError(f"the model has no nnx.Linear layer{condition}")
    return copy


def _has_own_product(layer: Any, kinds: tuple[type, ...]) -> bool:
    usual = layer.dot_general in (None, jax.lax.dot_general) or isinstance(layer.dot_general, Dot)
    plain_call = any(type(layer).__call__ is kind.__call__ for kind in kinds)
    return not usual or not plain_call or getattr(layer, "dot_general_cls", None) is not None
