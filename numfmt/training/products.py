"""The differentiable product, whose gradient takes two more products in low precision."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from numfmt.formats.encoding import straight_through
from numfmt.tracing.differentiating import differentiated_as
from numfmt.training import counters, derivatives, operands
from numfmt.training.amaxes import Context
from numfmt.training.backends import Backends
from numfmt.training.casting import Matrix
from numfmt.training.casts import Cast
from numfmt.training.derivatives import DerivativeRule, Probe
from numfmt.training.dot_state import FIELD_OF, DotState, Role
from numfmt.training.operands import Operands, Randomness
from numfmt.training.recipes import AXES, FORWARD, PRODUCTS, Recipe
from numfmt.training.rematerializing import as_dot_result


class Arrangement(Protocol):
    """How the operands of a product are arranged: as two matrices, or as groups of rows.

    It is a pytree, so it may hold arrays, such as the group of each row.
    """

    def dense(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """Multiply the operands in full precision."""

    def cast(self, x: jax.Array, role: Role, context: Context, *settings: Any) -> Operands:
        """Run `operands.cast` on each matrix of `x`, with the `settings` that follow a context."""

    def each(self, function: Callable[[Matrix], jax.Array], copy: Matrix) -> jax.Array:
        """Apply a function to each matrix of an operand."""

    def multiply(
        self, name: str, a: Matrix, b: Matrix, dtype: jnp.dtype, choice: Backends
    ) -> jax.Array:
        """Compute the product `name`, from copies that are oriented as their tensors are."""


class Residuals(NamedTuple):
    """The forward pass keeps these for the backward pass."""

    x: Matrix
    w: Matrix
    state: DotState
    amaxes: list[jax.Array]


class ProductOptions(NamedTuple):
    """These are the static settings of one product.

    Attributes:
      x: the type of one matrix of activations.
      w: the type of one matrix of weights.
      dtype: that of the result.
      update: whether the caller keeps the new state.
      backends: the kernels that it may use.
      in_batch: whether other matrices, such as other experts, share the state.
    """

    x: jax.ShapeDtypeStruct
    w: jax.ShapeDtypeStruct
    dtype: jnp.dtype
    update: bool
    backends: Backends
    in_batch: bool = False


@functools.partial(jax.custom_jvp, nondiff_argnums=(5,))
def product(
    x: jax.Array,
    w: jax.Array,
    probe: Probe,
    state: DotState,
    arrangement: Arrangement,
    options: ProductOptions,
) -> tuple[jax.Array, Probe, jax.Array, jax.Array]:
    """Multiply in low precision. Return the result, the probe, and the counts of `x` and `w`."""
    return _results(x, w, probe, state, arrangement, options, differentiated=False)[0]


def _product_jvp(options: ProductOptions, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    x, w, probe, state, arrangement = primals
    results, saved = _results(x, w, probe, state, arrangement, options, differentiated=True)
    rule = DerivativeRule(
        dense=functools.partial(_dense_product, dtype=options.dtype),
        backward=functools.partial(_backward_pass, options, probe is not None),
    )
    x = _as_differentiated(x, saved.x, "activations", state, arrangement, options.x)
    w = _as_differentiated(w, saved.w, "weights", state, arrangement, options.w)
    y_tangent, probe_tangent = derivatives.tangents(
        rule, (x, w), arrangement, saved, tangents[:2], tangents[2]
    )
    count_tangents = zero_from_primal(results[2:], symbolic_zeros=True)
    return results, (y_tangent, probe_tangent, *count_tangents)


product.defjvp(_product_jvp, symbolic_zeros=True)


def _results(
    x: jax.Array,
    w: jax.Array,
    probe: Probe,
    state: DotState,
    arrangement: Arrangement,
    options: ProductOptions,
    differentiated: bool,
) -> tuple[tuple, Residuals]:
    """Return the results of `product`, ready for a further derivative, and the residuals."""

    def again(*arguments: Any) -> tuple[jax.Array, Probe]:
        return product(*arguments, options)[:2]

    constants = lax.stop_gradient((x, w, state))
    y, counts, saved = _forward_pass(*constants, arrangement, options, differentiated)
    y, probe = differentiated_as((y, probe), again, x, w, probe, state, arrangement)
    return (as_dot_result(y, x, w, options.in_batch), probe, *counts), saved


def _dense_product(
    arrangement: Arrangement, x: jax.Array, w: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    return arrangement.dense(x.astype(jnp.float32), w.astype(jnp.float32)).astype(dtype)


def _as_differentiated(
    x: jax.Array,
    saved: Matrix,
    role: Role,
    state: DotState,
    arrangement: Arrangement,
    like: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Return the operand at which forward mode differentiates.

    Where the backward pass reuses the forward pass's values, forward mode must use them too, or
    the two modes would disagree about a gradient that is in full precision.
    """
    recipe = state.recipe
    if not any(recipe.operands[name, role] == FORWARD for name in AXES[role]):
        return x
    decode = functools.partial(operands.as_seen_forward, role=role, recipe=recipe, like=like)
    values = arrangement.each(decode, saved)
    return straight_through(lambda _, values: values, x, values)


