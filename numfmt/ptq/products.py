"""Calibration's large products, which an x86 CPU computes in 16-bit integers.

Each run of 256 values along the summed axis has its own scale. A result is then off by about 1e-5
of the product of its two operands' norms, which is less than in TF32, and comes twice as fast as in
float32. Small products, and those on other platforms, are in float32.
"""

import jax
import jax.numpy as jnp

from numfmt.native import library
from numfmt.ptq.statistics import dot
from numfmt.quant.kernel_choice import kernel_or

LEAST_LENGTH = 128  # with a shorter axis, rounding the operands takes longer than it saves
_PORTABLE_LANES = 4


def gram(x: jax.Array, total: jax.Array | None = None) -> jax.Array:
    """Gives `x.T @ x`, plus the symmetric `total`. The kernel computes only one triangle."""
    return _product(x, None, (True, True), total)


def cross(x: jax.Array, y: jax.Array, total: jax.Array | None = None) -> jax.Array:
    """Gives `x.T @ y`, plus `total`."""
    return _product(x, y, (True, True), total)


@jax.custom_vjp
def linear(x: jax.Array, w: jax.Array) -> jax.Array:
    """Gives `x @ w.T`, for `x` of float32 and `w` of `[out, in]`."""
    return _product(x, w, (False, False))


def _linear_forward(x: jax.Array, w: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return linear(x, w), (x, w)


def _linear_backward(operands: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple:
    x, w = operands
    return _product(dy, w, (False, True)), cross(dy, x).astype(w.dtype)


linear.defvjp(_linear_forward, _linear_backward)


def in_int16(
    a: jax.Array, b: jax.Array | None, transposed: tuple[bool, bool], total: jax.Array | None
) -> jax.Array:
    """Calls the kernel, for matrices of float32 or bfloat16.

    Args:
      a: `[rows, summed]`, or the reverse if it is transposed.
      b: `[columns, summed]`, likewise; or None for `a` again.
      transposed: for each of those two.
      total: what is added to the product, or None.
    """
    rows = a.shape[transposed[0]]
    columns = rows if b is None else b.shape[transposed[1]]
    result = jax.ShapeDtypeStruct((rows, columns), jnp.float32)
    aliases = None if total is None else {2: 0}
    settings = *transposed, b is None
    return library.call("int16_matmul", result, [a, b, total], settings, aliases=aliases)


def _product(
    a: jax.Array, b: jax.Array | None, transposed: tuple[bool, bool], total: jax.Array | None = None
) -> jax.Array:
    def in_float32(a: jax.Array, b: jax.Array | None, total: jax.Array | None) -> jax.Array:
        left, right = a.astype(jnp.float32), (a if b is None else b).astype(jnp.float32)
        product = dot(left.T if transposed[0] else left, right if transposed[1] else right.T)
        return product if total is None else total + product

    def native(a: jax.Array, b: jax.Array | None, total: jax.Array | None) -> jax.Array:
        return in_int16(a, b, transposed, total)

    fits = all(
        min(each.shape) >= LEAST_LENGTH and each.dtype in (jnp.float32, jnp.bfloat16)
        for each in jax.tree.leaves((a, b))
    )
    if not fits or library.why_not() or library.library().lanes == _PORTABLE_LANES:
        return in_float32(a, b, total)
    return kernel_or(native, in_float32, a, b, total)
