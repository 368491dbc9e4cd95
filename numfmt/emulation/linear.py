"""A layer's product in an accumulator, with its operands as a kernel would hand them over."""

import functools
from typing import Any

import jax
from jax import lax

from numfmt.emulation import accumulators
from numfmt.emulation.product import matmul
from numfmt.formats import Format, IntFormat, get_format
from numfmt.formats.registry import FP32
from numfmt.lossless import Compressed, decompress
from numfmt.ops import scaled
from numfmt.ops.activations import quantized_inputs
from numfmt.ops.prepared import Prepared
from numfmt.ops.product import in_basis_of_codes
from numfmt.quant import QArray, Scheme, dequantize
from numfmt.tracing.differentiating import differentiated_as

Operand = QArray | jax.Array
Kind = Scheme | Format  # a quantized operand's scheme, or a dense one's type


def product(a: Operand, b: Operand, accumulator: Any) -> jax.Array:
    """Multiply `[M, K]` by `[K, N]` in an accumulator, and return float32.

    Raises:
      ValueError: with the answer of `why_not`.
    """
    kinds = [_kind_of(each) for each in (a, b)]
    if obstacle := why_not(accumulator, *kinds):
        raise ValueError(obstacle)
    if not (a.size and b.size):
        return scaled.xla_product(a, b)
    formats = _decoded_formats(accumulator, *kinds)
    if formats is not None:
        left, right = (dequantize(x) if isinstance(x, QArray) else x for x in (a, b))
        return matmul(left, right, inputs=formats, accumulator=accumulator)
    assert isinstance(a, QArray) and isinstance(b, QArray)
    if _sums_integers(accumulator, a.scheme, b.scheme):
        return scaled.xla_product(a, b)
    return matmul(a, b, accumulator=accumulator)


def why_not(accumulator: Any, a: Kind, b: Kind) -> str | None:
    """Say why an accumulator cannot sum the product of two such operands, or return None."""
    a, b = (_without_scales(each) for each in (a, b))
    formats = _decoded_formats(accumulator, a, b)
    if formats is not None:
        return accumulators.why_not(accumulator, *formats)
    assert isinstance(a, Scheme) and isinstance(b, Scheme)
    return None if _sums_integers(accumulator, a, b) else accumulators.why_not(accumulator, a, b)


def linear(
    x: jax.Array,
    w: Operand | Compressed | Prepared,
    accumulator: Any,
    activations: Scheme | None = None,
    scale: jax.Array | None = None,
) -> jax.Array:
    """Compute `matmul(x, w)` in an accumulator, with a straight-through gradient for `x`.

    `x` is first rounded to `activations`, under a calibrated `scale` if one is given. `w` is a
    matrix; or a stack of them, and then `x` has the same leading axes.
    """
    if isinstance(w, Prepared):
        raise ValueError("an accumulator needs the weight as it is stored, and not prepared")
    if len(w.shape) > 2:
        each = functools.partial(linear, accumulator=accumulator, activations=activations)
        return jax.vmap(functools.partial(each, scale=scale))(x, w)
    x, weight = in_basis_of_codes(x, w)
    if isinstance(weight, Compressed):
        weight = decompress(weight)
    rows = lax.stop_gradient(x).reshape(-1, x.shape[-1])
    inputs = rows if activations is None else quantized_inputs(rows, activations, scale)
    y = product(inputs, weight, accumulator).astype(x.dtype)
    return differentiated_as(y.reshape(*x.shape[:-1], w.shape[1]), _dense, x, weight)


def _dense(x: jax.Array, w: Operand) -> jax.Array:
    return x @ (dequantize(w, x.dtype) if isinstance(w, QArray) else w.astype(x.dtype))


def _kind_of(x: Operand) -> Kind:
    return _without_scales(x.scheme) if isinstance(x, QArray) else get_format(x.dtype)


def _without_scales(kind: Kind) -> Kind:
    """Take a scheme that has no scales for its format."""
    return kind.element if isinstance(kind, Scheme) and kind.scale_format is None else kind


def _decoded_formats(accumulator: Any, a: Kind, b: Kind) -> tuple[Format, Format] | None:
    """Return the formats in which both operands meet as values, or None if their codes meet.

    A plain sum takes values as they are. Beside a dense operand, a kernel decodes the other to the
    same type; and float32 reaches a tensor core as tf32.
    """
    if accumulators.is_plain(accumulator):
        return FP32, FP32
    dense = [kind for kind in (a, b) if not isinstance(kind, Scheme)]
    if not dense:
        return None
    if FP32 in dense or dense[0] != dense[-1]:
        return get_format("tf32"), get_format("tf32")
    return dense[0], dense[0]


def _sums_integers(accumulator: Any, a: Scheme, b: Scheme) -> bool:
    """Say whether a card would sum the elements as integers, which is exact."""
    are_integers = isinstance(a.element, IntFormat) and isinstance(b.element, IntFormat)
    return are_integers and isinstance(accumulator, str)
