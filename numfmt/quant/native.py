"""`quantize` on the native kernels, which follow `scales` and `elements` bit for bit."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format, IntFormat, TableFormat, pack
from numfmt.formats.bits import to_bits
from numfmt.formats.packing import packed_length
from numfmt.formats.registry import BF16, E4M3, E8M0, FP16, FP32, native_dtype
from numfmt.formats.rounding import Rounding
from numfmt.formats.tables import table_steps
from numfmt.formats.widening import widen
from numfmt.native import library
from numfmt.native.partitioning import WHOLE, Shard, whole_units
from numfmt.quant import scales
from numfmt.quant.blocks import block_shape
from numfmt.quant.qarray import QArray
from numfmt.quant.scheme import Scheme, is_fitted
from numfmt.quant.storage import spare_codes

ROUNDINGS = "nearest_even", "stochastic"
_WIDEST_VECTOR = 16
_NEVER_REACHED = 2**31 - 1  # the step of a code past the end of a table
_FLOAT, _INTEGER, _TABLE = range(3)  # as in csrc/elements.h


def why_not(scheme: Scheme, rounding: Rounding, size: int) -> str | None:
    """Say why the kernels do not take this work, built or not, or return None if they do."""
    element = scheme.element
    block = scheme.block
    if rounding not in ROUNDINGS or scheme.scale not in ("absmax", "ceil") or is_fitted(scheme):
        return "the kernels round to nearest even or stochastically, by the absmax or ceil rule"
    if rounding == "stochastic" and isinstance(element, TableFormat):
        return "the kernels round to a table's nearest value only"
    if block != "channel" and (not isinstance(block, int) or block % _WIDEST_VECTOR):
        return f"the kernels take whole channels, or blocks in multiples of {_WIDEST_VECTOR}"
    usual = takes(element) and scheme.scale_format in (FP32, BF16, FP16, E4M3, E8M0)
    usual &= not isinstance(element, FloatFormat) or element.specials != "fnuz"
    if not usual or (scheme.two_level and not scheme.symmetric):
        return f"the kernels do not encode {scheme}"
    return None if size else "the array is empty"


def takes(element: Format) -> bool:
    """Say whether csrc/elements.h can round to this format."""
    if not isinstance(element, FloatFormat):
        return isinstance(element, IntFormat | TableFormat) and element.bits <= 8
    usual = element.signed and element.subnormals and element.mantissa_bits > 0
    usual &= element.specials != "extended" and not element.flush_to_zero
    # The kernels' arithmetic needs room inside float32's range, at both ends.
    return usual and element.bits <= 8 and element.min_exponent > -64 and element.max < 2.0**100


def quantized(
    x: jax.Array,
    scheme: Scheme,
    order: tuple[int, ...],
    amax: jax.Array | None,
    given: jax.Array | None,
    seed: jax.Array | None,
    shard: Shard = WHOLE,
) -> QArray:
    """Quantize along the last axis. `amax` and `given` are as `choose_scales` takes them.

    With a `seed` for `random_bits`, the rounding is stochastic. If `x` is a `shard`, whose
    dimensions are `axis_names`, it gets its part of the whole's codes and scales.
    """
    assert scheme.scale_format is not None
    x = x if x.dtype == jnp.bfloat16 else widen(x)
    names = axis_names(x)
    own_shape = x.shape
    if scheme.block == "channel" and shard.count(names[-1]) > 1:
        x = _with_extremes(x, shard)
    *rows, length = x.shape
    block = block_shape(scheme.block, x.shape)[-1]
    bits = scheme.element.bits
    call = functools.partial(library.call, vmap_method="broadcast_all")
    tensor = given if scheme.two_level else None
    if scheme.two_level and given is None:
        found = call("amax", jax.ShapeDtypeStruct((), jnp.float32), [x], [block])
        found = shard.max(found, *names)
        tensor = _tensor_scale(found if amax is None else jnp.maximum(found, amax), scheme)

    blocks = -(-length // block)
    results = (
        jax.ShapeDtypeStruct((*rows, packed_length(length, 4 if bits == 4 else 8)), jnp.uint8),
        jax.ShapeDtypeStruct((*rows, blocks), native_dtype(scheme.scale_format)),
        jax.ShapeDtypeStruct((*rows, 0 if scheme.symmetric else blocks), jnp.uint8),
    )
    bounds = _fixed_bounds(scheme) if tensor is None else _bounds(lax.stop_gradient(tensor), scheme)
    words = bounds if seed is None else jnp.concatenate([bounds[:-2], seed])
    if seed is not None and shard.axes:
        # Each row gets a seed of its own, whose first word shifts its counters.
        words = jnp.broadcast_to(words, (*rows, len(words)))
        words = words.at[..., -2].add(_first_positions(own_shape, shard, names))
    encoding = _encoding(scheme, block, seed is not None)
    data, scale, zero = call("quantize", results, [x, words], encoding)
    data = data if bits in (4, 8) else pack(data, bits)
    length = own_shape[-1]
    data = data[..., : packed_length(length, bits)]
    if scheme.symmetric:
        zero = None
    elif bits < 8:
        zero = pack(zero, bits)
    spare = spare_codes(length, bits), 0 if scheme.symmetric else spare_codes(blocks, bits)
    return QArray(data, scale, zero, tensor, None, scheme, order, spare)


def with_unit_tensor_scale(scheme: Scheme, length: int) -> tuple[np.ndarray, list[int | float]]:
    """Return the bounds and settings with which another kernel quantizes rows of this length."""
    block = block_shape(scheme.block, (length,))[-1]
    return _fixed_bounds(scheme), _encoding(scheme, block, False)


def axis_names(x: jax.Array) -> list[str]:
    """Name the dimensions of a tensor for `per_shard`."""
    return [f"axis{axis}" for axis in range(x.ndim)]


def units(x: jax.Array, scheme: Scheme) -> dict[str, int]:
    """Count the pieces of the last axis that hold whole blocks, and whole bytes of each leaf."""
    in_bytes = 8 // math.gcd(scheme.element.bits, 8)
    unit = in_bytes
    if isinstance(scheme.block, int):
        unit = scheme.block * (1 if scheme.symmetric else in_bytes)
    return {axis_names(x)[-1]: whole_units(x.shape[-1], unit)}


def _with_extremes(x: jax.Array, shard: Shard) -> jax.Array:
    """Append to a shard of each row the values that decide the whole row's scale."""

    def reordered(bits: jax.Array) -> jax.Array:
        """Map the bits of floats to integers in the same order, with NaN at the ends; or back."""
        return bits ^ ((bits >> 31) & 0x7FFF_FFFF)

    ranks = reordered(widen(x).view(jnp.int32))
    own = jnp.stack([ranks.max(-1), ~ranks.min(-1)], -1)
    whole = shard.max(own, axis_names(x)[-1])
    extremes = reordered(jnp.stack([whole[..., 0], ~whole[..., 1]], -1))
    return jnp.concatenate([widen(x), extremes.view(jnp.float32)], -1)


