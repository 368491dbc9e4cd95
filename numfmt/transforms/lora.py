"""LoRA (Hu et al., 2021) on a frozen base, which may be packed."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.lossless import Compressed, decompress
from numfmt.quant import QArray, dequantize
from numfmt.quant.conversion import quantize_like
from numfmt.quant.qarray import static
from numfmt.quant.serialization import serializable
from numfmt.quant.trees import traced_like, weights_of
from numfmt.quant.where import Where
from numfmt.tracing.matrices import Matmul
from numfmt.tracing.program import Packed, is_packed
from numfmt.tracing.substitutes import Along, Substitute, Together, sizes
from numfmt.tracing.views import Factors


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """A low-rank change to one weight: `scale * (a * b).sum(-1)`.

    Attributes:
      a: has the weight's axes and then the rank, with length 1 along the output axes.
      b: the same, with length 1 along the input axes.
      scale: LoRA's `alpha / rank`.
    """

    a: jax.Array
    b: jax.Array
    scale: float = static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted(Packed):
    """A weight and its adapter, which `transform` takes as one parameter."""

    base: Any
    adapter: Adapter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


def init_lora(
    params: Any,
    rank: int,
    key: jax.Array,
    *,
    like: tuple[Any, ...],
    alpha: float | None = None,
    where: Where | None = None,
) -> dict[str, Adapter]:
    """Make an adapter for each weight of a function. At first the adapters change nothing.

    Args:
      params: the function's parameters, dense or packed.
      rank: the rank of each change.
      key: seeds each adapter's first factor. The second starts at zero.
      like: `(apply, *args)`. The weights are those that `apply(params, *args)` multiplies by or
        looks up.
      alpha: each change is scaled by `alpha / rank`. By default it is not scaled.
      where: gets a weight's path, and says whether to adapt it.

    Returns:
      The adapters by their weights' paths. They are a pytree of float32 arrays to train.

    Raises:
      ValueError: if no weight is chosen, or the rank is not positive.

    Examples:
      >>> apply = lambda params, x: x @ params["w"]
      >>> params = {"w": jnp.ones((32, 8))}
      >>> adapters = init_lora(params, 2, jax.random.key(0), like=(apply, jnp.ones(32)))
      >>> adapters["w"].a.shape, adapters["w"].b.shape
      ((32, 1, 2), (1, 8, 2))
    """
    if rank < 1:
        raise ValueError(f"the rank must be positive, not {rank}")
    scale = 1.0 if alpha is None else alpha / rank
    program = traced_like(params, like)
    adapters = {}
    for index, axes in weights_of(program, where, packed=True).items():
        shape = program.avals[index].shape
        a_shape = [1 if axis in axes.outputs else size for axis, size in enumerate(shape)]
        b_shape = [1 if axis in axes.inputs else size for axis, size in enumerate(shape)]
        inputs = math.prod(shape[axis] for axis in axes.inputs)
        a = jax.random.normal(jax.random.fold_in(key, index), (*a_shape, rank), jnp.float32)
        b = jnp.zeros((*b_shape, rank), jnp.float32)
        adapters[program.paths[index]] = Adapter(a / inputs**0.5, b, scale)
    return adapters


def with_lora(params: Any, adapters: Mapping[str, Adapter]) -> Any:
    """Pair each weight with its adapter, for `transform`. Gradients flow to the adapters.

    Args:
      params: the parameters that `init_lora` was given, or others of the same shapes.
      adapters: as from `init_lora`.

    Returns:
      A tree of the same structure. Nothing is copied or decoded.

    Raises:
      ValueError: if an adapter names no parameter.

    Examples:
      >>> import numfmt as nf
      >>> apply = lambda params, x: x @ params["w"]
      >>> params, x = {"w": jnp.ones((32, 8))}, jnp.ones(32)
      >>> adapters = init_lora(params, 2, jax.random.key(0), like=(apply, x))
      >>> float(nf.transform(apply)(with_lora(params, adapters), x)[0])
      32.0
    """
    return _map_adapted(lambda name, base, adapter: Adapted(base, adapter), params, adapters)


def merge_lora(params: Any, adapters: Mapping[str, Adapter], *, requantize: bool = False) -> Any:
    """Add each adapter's change to its weight, so that the adapters are no longer needed.

    A dense weight stays dense, in its dtype. A lossless one becomes a dense bf16 array, and a
    `QArray` a float32 array.

    Args:
      params: the base, before `with_lora` or `prepare`.
      adapters: as from `init_lora`.
      requantize: if true, each adapted `QArray` is rounded to nearest again, with new scales. It
        keeps its scheme and its axes, and any rotation, permutation and channel scales. That
        rounding can erase a change that is small beside the scheme's steps.

    Returns:
      A tree of the same structure. Weights with no adapter are returned as they are.

    Raises:
      ValueError: if an adapter names no parameter, or was made for one of another shape.
      TypeError: if an adapted weight is prepared, or already holds an adapter.

    Examples:
      >>> adapters = {"w": Adapter(jnp.ones((2, 1, 1)), jnp.ones((1, 2, 1)), scale=0.5)}
      >>> merge_lora({"w": jnp.eye(2)}, adapters)["w"].tolist()
      [[1.5, 0.5], [0.5, 1.5]]
    """
    return _map_adapted(functools.partial(_merged, requantize=requantize), params, adapters)


def _map_adapted(
    function: Callable[[str, Any, Adapter], Any], params: Any, adapters: Mapping[str, Adapter]
) -> Any:
    """Replace each weight that has an adapter with `function(name, weight, adapter)`."""
    unused = dict(adapters)

    def visit(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "params"
        return function(name, leaf, unused.pop(name)) if name in unused else leaf

    tree = jax.tree.map_with_path(visit, params, is_leaf=is_packed)
    if unused:
        raise ValueError(f"there is an adapter for {min(unused)}, but no such parameter")
    return tree


def _merged(name: str, base: Any, adapter: Adapter, requantize: bool) -> jax.Array | QArray:
    if is_packed(base) and not isinstance(base, QArray | Compressed):
        raise TypeError(
            f"{name} is prepared or already adapted; merge into the parameters that it came from"
        )
    change = adapter.scale * jnp.einsum("...r,...r->...", adapter.a, adapter.b, precision="highest")
    if change.shape != base.shape:
        raise ValueError(f"{name} has shape {base.shape}, but its adapter is for {change.shape}")
    if isinstance(base, QArray):
        values = dequantize(base) + change
        return quantize_like(values, base) if requantize else values
    dense = decompress(base) if isinstance(base, Compressed) else jnp.asarray(base)
    wide = jnp.float64 if dense.dtype == jnp.float64 else jnp.float32
    return (dense.astype(wide) + change.astype(wide)).astype(dense.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank(Together):
    """The substitute for an adapted weight. Its parts are the base and the two factors."""

    @classmethod
    def of(cls, base: Substitute, adapter: Adapter) -> "LowRank":
        def along_its_axes(factor: jax.Array) -> Along:
            axes = frozenset(axis for axis, size in enumerate(factor.shape[:-1]) if size > 1)
            return Along(factor, axes)

        a = along_its_axes(adapter.a * adapter.scale)
        b = along_its_axes(adapter.b)
        return cls((jax.lax.stop_gradient(base), a, b))

    def dense(self, factors: Factors) -> jax.Array:
        base, a, b = self.parts
        change = jnp.einsum("...r,...r->...", a.spread(factors), b.spread(factors))
        return base.dense(factors).reshape(sizes(factors)).astype(change.dtype) + change

    def change(self, product: Matmul) -> jax.Array:
        """Compute what the adapter adds to the product, without forming the dense change."""
        x = product.x
        summed = product.origins(product.inputs)
        # A tied weight is used both ways, so either factor may be the one that meets the inputs.
        a, b = sorted(self.parts[1:], key=lambda part: not summed <= part.origins)
        if not summed <= a.origins or summed & b.origins:
            raise ValueError("its adapter was made for other contracted axes")

        def matrices(part: Along, lacks: list[int]) -> jax.Array:
            """Return `[batch, inputs, outputs, rank]`, broadcast along all but what it `lacks`."""
            array = part.spread(product.factors)
            shape = sizes(product.factors)
            for place in lacks:
                shape[place] = array.shape[place]
            array = jnp.broadcast_to(array, (*shape, array.shape[-1]))
            return product.matrices(array).astype(x.dtype)

        left = matrices(a, product.outputs)
        right = matrices(b, product.inputs)[:, 0]
        if left.shape[2] == 1:
            return (x @ left[:, :, 0]) @ right.mT
        # Experts that all see every row have a first factor each.
        return jnp.einsum("bmk,bknr,bnr->bmn", x, matrices(a, []), right)
