"""The three low-precision products of `x @ w`, for `[M, K]` and `[K, N]`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from numfmt.native.launch import varying, varying_along
from numfmt.ops import Choice, scaled
from numfmt.quant import QArray, Scheme
from numfmt.tracing.differentiating import differentiated_as
from numfmt.training import block_kernels, casting, counters, derivatives, fp8_kernels, keys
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
    in_batch: bool = False  # whether other matrices, such as other experts, share the state


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def product(
    x: jax.Array, w: jax.Array, probe: jax.Array | None, state: DotState, options: Options
) -> tuple[jax.Array, jax.Array | None, jax.Array, jax.Array]:
    """The result, the probe unchanged, and the counts of `x` and `w`."""
    return _results(x, w, probe, state, options, False)[0]


def _product_jvp(options: Options, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    x, w, probe, state = primals
    results, saved = _results(x, w, probe, state, options, True)
    rule = derivatives.Rule(
        functools.partial(_dense_product, dtype=options.dtypes[2]),
        functools.partial(_backward_pass, options, probe is not None),
    )
    changes = derivatives.tangents(rule, (x, w), saved, tangents[:2], tangents[2])
    return results, (*changes, *zero_from_primal(results[2:], symbolic_zeros=True))


product.defjvp(_product_jvp, symbolic_zeros=True)


def _results(
    x: jax.Array, w: jax.Array, probe: Any, state: DotState, options: Options, differentiated: bool
) -> tuple[tuple, tuple]:
    """What `product` returns, ready for a further derivative; and what the backward pass needs."""

    def again(*operands: Any) -> tuple:
        return product(*operands, options)[:2]

    y, counts, saved = _forward_pass(*lax.stop_gradient((x, w, state)), options, differentiated)
    y, probe = differentiated_as((y, probe), again, x, w, probe, state)
    return (y, probe, *counts), saved


def _dense_product(x: jax.Array, w: jax.Array, dtype: Any) -> jax.Array:
    return jnp.matmul(x.astype(jnp.float32), w.astype(jnp.float32)).astype(dtype)


def _forward_pass(
    x: jax.Array, w: jax.Array, state: DotState, options: Options, differentiated: bool
) -> tuple[jax.Array, tuple[jax.Array, jax.Array], tuple]:
    """The result, the operands' counts, and, if `differentiated`, what the backward pass needs."""
    recipe = state.recipe
    choice = options.differentiated if differentiated else options.forward_only
    lhs = _for_matrix(x, state.lhs, recipe, options)
    b = _cast(w, "weight", _for_matrix(w, state.rhs, recipe, options), recipe, choice)
    if choice._config and choice._config.fused:
        amax = recipe._amax_for(x, lhs, "activation")
        y, kept, seen = fp8_kernels.cast_product(
            x, amax, lhs.element, b.first, choice, differentiated
        )
    else:
        a = _cast(x, "activation", lhs, recipe, choice)
        y, kept, seen = _multiply(a.last, b.first, choice), a.first, a.seen
    y = y[..., : x.shape[-2], : w.shape[-1]].astype(options.dtypes[2])
    key = keys.for_operands(state._key, [seen[counters.AMAX], b.seen[counters.AMAX]])
    return y, (seen, b.seen), (kept, b.last, dataclasses.replace(state, _key=key))


def _backward_pass(
    options: Options, has_probe: bool, saved: tuple, dy: jax.Array, counts: jax.Array | None
) -> tuple[tuple[jax.Array, jax.Array], jax.Array | None]:
    x, w, state = saved
    recipe, choice = state.recipe, options.differentiated
    scales = _for_matrix(dy, state.grad, recipe, options)
    if isinstance(recipe, DelayedScaling) and options.update and counts is None:
        if not has_probe:
            raise ValueError(
                "jax.grad would lose the gradient's amax, so its delayed scale would never change; "
                "use numfmt's value_and_grad, or pass update=False to freeze the state"
            )
        # The loss itself takes this gradient, as for a penalty. The window holds another's amaxes.
        amax = casting.fitted_amax(dy, scales.amax, scales.element)
        scales = dataclasses.replace(scales, amax=amax)
    g = _cast(dy, "gradient", scales, recipe, choice, keys.for_part(state._key, dy))
    (m, n), k = dy.shape[-2:], options.inputs
    dx = _multiply(g.last, w.mT, choice)[..., :m, :k].astype(options.dtypes[0])
    dw = _multiply(x.mT, g.first, choice)[..., :k, :n].astype(options.dtypes[1])
    return (dx, dw), None if counts is None else derivatives.with_cast_noted(counts, g.seen)


def _for_matrix(
    x: jax.Array, state: ScalingState, recipe: Recipe, options: Options
) -> ScalingState:
    """The state by which to scale one matrix of a batch, which may be far smaller than the rest."""
    if not options.in_batch:
        return state
    # Devices may hold different experts, so they must not agree on one amax.
    amax = varying_along(varying(x), state.amax)
    if isinstance(recipe, DelayedScaling):
        amax = jnp.minimum(amax, casting.fitted_amax(x, amax, state.element))
    return dataclasses.replace(state, amax=amax)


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
        amax = recipe._amax_for(x, state, role)
        if choice.implementation != "xla":
            return Cast(*fp8_kernels.cast(x, amax, state.element, choice))
        q, seen = casting.cast_tensor(x, amax, state.element)
        return Cast(q, q, seen)

    pair: Any = None, None
    if key_data is not None:
        pair = jax.random.split(keys.as_key(key_data))
    seed = recipe.seed if isinstance(recipe, NVFP4Scaling) and not scheme.transposable else None
    counted = int(role == "weight" and not scheme.transposable)  # as the forward pass casts
    if choice.implementation != "xla" and _has_small_scales(scheme):
        return Cast(*block_kernels.cast(x, scheme, state.amax, pair, seed, counted, choice))
    last, seen = casting.cast_blocks(x, scheme, -1, state.amax, pair[0])
    if scheme.transposable:
        return Cast(last, last, seen)
    x = x if seed is None else casting.hadamard(x, seed)
    first, seen_first = casting.cast_blocks(x, scheme, -2, state.amax, pair[1])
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
