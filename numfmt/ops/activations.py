"""Products whose activations are rounded too, with a straight-through gradient."""

import functools

import jax

from numfmt.formats.encoding import straight_through
from numfmt.ops.prepared import Prepared
from numfmt.ops.product import matmul
from numfmt.quant import QArray, Scheme, dequantize, quantize
from numfmt.quant.conversion import quantize_with
from numfmt.tracing.differentiating import differentiated_as


def quantized_inputs(x: jax.Array, scheme: Scheme, scale: jax.Array | None) -> QArray:
    """Quantize activations, under a calibrated `scale` if one is given."""
    if scale is None:
        return quantize(x, scheme)
    return quantize_with(x, scheme, -1, "nearest_even", None, None, scale)


def rounded_inputs(x: jax.Array, scheme: Scheme, scale: jax.Array | None) -> jax.Array:
    """Round activations to `scheme`, under a calibrated `scale` if one is given."""
    return straight_through(
        lambda x, scale: dequantize(quantized_inputs(x, scheme, scale)), x, scale
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def both_quantized(
    x: jax.Array, kernel: QArray | Prepared, scale: jax.Array | None, activations: Scheme
) -> jax.Array:
    """Quantize `x` and multiply it undecoded. The gradient is that of `matmul(x, kernel)`."""
    y = matmul(quantized_inputs(x, activations, scale), kernel).astype(x.dtype)
    return differentiated_as(y, matmul, x, kernel)


@both_quantized.defjvp
def _both_quantized_jvp(
    activations: Scheme, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    x, kernel, scale = primals
    _, linear = jax.linearize(lambda x: matmul(x, kernel), x)
    return both_quantized(x, kernel, scale, activations), linear(tangents[0])