def _first_positions(shape: tuple[int, ...], shard: Shard, names: list[str]) -> jax.Array:
    """Find the `positions`, in the whole tensor, of the first value in each of a shard's rows."""
    firsts = (*shape[:-1], 1)
    position = jnp.zeros(firsts, jnp.uint32)
    for axis, (name, length) in enumerate(zip(names, shape, strict=True)):
        start = jnp.uint32(shard.index(name)) * np.uint32(length)
        position = position * np.uint32(length * shard.count(name) % 2**32)
        position += start + lax.broadcasted_iota(jnp.uint32, firsts, axis)
    return position[..., 0]


@functools.partial(jax.jit, static_argnums=1)
def _tensor_scale(amax: jax.Array, scheme: Scheme) -> jax.Array:
    return scales.tensor_scale(amax, scheme)


@functools.partial(jax.jit, static_argnums=1)
def _bounds(tensor: jax.Array | None, scheme: Scheme) -> jax.Array:
    """Pack the kernel's tensor scale, its divisor, its range of scale codes, and an empty seed."""
    factor = jnp.float32(1) if tensor is None else tensor
    codes = (code.astype(jnp.uint32) for code in scales.storable_codes(tensor, scheme))
    no_seed = np.zeros(2, np.uint32)
    return jnp.stack([to_bits(factor), to_bits(scales.levels(scheme) * factor), *codes, *no_seed])


@functools.cache
def _fixed_bounds(scheme: Scheme) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        return np.asarray(_bounds(None, scheme))


@functools.cache
def _encoding(scheme: Scheme, block: int, stochastic: bool) -> list[int | float]:
    """List an `Encoding` of csrc/quantize.cc."""
    element = scheme.element
    fmt = scheme.scale_format
    assert isinstance(fmt, FloatFormat)
    steps: list[int] = []
    if isinstance(element, IntFormat):
        not_finite = [end & ((1 << element.bits) - 1) for end in (element.max, element.min)]
    elif isinstance(element, FloatFormat):
        not_finite = nan_codes(element)
    else:
        assert isinstance(element, TableFormat)
        steps = table_steps(element, "nearest_even")
        not_finite = [sum(step <= 0 for step in steps)] * 2
    common = block, stochastic, scales.has_zero(element), scheme.implied_zero
    of_scale = fmt.mantissa_bits, max(fmt.min_exponent + 127, 1), nan_codes(fmt)[0]
    levels = scales.levels(scheme)
    of_rule = math.floor(math.log2(levels)), scheme.scale == "ceil", float(levels * 2.0**-127)
    steps = [*steps, *[_NEVER_REACHED] * (255 - len(steps))]
    return [*element_settings(element), *common, *not_finite, *of_scale, *of_rule, *steps]


def element_settings(element: Format) -> list[int | float]:
    """List an `Element` of csrc/elements.h."""
    if isinstance(element, IntFormat):
        return [_INTEGER, element.bits, element.min, element.max, 0, 0]
    if isinstance(element, FloatFormat):
        lowest = element.min_exponent + 127
        return [_FLOAT, element.bits, 0, element.max, element.mantissa_bits, lowest]
    return [_TABLE, element.bits, 0, 0, 0, 0]


def nan_codes(fmt: FloatFormat) -> list[int]:
    """Return the codes that `encode` gives to a positive and to a negative NaN."""
    sign = 1 << (fmt.bits - 1)
    if not fmt.has_nan:
        return [sign, 0]
    nan = fmt.max_code + 1 + (1 << (fmt.mantissa_bits - 1) if fmt.specials == "ieee" else 0)
    return [nan, nan | sign]
