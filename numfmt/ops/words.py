"""The weight layout of the XLA forms: codes in uint32 words, `[K / codes in a word, N]`.

With outputs along the last axis, decoding is the same shift for a whole vector of words.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import FloatFormat, Format, IntFormat, decode
from numfmt.formats.bits import from_bits
from numfmt.formats.decoding import codes_of
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16
from numfmt.quant import QArray, Scheme, qarray
from numfmt.quant.blocks import block_shape
from numfmt.quant.qarray import static

RUN = 32  # K is padded to a multiple of this, which fills whole words at any width


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Words:
    """One `[K, N]` matrix.

    Attributes:
      planes: the codes, cut into fields whose widths are powers of two, highest bits first.
      scale: block scales `[blocks, N]` in their stored type, or None if a column has only one.
      zero: uint8 zero point codes `[blocks, N]`, or None.
      column_scale: float32 `[N]`, applied to the product: the tensor scale, a column's only
        scale, and NaN if the column has a NaN code, which `elements` need not notice.
    """

    planes: tuple[jax.Array, ...]
    scale: jax.Array | None
    zero: jax.Array | None
    column_scale: jax.Array
    scheme: Scheme = static()
    block: int = static()


def plane_widths(bits: int) -> list[int]:
    if bits > 8:
        return [16 if bits <= 16 else 32]
    return [width for width in (8, 4, 2, 1) if bits & width]


def from_qarray(q: QArray) -> Words:
    """The words of a matrix whose blocks run along K."""
    scheme, codes = q.scheme, qarray.stored_codes(q)
    outputs, bits = len(codes), scheme.element.bits
    rows, block = block_shape(scheme.block, codes.shape)

    def by_column(per_block: jax.Array) -> jax.Array:
        return per_block.T if len(per_block) == outputs else per_block.repeat(rows, 0)[:outputs].T

    column_scale = jnp.full(outputs, 1 if q.tensor_scale is None else q.tensor_scale, jnp.float32)
    scale = zero = None
    if q._scale is not None and q._scale.shape[-1] == 1 and not scheme.two_level:
        column_scale *= by_column(qarray.stored_scale(q))[0]
    elif q._scale is not None:
        scale = by_column(codes_of(q._scale, scheme.scale_format))  # type: ignore[arg-type]
    if not scheme.symmetric:
        zero = by_column(qarray.stored_zero_codes(q))
    if _fits_half(scheme.element) and scheme.element.has_nan:
        has_nan = jnp.isnan(decode(codes, scheme.element)).any(-1)
        column_scale = jnp.where(has_nan, jnp.nan, column_scale)

    widths = plane_widths(bits)
    codes = pad_axis(codes, RUN).astype(jnp.uint32) << sum(widths) - bits
    planes = []
    for index, width in enumerate(widths):
        fields = codes >> sum(widths[index + 1 :]) & np.uint32((1 << width) - 1)
        fields = fields.reshape(outputs, codes.shape[1] * width // 32, 32 // width)
        shifts = np.arange(0, 32, width, dtype=np.uint32)[None, None]
        planes.append((fields << shifts).sum(-1, dtype=jnp.uint32).T)
    return Words(tuple(planes), scale, zero, column_scale, scheme, block)


def all_codes(w: Words) -> jax.Array:
    """`[padded K, N]` words that each begin with one code."""
    fields = []
    for plane, width in zip(w.planes, plane_widths(w.scheme.element.bits), strict=True):
        shifts = np.arange(32 - width, -1, -width, dtype=np.uint32)[None, :, None]
        fields.append((plane[:, None] << shifts).reshape(-1, plane.shape[-1]))
    return _joined(fields, w.scheme.element.bits)


def codes_at(w: Words, run: int, index: int) -> jax.Array:
    """As `all_codes`, but only position `index` of each `run` inputs."""
    fields = []
    for plane, width in zip(w.planes, plane_widths(w.scheme.element.bits), strict=True):
        word, place = divmod(index * width, 32)
        words = plane.reshape(-1, run * width // 32, plane.shape[-1])[:, word]
        fields.append(words << 32 - width - place)
    return _joined(fields, w.scheme.element.bits)


def _joined(fields: list[jax.Array], bits: int) -> jax.Array:
    if len(fields) == 1:
        return fields[0]
    widths = plane_widths(bits)
    parts = [f >> 32 - widths[i] << 32 - sum(widths[: i + 1]) for i, f in enumerate(fields)]
    return functools.reduce(jnp.bitwise_or, parts)


def elements(leading: jax.Array, fmt: Format) -> tuple[jax.Array, float]:
    """Decode the code at the top of each word. Multiply by the second result to get its value."""
    if isinstance(fmt, IntFormat):
        aligned = leading.view(jnp.int32) if fmt.signed else leading
        return (aligned >> 32 - fmt.bits).astype(jnp.int32).astype(jnp.float32), 1.0
    if fmt == BF16:
        return from_bits(leading & np.uint32(0xFFFF_0000)), 1.0
    if isinstance(fmt, FloatFormat) and _fits_half(fmt):
        # Hardware widens float16, subnormals included, in one instruction.
        mask = 0x8000 | (1 << fmt.bits - 1) - 1 << 10 - fmt.mantissa_bits
        half = leading.view(jnp.int32) >> 21 - fmt.exponent_bits & mask
        return half.astype(jnp.uint16).view(jnp.float16).astype(jnp.float32), 2.0 ** (15 - fmt.bias)
    return decode(leading >> 32 - fmt.bits, fmt), 1.0


def _fits_half(fmt: Format) -> bool:
    if not isinstance(fmt, FloatFormat) or not fmt.signed or not fmt.subnormals:
        return False
    if fmt.exponent_bits == 5:
        return fmt.specials == "ieee" and fmt.mantissa_bits <= 10
    return fmt.exponent_bits < 5 and fmt.specials in ("fn", "finite") and fmt.mantissa_bits <= 10


def block_terms(w: Words, count: int, stride: int) -> tuple[Any, Any]:
    """The float32 zero points and scales at inputs `0, stride, ...`; None where there are none."""

    def sampled(codes: jax.Array, fmt: Any) -> jax.Array:
        values = decode(codes, fmt)
        if len(values) == 1:
            return values
        repeats = w.block // stride
        missing = max(0, -(-count // repeats) - len(values))
        return jnp.pad(values, [(0, missing), (0, 0)]).repeat(repeats, 0)[:count]

    zero = w.scheme.implied_zero or None if w.zero is None else sampled(w.zero, w.scheme.element)
    return zero, None if w.scale is None else sampled(w.scale, w.scheme.scale_format)
