"""Any optax optimizer, with its moments in a scheme."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Literal

from numfmt.formats import decode
from numfmt.quant import QArray, Scheme, dequantize, get_scheme, quantize
from numfmt.quant.blocks import from_blocks, to_blocks
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.serialization import serializable

EIGHT_BITS = Scheme("e4m3", block=256, scale_format="bf16", scale="ceil", name="fp8-256")
_LEAST_SIZE = 256


class QuantizedState(NamedTuple):
    """`inner` is the optimizer's own state. `count` seeds the rounding."""

    count: jax.Array  # type: ignore[assignment]
    inner: Any


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Moment:
    """One with no negative value, such as Adam's second, is held as its root, for the range."""

    values: QArray
    is_root: jax.Array


def quantize_state(
    optimizer: optax.GradientTransformation, scheme: SchemeLike = EIGHT_BITS, *, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Hold an optimizer's moments in `scheme`; by default in E4M3, at 8.06 bits a value.

    A moment is a float array of at least 256 values that does not start from the parameters'
    values. Each step decodes it, runs the optimizer in float32, and rounds it stochastically, so
    that a slow average still moves.

    Returns:
      An optax transformation. Its updates are float32.

    Examples:
      >>> state = quantize_state(optax.adam(1e-3)).init(jnp.ones((64, 1024)))
      >>> round(sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / (2 * 4 * 64 * 1024), 2)
      0.25
    """
    scheme, inner = get_scheme(scheme), optax.with_extra_args_support(optimizer)

    def init(params: Any) -> QuantizedState:
        leaves, structure = jax.tree.flatten(inner.init(params := _widened(params)))
        held = [
            _held(leaf, scheme, jax.random.key(seed)) if _is_moment(leaf) and not copied else leaf
            for leaf, copied in zip(leaves, _from_values(inner.init, params), strict=True)
        ]
        return QuantizedState(jnp.zeros((), jnp.int32), jax.tree.unflatten(structure, held))

    def update(updates: Any, state: QuantizedState, params: Any = None, **extra: Any) -> tuple:
        structure: Any
        held, structure = jax.tree.flatten(state.inner, lambda node: isinstance(node, _Moment))
        dense = jax.tree.unflatten(
            structure, [_decoded(m) if isinstance(m, _Moment) else m for m in held]
        )
        updates, dense = inner.update(_widened(updates), dense, _widened(params), **extra)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.count), len(held))
        held = [
            _held(new, scheme, key) if isinstance(old, _Moment) else new
            for old, new, key in zip(held, structure.flatten_up_to(dense), keys, strict=True)
        ]
        return updates, QuantizedState(state.count + 1, jax.tree.unflatten(structure, held))

    return optax.GradientTransformationExtraArgs(init, update)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_moment(leaf: Any) -> bool:
    return _is_float(leaf) and leaf.size >= _LEAST_SIZE


def _widened(tree: Any) -> Any:
    return jax.tree.map(
        lambda a: a.astype(jnp.float32) if _is_float(a) and a.itemsize < 4 else a, tree
    )


def _from_values(init: Any, params: Any) -> list[bool]:
    """For each leaf of a new state, whether it is computed from the parameters, as a copy is."""
    jaxpr = jax.make_jaxpr(init)(params).jaxpr
    reached = {*jaxpr.invars}
    for eqn in jaxpr.eqns:
        if any(not isinstance(var, Literal) and var in reached for var in eqn.invars):
            reached |= {*eqn.outvars}
    return [not isinstance(var, Literal) and var in reached for var in jaxpr.outvars]


@functools.partial(jax.jit, static_argnums=1)
def _held(moment: jax.Array, scheme: Scheme, key: jax.Array) -> _Moment:
    axis = max(reversed(range(moment.ndim)), key=moment.shape.__getitem__)  # so blocks are full
    is_root, x = (moment >= 0).all(), jnp.moveaxis(moment.astype(jnp.float32), axis, -1)
    # An update is divided by this root, so rounding must not make it zero.
    roots = to_blocks(jnp.sqrt(jnp.maximum(x, 0)), scheme.block)
    least = roots.max(-1, keepdims=True) * _least_share(scheme)
    roots = from_blocks(
        jnp.where(roots > 0, jnp.maximum(roots, least), roots), scheme.block, x.shape
    )
    values = jnp.moveaxis(jnp.where(is_root, roots, x), -1, axis)
    return _Moment(quantize(values, scheme, axis, rounding="stochastic", key=key), is_root)


def _decoded(moment: _Moment) -> jax.Array:
    values = dequantize(moment.values)
    return jnp.where(moment.is_root, jnp.square(values), values)


@functools.cache
def _least_share(scheme: Scheme) -> float:
    """Of a block's largest value, what stays above zero even if its scale is rounded up."""
    if scheme.scale_format is None or scheme.element.bits > 16:
        return 0.0
    with jax.ensure_compile_time_eval():
        values = np.asarray(
            decode(np.arange(2**scheme.element.bits, dtype=np.uint32), scheme.element)
        )
    margin = 1 + 2.0**-scheme.scale_format.mantissa_bits
    return margin * float(values[values > 0].min()) / scheme.range[1]
