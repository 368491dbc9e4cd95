"""`quantize` on the native kernels, which follow `scales` and `elements` bit for bit."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, IntFormat, pack
from numfmt.formats.bits import to_bits
from numfmt.formats.encoding import table_steps
from numfmt.formats.packing import packed_length
from numfmt.formats.registry import BF16, E4M3, E8M0, FP16, FP32, native_dtype
from numfmt.formats.rounding import Rounding
from numfmt.formats.widening import widen
from numfmt.native import library
from numfmt.quant import scales
from numfmt.quant.blocks import block_shape
from numfmt.quant.qarray import QArray
from numfmt.quant.scheme import Scheme, is_fitted
from numfmt.quant.storage import spare_codes

_WIDEST_VECTOR = 16
_FLOAT, _INTEGER, _TABLE = range(3)  # as in csrc/quantize.cc


def why_not(scheme: Scheme, rounding: Rounding, size: int) -> str | None:
    """Say why the kernels do not take this work, built or not, or return None if they do."""
    element = scheme.element
    block = scheme.block
    if rounding != "nearest_even" or scheme.scale != "absmax" or is_fitted(scheme):
        return "the kernels round to nearest even, by the absmax rule"
    if block != "channel" and (not isinstance(block, int) or block % _WIDEST_VECTOR):
        return f"the kernels take whole channels, or blocks in multiples of {_WIDEST_VECTOR}"
    usual = element.bits <= 8 and scheme.scale_format in (FP32, BF16, FP16, E4M3, E8M0)
    if isinstance(element, FloatFormat):
        usual &= element.subnormals and element.mantissa_bits > 0 and element.specials != "fnuz"
        usual &= element.min_exponent > -100
    if not usual or (scheme.two_level and not scheme.symmetric):
        return f"the kernels do not encode {scheme}"
    return None if size else "the array is empty"


def quantized(
    x: jax.Array,
    scheme: Scheme,
    order: tuple[int, ...],
    amax: jax.Array | None,
    given: jax.Array | None,
) -> QArray:
    """Quantize along the last axis. `amax` and `given` are as `choose_scales` takes them."""
    assert scheme.scale_format is not None
    x = x if x.dtype == jnp.bfloat16 else widen(x)
    *rows, length = x.shape
    block = block_shape(scheme.block, x.shape)[-1]
    bits = scheme.element.bits
    call = functools.partial(library.call, vmap_method="broadcast_all")
    tensor = given if scheme.two_level else None
    if scheme.two_level and given is None:
        found = call("amax", jax.ShapeDtypeStruct((), jnp.float32), [x], [block])
        tensor = _tensor_scale(found if amax is None else jnp.maximum(found, amax), scheme)

    blocks = -(-length // block)
    results = (
        jax.ShapeDtypeStruct((*rows, packed_length(length, 4 if bits == 4 else 8)), jnp.uint8),
        jax.ShapeDtypeStruct((*rows, blocks), native_dtype(scheme.scale_format)),
        jax.ShapeDtypeStruct((*rows, 0 if scheme.symmetric else blocks), jnp.uint8),
    )
    bounds = _fixed_bounds(scheme) if tensor is None else _bounds(lax.stop_gradient(tensor), scheme)
    data, scale, zero = call("quantize", results, [x, bounds], _encoding(scheme, block))
    data = data if bits in (4, 8) else pack(data, bits)
    if scheme.symmetric:
        zero = None
    elif bits < 8:
        zero = pack(zero, bits)
    spare = spare_codes(length, bits), 0 if scheme.symmetric else spare_codes(blocks, bits)
    return QArray(data, scale, zero, tensor, None, scheme, order, spare)


@functools.partial(jax.jit, static_argnums=1)
def _tensor_scale(amax: jax.Array, scheme: Scheme) -> jax.Array:
    return scales.tensor_scale(amax, scheme)


@functools.partial(jax.jit, static_argnums=1)
def _bounds(tensor: jax.Array | None, scheme: Scheme) -> jax.Array:
    """Pack the kernel's tensor scale, its divisor, and the least and greatest scale code."""
    factor = jnp.float32(1) if tensor is None else tensor
    codes = (code.astype(jnp.uint32) for code in scales.storable_codes(tensor, scheme))
    return jnp.stack([to_bits(factor), to_bits(scales.levels(scheme) * factor), *codes])


@functools.cache
def _fixed_bounds(scheme: Scheme) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.asarray(_bounds(None, scheme))


@functools.cache
def _encoding(scheme: Scheme, block: int) -> list[int | float]:
    """List the settings of the kernel, in the order in which csrc/quantize.cc reads them."""
    element = scheme.element
    fmt = scheme.scale_format
    assert fmt is not None
    steps: list[int] = []
    own: Sequence[int | float]
    if isinstance(element, IntFormat):
        ends = (end & ((1 << element.bits) - 1) for end in (element.max, element.min))
        kind = _INTEGER
        own = [element.min, element.max, scheme.implied_zero, 0, 0, *ends]
    elif isinstance(element, FloatFormat):
        shape = element.mantissa_bits, element.min_exponent + 127
        kind = _FLOAT
        own = [0, element.max, 0, *shape, *_nan_codes(element)]
    else:
        steps = table_steps(element, "nearest_even")
        kind = _TABLE
        zero_code = sum(step <= 0 for step in steps)
        own = [0, 0, 0, 0, 0, zero_code, zero_code]
    common = kind, block, element.bits, scales.has_zero(element)
    of_scale = fmt.mantissa_bits, max(fmt.min_exponent + 127, 1), _nan_codes(fmt)[0]
    floor = math.floor(math.log2(scales.levels(scheme)))
    return [*common, *own, *of_scale, floor, *steps, *[0] * (255 - len(steps))]


def _nan_codes(fmt: FloatFormat) -> list[int]:
    """Return the codes that `encode` gives to a positive and to a negative NaN."""
    sign = 1 << (fmt.bits - 1)
    if not fmt.has_nan:
        return [sign, 0]
    nan = fmt.max_code + 1 + (1 << (fmt.mantissa_bits - 1) if fmt.specials == "ieee" else 0)
    return [nan, nan | sign]
