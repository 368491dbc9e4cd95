"""LoRA (Hu et al., 2021) on a frozen base, which may be packed."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from numfmt.quant.qarray import static
from numfmt.quant.serialization import serializable
from numfmt.quant.trees import traced_like, weights_of
from numfmt.quant.where import Where
from numfmt.tracing.matrices import Matmul
from numfmt.tracing.program import Packed, is_packed
from numfmt.tracing.substitutes import Along, Together, sizes
from numfmt.tracing.views import Factors


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """The change `scale * (a * b).sum(-1)`. `a` has length 1 along the weight's output axes, and
    `b` along its input axes."""

    a: jax.Array
    b: jax.Array
    scale: float = static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted(Packed):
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
    """An adapter for each weight of `like=(apply, *args)`, which at first changes nothing.

    Its change is scaled by `alpha / rank`; by default, by 1. `where` is as in `quantize_tree`.

    Returns:
      A pytree of float32 arrays to train, by each weight's path.

    Raises:
      ValueError: if no weight is chosen, or the rank is not positive.
    """
    if rank < 1:
        raise ValueError(f"the rank must be positive, not {rank}")
    program, adapters = traced_like(params, like), {}
    for index, axes in weights_of(program, where, packed=True).items():
        shape = program.avals[index].shape
        a, b = ([1 if i in other else n for i, n in enumerate(shape)] for other in axes[1:])
        inputs = math.prod(shape[axis] for axis in axes.inputs)
        start = jax.random.normal(jax.random.fold_in(key, index), (*a, rank), jnp.float32)
        scale = 1.0 if alpha is None else alpha / rank
        adapters[program.paths[index]] = Adapter(
            start / inputs**0.5, jnp.zeros((*b, rank), jnp.float32), scale
        )
    return adapters


def with_lora(params: Any, adapters: dict[str, Adapter]) -> Any:
    """The parameters with their adapters, for `transform`. Gradients flow to the adapters.

    Returns:
      A tree of the same structure. Nothing is copied or decoded.

    Raises:
      ValueError: if an adapter names no parameter.
    """
    unused = dict(adapters)

    def adapted(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "params"
        return Adapted(leaf, unused.pop(name)) if name in unused else leaf

    tree = jax.tree.map_with_path(adapted, params, is_leaf=is_packed)
    if unused:
        raise ValueError(f"there is an adapter for {min(unused)}, but no such parameter")
    return tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank(Together):
    """The base, and the two factors."""

    @classmethod
    def of(cls, base: Any, adapter: Adapter) -> "LowRank":
        factors = adapter.a * adapter.scale, adapter.b
        own = (frozenset(i for i, n in enumerate(f.shape[:-1]) if n > 1) for f in factors)
        return cls((jax.lax.stop_gradient(base), *map(Along, factors, own)))

    def dense(self, factors: Factors) -> jax.Array:
        base, a, b = self.parts
        change = jnp.einsum("...r,...r->...", a.spread(factors), b.spread(factors))
        return base.dense(factors).reshape(sizes(factors)).astype(change.dtype) + change

    def change(self, product: Matmul) -> jax.Array:
        """What the adapter adds to the product."""
        x, summed = product.x, product.origins(product.inputs)
        a, b = sorted(self.parts[1:], key=lambda part: not summed <= part.origins)
        if not summed <= a.origins or summed & b.origins:
            raise ValueError("its adapter was made for other contracted axes")

        def matrices(part: Along, lacks: list[int]) -> jax.Array:
            array = part.spread(product.factors)
            shape = [
                n if i in lacks else f.size
                for i, (n, f) in enumerate(zip(array.shape, product.factors, strict=False))
            ]
            return product.matrices(jnp.broadcast_to(array, (*shape, array.shape[-1]))).astype(
                x.dtype
            )

        left, right = matrices(a, product.outputs), matrices(b, product.inputs)[:, 0]
        if left.shape[2] == 1:
            return (x @ left[:, :, 0]) @ right.mT
        return jnp.einsum(
            "bmk,bknr,bnr->bmn", x, matrices(a, []), right
        )  # experts that see all rows
