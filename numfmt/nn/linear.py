"""A linear layer that multiplies from packed weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from numfmt.emulation import accumulators
from numfmt.emulation import linear as emulated
from numfmt.formats.hadamard import hadamard
from numfmt.ops import Prepared, matmul, prepare
from numfmt.ops.activations import both_quantized, rounded_inputs
from numfmt.ops.prepared import Weight, check_weight
from numfmt.ops.product import takes_quantized
from numfmt.quant import Scheme, get_scheme, platforms
from numfmt.quant.scheme import SchemeLike, takes_one_scale


class QuantizedLinear(nnx.Module):
    """This layer computes `x @ kernel + bias` from a packed kernel, which optimizers skip.

    Args:
      kernel: `[in, out]`, with blocks along `in`.
      bias: `[out]`, or None.
      activations: a scheme that the input is rounded to on each call, along its last axis, with
        a straight-through gradient.
      input_scale: a calibrated scale for a per-tensor `activations` scheme, or the tensor scale of
        a two-level one. By default each input sets its own.
      dtype: the type to compute in; by default the input's, promoted with `param_dtype`.
      param_dtype: the type that the kernel had before it was quantized.
      accumulator: sums the product as `emulation.matmul` does. The kernel must not be prepared.
    """

    def __init__(
        self,
        kernel: Weight | Prepared,
        bias: jax.Array | nnx.Variable | None = None,
        *,
        activations: SchemeLike | None = None,
        input_scale: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.bfloat16,
        accumulator: Any = None,
    ) -> None:
        self.in_features, self.out_features = kernel.shape[-2:]
        self.activations = None if activations is None else get_scheme(activations)
        # Inputs are rounded after their rotation, so the layer takes that over from the kernel.
        self.rotation = getattr(kernel, "rotation", 1) if self.activations else 1
        if self.rotation > 1:
            check_weight(kernel)
            kernel = dataclasses.replace(kernel, rotation=1)  # type: ignore[arg-type]
        self.input_scale = nnx.data(_checked_scale(input_scale, self.activations))
        self.accumulator = None if accumulator is None else accumulators.resolved(accumulator)
        self.both_quantized = False
        if self.accumulator is None:
            if self.activations is None or platforms.likely_platform(kernel) == "cpu":
                kernel = prepare(kernel)
            # A GPU's tensor cores take both operands only as they are stored.
            scheme = self.activations
            self.both_quantized = bool(scheme and takes_quantized(scheme, kernel))
            kernel = kernel if self.both_quantized else prepare(kernel)
        self.kernel = nnx.Variable(kernel)
        wrapped = bias is None or isinstance(bias, nnx.Variable)
        self.bias = nnx.data(bias if wrapped else nnx.Param(bias))
        self.dtype = dtype
        self.param_dtype = param_dtype

    def __call__(self, inputs: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):  # no array has param_dtype, so none is mixed
            x = jnp.asarray(inputs, self.dtype or jnp.result_type(inputs, self.param_dtype))
        if self.rotation > 1:
            x = hadamard(x, self.rotation)
        kernel = self.kernel.get_value()
        scale = None if self.input_scale is None else self.input_scale[...]
        if self.accumulator is not None:
            y = emulated.linear(x, kernel, self.accumulator, self.activations, scale)
        elif self.activations is None:
            y = matmul(x, kernel)
        elif self.both_quantized:
            y = both_quantized(x, kernel, scale, self.activations)
        else:
            y = matmul(rounded_inputs(x, self.activations, scale), kernel)
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)


def _checked_scale(scale: ArrayLike | None, activations: Scheme | None) -> nnx.Variable | None:
    if scale is None:
        return None
    if activations is None or not takes_one_scale(activations) or jnp.size(scale) != 1:
        raise ValueError(
            "an input_scale is one number, for symmetric activations with a scale per tensor or "
            "with two levels"
        )
    return nnx.Variable(jnp.asarray(scale, jnp.float32).reshape(()))