def _forward_pass(
    x: jax.Array,
    w: jax.Array,
    state: DotState,
    arrangement: Arrangement,
    options: ProductOptions,
    differentiated: bool,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array], Residuals]:
    """Return the result, the operands' counts, and residuals that hold if `differentiated`."""
    choice = options.backends
    products = tuple(PRODUCTS) if differentiated else ("output",)

    def cast(tensor: jax.Array, role: Role) -> Operands:
        context = Context(getattr(state, FIELD_OF[role]).amax, in_batch=options.in_batch)
        settings = state.recipe, Randomness(state._key), choice, products
        return arrangement.cast(tensor, role, context, *settings)

    activations = cast(x, "activations")
    weights = cast(w, "weights")
    pair = activations.copies["output"], weights.copies["output"]
    y = arrangement.multiply("output", *pair, options.dtype, choice)
    counts = activations.counts, weights.counts
    saved = Residuals(
        x=activations.copies.get("weight_gradient"),  # type: ignore[arg-type]
        w=weights.copies.get("input_gradient"),  # type: ignore[arg-type]
        state=state,
        amaxes=[each[counters.AMAX] for each in counts],
    )
    return y, counts, saved


def _backward_pass(
    options: ProductOptions,
    has_probe: bool,
    arrangement: Arrangement,
    saved: Residuals,
    dy: jax.Array,
    counts: Probe,
) -> tuple[tuple[jax.Array, jax.Array], Probe]:
    """Return the gradients of `x` and `w`, and `counts` with the cast of `dy` added."""
    recipe = saved.state.recipe
    choice = options.backends
    # Without counts, the loss itself takes this gradient, as for a penalty.
    is_unnoted = options.update and counts is None
    if is_unnoted and not has_probe and recipe._delayed_casts("gradients"):
        raise ValueError(
            "jax.grad would lose the gradient's amax, so its delayed scale would never change; "
            "use numfmt's value_and_grad, or pass update=False to freeze the state"
        )
    context = Context(saved.state.grad.amax, True, options.in_batch, foreign=is_unnoted)
    randomness = Randomness(saved.state._key, saved.amaxes)
    gradients = arrangement.cast(dy, "gradients", context, recipe, randomness, choice, PRODUCTS)

    def operand(copy: Matrix, name: str, role: Role, like: jax.ShapeDtypeStruct) -> Matrix:
        if recipe.operands[name, role] != FORWARD:
            return copy
        return arrangement.each(lambda each: operands.reused(each, name, role, recipe, like), copy)

    w = saved.w
    if not _is_decoded_in_product(recipe, options):
        w = operand(w, "input_gradient", "weights", options.w)
    x = operand(saved.x, "weight_gradient", "activations", options.x)
    by_rows, by_columns = (gradients.copies[name] for name in AXES["gradients"])
    dx = arrangement.multiply("input_gradient", by_rows, w, options.x.dtype, choice)
    dw = arrangement.multiply("weight_gradient", x, by_columns, options.w.dtype, choice)
    if counts is not None:
        counts = derivatives.with_cast_noted(counts, gradients.counts)
    return (dx, dw), counts


def _is_decoded_in_product(recipe: Recipe, options: ProductOptions) -> bool:
    """Say whether the input gradient can take the forward pass's weight as it is packed."""
    is_plain = recipe.operands["input_gradient", "gradients"] == Cast(None)
    is_rotated = recipe._casts("weights")["output"].hadamard is not None
    return is_plain and not (is_rotated or options.in_batch or recipe.accumulator)
