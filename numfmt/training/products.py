"""The three low-precision products of `x @ w`, for `[M, K]` and `[K, N]`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from numfmt.native.launch import varying, varying_along
from numfmt.ops import Choice, scaled
from numfmt.quant import QArray, Scheme
from numfmt.tracing.differentiating import differentiated_as
from numfmt.training import block_kernels, casting, counters, derivatives, fp8_kernels, keys
from numfmt.training.derivatives import DerivativeRule, Probe
from numfmt.training.recipes import DelayedScaling, DotState, NVFP4Scaling, Recipe, Role
from numfmt.training.state import ScalingState


class Operand(NamedTuple):
    """A matrix that is quantized twice, since two products contract different axes of it."""

    along_last: QArray
    along_first: QArray
    counts: jax.Array


class Residuals(NamedTuple):
    """The forward pass keeps these for the backward pass."""

    x: QArray
    w: QArray
    state: DotState


class ProductOptions(NamedTuple):
    """These are the static settings of one product.

    Attributes:
      dtypes: those of `x`, `w` and the result.
      inputs: the size `K`, which a kernel pads in its copies.
      update: whether the caller keeps the new state.
      differentiated: how the product runs under a derivative.
      forward_only: how it runs otherwise.
      in_batch: whether other matrices, such as other experts, share the state.
    """

    dtypes: tuple[jnp.dtype, jnp.dtype, jnp.dtype]
    inputs: int
    update: bool
    differentiated: Choice
    forward_only: Choice
    in_batch: bool = False


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def product(
    x: jax.Array, w: jax.Array, probe: Probe, state: DotState, options: ProductOptions
) -> tuple[jax.Array, Probe, jax.Array, jax.Array]:
    """Multiply in low precision. Return the result, the probe, and the counts of `x` and `w`."""
    return _results(x, w, probe, state, options, differentiated=False)[0]


def _product_jvp(options: ProductOptions, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    x, w, probe, state = primals
    results, saved = _results(x, w, probe, state, options, differentiated=True)
    rule = DerivativeRule(
        dense=functools.partial(_dense_product, dtype=options.dtypes[2]),
        backward=functools.partial(_backward_pass, options, probe is not None),
    )
    y_tangent, probe_tangent = derivatives.tangents(rule, (x, w), saved, tangents[:2], tangents[2])
    count_tangents = zero_from_primal(results[2:], symbolic_zeros=True)
    return results, (y_tangent, probe_tangent, *count_tangents)


product.defjvp(_product_jvp, symbolic_zeros=True)


def _results(
    x: jax.Array,
    w: jax.Array,
    probe: Probe,
    state: DotState,
    options: ProductOptions,
    differentiated: bool,
) -> tuple[tuple, Residuals]:
    """Return the results of `product`, ready for a further derivative, and the residuals."""

    def again(x: jax.Array, w: jax.Array, probe: Probe, state: DotState) -> tuple[jax.Array, Probe]:
        return product(x, w, probe, state, options)[:2]

    y, counts, saved = _forward_pass(*lax.stop_gradient((x, w, state)), options, differentiated)
    y, probe = differentiated_as((y, probe), again, x, w, probe, state)
    return (y, probe, *counts), saved


def _dense_product(x: jax.Array, w: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return jnp.matmul(x.astype(jnp.float32), w.astype(jnp.float32)).astype(dtype)


def _forward_pass(
    x: jax.Array, w: jax.Array, state: DotState, options: ProductOptions, differentiated: bool
) -> tuple[jax.Array, tuple[jax.Array, jax.Array], Residuals]:
    """Return the result, the operands' counts, and residuals that hold if `differentiated`."""
    recipe = state.recipe
    choice = options.differentiated if differentiated else options.forward_only
    x_state = _for_matrix(x, state.lhs, recipe, options)
    w_state = _for_matrix(w, state.rhs, recipe, options)
    weight = _cast(w, "weight", w_state, recipe, choice)
    if choice._config and choice._config.fused:
        amax = recipe._amax_for(x, x_state, "activation")
        y, x_saved, x_counts = fp8_kernels.cast_product(
            x, amax, x_state.element, weight.along_first, choice, keep=differentiated
        )
    else:
        x_along_last, x_saved, x_counts = _cast(x, "activation", x_state, recipe, choice)
        y = _multiply(x_along_last, weight.along_first, choice)
    y = y[..., : x.shape[-2], : w.shape[-1]].astype(options.dtypes[2])

    key = keys.for_operands(state._key, [x_counts[counters.AMAX], weight.counts[counters.AMAX]])
    state = dataclasses.replace(state, _key=key)
    saved = Residuals(x_saved, weight.along_last, state)  # type: ignore[arg-type]
    return y, (x_counts, weight.counts), saved


