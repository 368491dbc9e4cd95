"""The three low-precision products of `x @ w`, for `[..., M, K]` and `[..., K, N]`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.ops import Choice, scaled
from numfmt.quant import QArray, Scheme
from numfmt.training import block_kernels, casting, counters, fp8_kernels
from numfmt.training.recipes import DelayedScaling, DotState, NVFP4Scaling, Recipe, Role
from numfmt.training.state import ScalingState


class Cast(NamedTuple):
    """A matrix quantized for contracting its last axis, and for contracting the one before."""

    last: QArray
    first: QArray
    seen: jax.Array


class Options(NamedTuple):
    dtypes: tuple[Any, Any, Any]  # of x, w and the result
    inputs: int  # which a kernel pads in its copies
    update: bool
    differentiated: Choice
    forward_only: Choice


def product(
    x: jax.Array, w: jax.Array, probe: jax.Array | None, state: DotState, options: Options
) -> tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]:
    """The result, the probe unchanged, and the counts of `x` and `w`."""
    # Under vmap, JAX will not sum a shared operand's gradients beside a shared result such as the
    # probe. So they go to carriers, which have every lane and whose values are never computed.
    x_values, w_values = lax.stop_gradient((x, w))
    leaves = jax.tree.leaves((x_values, w_values, state))
    lanes = functools.reduce(jnp.logical_or, (leaf[None][:0].any() for leaf in leaves))
    carriers = tuple(each + jnp.asarray(lanes, each.dtype) for each in (x, w))
    return _product(x_values, w_values, carriers, probe, state, options)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _product(
    x: jax.Array, w: jax.Array, _: Any, probe: jax.Array | None, state: DotState, options: Options
) -> tuple:
    return _forward_pass(x, w, probe, state, options.dtypes[2], options.forward_only, False)[0]


def _forward(
    x: jax.Array, w: jax.Array, _: Any, probe: jax.Array | None, state: DotState, options: Options
) -> tuple[tuple, tuple]:
    return _forward_pass(x, w, probe, state, options.dtypes[2], options.differentiated, True)


def _forward_pass(
    x: jax.Array, w: jax.Array, probe: Any, state: DotState, dtype: Any, choice: Choice, keep: bool
) -> tuple[tuple, tuple]:
    """The results, and what the backward pass needs; only with `keep` is that sure to be made."""
    b = _cast(w, "weight", state.rhs, state.recipe, choice)
    if choice._config and choice._config.fused:
        amax = state.recipe._amax_for(x, state.lhs)
        y, kept, seen = fp8_kernels.cast_product(x, amax, state.lhs.element, b.first, choice, keep)
    else:
        a = _cast(x, "activation", state.lhs, state.recipe, choice)
        y, kept, seen = _multiply(a.last, b.first, choice), a.first, a.seen
    y = y[..., : x.shape[-2], : w.shape[-1]].astype(dtype)
    return (y, probe, seen, b.seen), (kept, b.last, state)


def _backward(options: Options, residuals: tuple, cotangents: tuple) -> tuple:
    (x, w, state), (dy, later, *_), choice = residuals, cotangents, options.differentiated
    if later is None and options.update and isinstance(state.recipe, DelayedScaling):
        raise ValueError(
            "jax.grad would lose the gradient's amax, so its delayed scale would never change; use "
            "numfmt's value_and_grad, or pass update=False to freeze the state"
        )
    scales = state.grad
    if not options.update and isinstance(state.recipe, DelayedScaling):
        # A frozen state that has seen no gradient would keep its scale of 1, and flush them all.
        current = casting.current_amax(dy, scales.amax, scales.element)
        amax = jnp.where(scales.history.any(), scales.amax, current)
        scales = dataclasses.replace(scales, amax=amax)
    g = _cast(dy, "gradient", scales, state.recipe, choice, state._key)
    (m, n), k = dy.shape[-2:], options.inputs
    dx = _multiply(g.last, w.mT, choice)[..., :m, :k].astype(options.dtypes[0])
    dw = _multiply(x.mT, g.first, choice)[..., :k, :n].astype(options.dtypes[1])
    if later is not None:
        later = counters.noted(later.reshape(-1), g.seen).reshape(later.shape)
    return None, None, (dx, dw), later, None


_product.defvjp(_forward, _backward)


def _cast(
    x: jax.Array,
    role: Role,
    state: ScalingState,
    recipe: Recipe,
    choice: Choice,
    key_data: jax.Array | None = None,
) -> Cast:
    scheme = recipe._scheme(state.element, role)
    if scheme.block == "tensor":
        amax = recipe._amax_for(x, state)
        if choice.implementation != "xla":
            return Cast(*fp8_kernels.cast(x, amax, state.element, choice))
        q, seen = casting.cast_tensor(x, amax, state.element)
        return Cast(q, q, seen)

    keys: Any = None, None
    if key_data is not None:
        keys = jax.random.split(jax.random.wrap_key_data(key_data, impl="threefry2x32"))
    seed = recipe.seed if isinstance(recipe, NVFP4Scaling) and not scheme.transposable else None
    counted = int(role == "weight" and not scheme.transposable)  # as the forward pass casts
    if choice.implementation != "xla" and _has_small_scales(scheme):
        return Cast(*block_kernels.cast(x, scheme, state.amax, keys, seed, counted, choice))
    last, seen = casting.cast_blocks(x, scheme, -1, state.amax, keys[0])
    if scheme.transposable:
        return Cast(last, last, seen)
    x = x if seed is None else casting.hadamard(x, seed)
    first, seen_first = casting.cast_blocks(x, scheme, -2, state.amax, keys[1])
    return Cast(last, first, seen_first if counted else seen)


def _multiply(a: QArray, b: QArray, choice: Choice) -> jax.Array:
    if choice.implementation == "xla":
        return scaled.xla_product(a, b)
    if not _has_small_scales(a.scheme):
        return scaled.kernel_product(a, b, choice._config, choice.implementation == "interpret")
    native = scaled.fit_tensor_cores(a.scheme, b.scheme, a.shape[-1])
    return scaled.tensor_core_product(a, b) if native else scaled.xla_product(a, b)


def _has_small_scales(scheme: Scheme) -> bool:
    """Whether it is MXFP8 or NVFP4, whose scales take a byte."""
    return scheme.scale_format is not None and scheme.scale_format.bits == 8


def next_key(key_data: jax.Array | None) -> jax.Array | None:
    """A counter is enough, as the rounding hashes it."""
    return None if key_data is None else key_data + jnp.array([0, 1], jnp.uint32)
