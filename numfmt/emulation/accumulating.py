"""A jaxpr's sums and products of many values, formed in an accumulator."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.emulation import accumulators, arithmetic
from numfmt.emulation.arithmetic import Arithmetic
from numfmt.emulation.product import matmul
from numfmt.formats import Format
from numfmt.formats.registry import FP32
from numfmt.native.launch import varying_like
from numfmt.tracing.matrices import as_matrices
from pallas_kernels.block_scaled.random import random_bits

_IN_ORDER = {"reduce_sum": "add", "cumsum": "add", "reduce_prod": "mul", "cumprod": "mul"}


def accumulated(
    eqn: Any, values: list[jax.Array], using: Arithmetic, inputs: Format, seed: jax.Array | None
) -> jax.Array:
    """Compute a reduction of float32 operands. Return the accumulator's last value, as float32.

    A tensor core takes the operands in the format `inputs`.

    Raises:
      ValueError: if the accumulator cannot form this reduction, with the reason.
    """
    name = eqn.primitive.name
    plain = accumulators.is_plain(using.accumulator)
    if name == "dot_general":
        lhs, rhs = values
        return _dot(lhs, rhs, eqn.params["dimension_numbers"], using, inputs, seed)
    if name == "conv_general_dilated":
        return _convolution(eqn.params, values, using, inputs, seed)
    if name == "reduce_sum" and plain is None:
        (x,) = values
        axes = tuple(eqn.params["axes"])
        ones = jnp.ones([x.shape[axis] for axis in axes], jnp.float32)
        return _dot(x, ones, ((axes, range(len(axes))), ((), ())), using, inputs, seed)
    if name not in _IN_ORDER:
        raise ValueError("XLA fixes no order of its terms, so it takes no accumulator")
    if plain is None:
        raise ValueError("no tensor core computes it; a format as the accumulator does")
    return _in_order(eqn, values[0], Arithmetic(plain, using.rounding, using.saturate), seed)


def _dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dimensions: Any,
    using: Arithmetic,
    inputs: Format,
    seed: jax.Array | None,
) -> jax.Array:
    (lhs_inner, rhs_inner), (lhs_batch, rhs_batch) = dimensions
    rows = [axis for axis in range(lhs.ndim) if axis not in (*lhs_inner, *lhs_batch)]
    columns = [axis for axis in range(rhs.ndim) if axis not in (*rhs_inner, *rhs_batch)]
    a = as_matrices(lhs, lhs_batch, rows, lhs_inner)
    b = as_matrices(rhs, rhs_batch, rhs_inner, columns)
    shape = [lhs.shape[axis] for axis in (*lhs_batch, *rows)] + [rhs.shape[a] for a in columns]
    if not accumulators.is_plain(using.accumulator):
        taken = "tf32" if inputs == FP32 else inputs
        return matmul(a, b, inputs=taken, accumulator=using.accumulator).reshape(shape)
    key = None if seed is None else jax.random.wrap_key_data(seed, impl="threefry2x32")
    y = matmul(a, b, accumulator=using.accumulator, rounding=using.rounding, key=key)
    return y.reshape(shape)


def _convolution(
    params: dict[str, Any],
    values: list[jax.Array],
    using: Arithmetic,
    inputs: Format,
    seed: jax.Array | None,
) -> jax.Array:
    """Multiply each position's patch by the kernel. A sum runs over one channel after another."""
    if params["feature_group_count"] * params["batch_group_count"] != 1:
        raise ValueError("it has groups, which take no accumulator")
    x, kernel = values
    x_spec, kernel_spec, y_spec = params["dimension_numbers"]
    kernel = kernel.transpose(kernel_spec)
    patches = lax.conv_general_dilated_patches(
        x.transpose(x_spec),
        kernel.shape[2:],
        params["window_strides"],
        params["padding"],
        params["lhs_dilation"],
        params["rhs_dilation"],
        precision=lax.Precision.HIGHEST,
    )
    y = _dot(
        patches, kernel.reshape(len(kernel), -1), (((1,), (1,)), ((), ())), using, inputs, seed
    )
    return jnp.moveaxis(y, -1, 1).transpose(np.argsort(y_spec))


def _in_order(eqn: Any, x: jax.Array, steps: Arithmetic, seed: jax.Array | None) -> jax.Array:
    """Add or multiply the values one after another, and round each step."""
    operation = _IN_ORDER[eqn.primitive.name]
    is_cumulative = "axis" in eqn.params
    axes = (eqn.params["axis"],) if is_cumulative else tuple(eqn.params["axes"])
    terms = jnp.moveaxis(x, axes, range(len(axes)))
    kept = terms.shape[len(axes) :]
    terms = terms.reshape(math.prod(terms.shape[: len(axes)]), *kept)
    pair = jnp.arange(2, dtype=jnp.uint32)

    def step(total: jax.Array, each: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        term, index = each
        # The counters start far from those that the rounding of the result takes from this seed.
        own = None if seed is None else random_bits(seed, ~(2 * index + pair))
        total = arithmetic.compute(steps, operation, own, total, term)
        return total, total

    start = varying_like(x, jnp.full(kept, operation == "mul", jnp.float32))
    numbered = terms, jnp.arange(len(terms), dtype=jnp.uint32)
    total, partial = lax.scan(step, start, numbered, reverse=eqn.params.get("reverse", False))
    return jnp.moveaxis(partial, 0, axes[0]) if is_cumulative else total