def _backward_pass(
    options: ProductOptions, has_probe: bool, saved: Residuals, dy: jax.Array, counts: Probe
) -> tuple[tuple[jax.Array, jax.Array], Probe]:
    """Return the gradients of `x` and `w`, and `counts` with the cast of `dy` added."""
    x, w, state = saved
    recipe = state.recipe
    choice = options.differentiated
    dy_state = _for_matrix(dy, state.grad, recipe, options)
    if isinstance(recipe, DelayedScaling) and options.update and counts is None:
        if not has_probe:
            raise ValueError(
                "jax.grad would lose the gradient's amax, so its delayed scale would never change; "
                "use numfmt's value_and_grad, or pass update=False to freeze the state"
            )
        # The loss itself takes this gradient, as for a penalty. The window holds another's amaxes.
        amax = casting.fitted_amax(dy, dy_state.amax, dy_state.element)
        dy_state = dataclasses.replace(dy_state, amax=amax)
    gradient = _cast(dy, "gradient", dy_state, recipe, choice, keys.for_part(state._key, dy))

    rows, outputs = dy.shape[-2:]
    dx = _multiply(gradient.along_last, w.mT, choice)
    dx = dx[..., :rows, : options.inputs].astype(options.dtypes[0])
    dw = _multiply(x.mT, gradient.along_first, choice)
    dw = dw[..., : options.inputs, :outputs].astype(options.dtypes[1])
    if counts is not None:
        counts = derivatives.with_cast_noted(counts, gradient.counts)
    return (dx, dw), counts


def _for_matrix(
    x: jax.Array, state: ScalingState, recipe: Recipe, options: ProductOptions
) -> ScalingState:
    """Return the state that scales one matrix of a batch, which may be far below the rest."""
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
) -> Operand:
    """Quantize the matrix `x` along each of its axes, as the recipe says for its role."""
    scheme = recipe._scheme(state.element, role)
    if scheme.block == "tensor":
        amax = recipe._amax_for(x, state, role)
        if choice.implementation != "xla":
            return Operand(*fp8_kernels.cast(x, amax, state.element, choice))
        q, counts = casting.cast_tensor(x, amax, state.element)
        return Operand(q, q, counts)

    axis_keys: Sequence[jax.Array | None] = None, None
    if key_data is not None:
        axis_keys = list(jax.random.split(keys.as_key(key_data)))
    seed = recipe.seed if isinstance(recipe, NVFP4Scaling) and not scheme.transposable else None
    # The counts describe the copy that the forward pass takes. For a weight, that is the second.
    counted = 1 if role == "weight" and not scheme.transposable else 0
    if choice.implementation != "xla" and _has_small_scales(scheme):
        return Operand(*block_kernels.cast(x, scheme, state.amax, axis_keys, seed, counted, choice))

    along_last, last_counts = casting.cast_blocks(x, scheme, -1, state.amax, axis_keys[0])
    if scheme.transposable:
        return Operand(along_last, along_last, last_counts)
    if seed is not None:
        x = casting.hadamard(x, seed)
    along_first, first_counts = casting.cast_blocks(x, scheme, -2, state.amax, axis_keys[1])
    return Operand(along_last, along_first, first_counts if counted else last_counts)


def _multiply(a: QArray, b: QArray, choice: Choice) -> jax.Array:
    if choice.implementation == "xla":
        return scaled.xla_product(a, b)
    if not _has_small_scales(a.scheme):
        return scaled.kernel_product(a, b, choice._config, choice.implementation == "interpret")
    native = scaled.fit_tensor_cores(a.scheme, b.scheme, a.shape[-1])
    return scaled.tensor_core_product(a, b) if native else scaled.xla_product(a, b)


def _has_small_scales(scheme: Scheme) -> bool:
    """Tell whether `scheme` is MXFP8 or NVFP4, whose scales take one byte."""
    return scheme.scale_format is not None and scheme.scale_format.bits == 8
