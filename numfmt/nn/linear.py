"""A linear layer that multiplies from packed weights."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from numfmt.ops import Prepared, matmul, prepare
from numfmt.ops.prepared import Weight
from numfmt.ops.scaled import are_native
from numfmt.quant import QArray, Scheme, fake_quantize, get_scheme, quantize
from numfmt.quant.scheme import SchemeLike


class QuantizedLinear(nnx.Module):
    """`x @ kernel + bias`. The kernel is not an `nnx.Param`, so optimizers leave it alone.

    Args:
      kernel: `[in, out]`, with blocks along `in`.
      bias: `[out]`, or None.
      activations: a scheme that the input is rounded to on each call, along its last axis, with
        a straight-through gradient.
      dtype: the type to compute in; by default the input's, promoted with `param_dtype`.
      param_dtype: the type that the kernel had before it was quantized.
    """

    def __init__(
        self,
        kernel: Weight | Prepared,
        bias: jax.Array | nnx.Variable | None = None,
        *,
        activations: SchemeLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        self.in_features, self.out_features = kernel.shape[-2:]
        self.activations = None if activations is None else get_scheme(activations)
        native = (
            isinstance(kernel, QArray)
            and self.activations
            and are_native(self.activations, kernel.scheme, self.in_features)
        )
        self.kernel = nnx.Variable(kernel if native else prepare(kernel))
        wrapped = bias is None or isinstance(bias, nnx.Variable)
        self.bias = nnx.data(bias if wrapped else nnx.Param(bias))
        self.dtype = dtype
        self.param_dtype = param_dtype

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = jnp.asarray(inputs, self.dtype or jnp.result_type(inputs, self.param_dtype))
        kernel = self.kernel.get_value()
        if self.activations is None:
            y = matmul(x, kernel)
        elif isinstance(kernel, Prepared):
            y = matmul(fake_quantize(x, self.activations), kernel)
        else:
            y = _both_quantized(x, kernel, self.activations)
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _both_quantized(x: jax.Array, kernel: QArray, activations: Scheme) -> jax.Array:
    return matmul(quantize(x, activations), kernel).astype(x.dtype)


@_both_quantized.defjvp
def _(activations: Scheme, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    x, kernel = primals
    linear = jax.linearize(lambda x: matmul(x, kernel), x)[1]
    return _both_quantized(x, kernel, activations), linear(tangents[0])
