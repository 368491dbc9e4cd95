"""The weight layout of the XLA forms: codes in uint32 words, `[K / codes in a word, N]`.

With outputs along the last axis, decoding is the same shift for a whole vector of words.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import FloatFormat, Format, IntFormat, decode
from numfmt.formats.bits import from_bits
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import BF16
from numfmt.formats.types import code_dtype
from numfmt.native.partitioning import Dimensions
from numfmt.ops.layouts import terms
from numfmt.ops.layouts.terms import Terms
from numfmt.ops.layouts.unpacked import Unpacked, input_units
from numfmt.quant import Scheme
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
      offset: what each block subtracts, held as its scale is; or None.
    """

    planes: tuple[jax.Array, ...]
    scale: Terms | None
    zero: jax.Array | None
    column_scale: jax.Array
    scheme: Scheme = static()
    block: int = static()
    inputs: int = static()
    offset: Terms | None = None

    granule = 1

    def columns(self, start: jax.Array | int, width: int) -> "Words":
        """Slice `width` columns from `start`, without unpacking them."""
        return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, width, -1), self)

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        w = self.columns(start, width)
        bits = self.scheme.element.bits
        codes = (all_codes(w)[: w.inputs] >> (32 - bits)).astype(code_dtype(bits))
        scale, zero, offset = jax.tree.map(jnp.transpose, (w.scale, w.zero, w.offset))
        return Unpacked(codes.T, scale, zero, w.column_scale, w.scheme, w.block, offset)

    def dimensions(self) -> Dimensions:
        before = ["k n" for _ in jax.tree.leaves((self.planes, self.scale, self.zero))]
        names = before, "n", ["k n" for _ in jax.tree.leaves(self.offset)]
        inputs = input_units(self.inputs, self.block, self.scheme, RUN)
        return Dimensions(names, {"k": inputs, "n": self.column_scale.shape[-1]})

    def share(self, inputs: int, outputs: int) -> "Words":
        own = self.inputs // inputs
        return dataclasses.replace(self, inputs=own, block=min(self.block, own))


def plane_widths(bits: int) -> list[int]:
    """Split a code's width into powers of two, widest first."""
    if bits > 8:
        return [16 if bits <= 16 else 32]
    return [width for width in (8, 4, 2, 1) if bits & width]


def of(w: Unpacked) -> Words:
    """Pack a matrix into words."""
    scheme = w.scheme
    outputs, inputs = w.codes.shape
    bits = scheme.element.bits
    if fits_half(scheme.element) and scheme.element.has_nan:
        w = w.with_nan_columns(w.codes, scheme.element)
    widths = plane_widths(bits)
    codes = pad_axis(w.codes, RUN).astype(jnp.uint32) << (sum(widths) - bits)
    planes = []
    for index, width in enumerate(widths):
        fields = (codes >> sum(widths[index + 1 :])) & np.uint32((1 << width) - 1)
        fields = fields.reshape(outputs, codes.shape[1] * width // 32, 32 // width)
        shifts = np.arange(0, 32, width, dtype=np.uint32)[None, None]
        planes.append((fields << shifts).sum(-1, dtype=jnp.uint32).T)
    scale, zero, offset = jax.tree.map(jnp.transpose, (w.scale, w.zero, w.offset))
    return Words(tuple(planes), scale, zero, w.column_scale, scheme, w.block, inputs, offset)


def all_codes(w: Words) -> jax.Array:
    """Return `[padded K, N]` words that each begin with one code."""
    fields = []
    for plane, width in zip(w.planes, plane_widths(w.scheme.element.bits), strict=True):
        shifts = np.arange(32 - width, -1, -width, dtype=np.uint32)[None, :, None]
        fields.append((plane[:, None] << shifts).reshape(-1, plane.shape[-1]))
    return _joined(fields, w.scheme.element.bits)


def codes_at(w: Words, run: int, index: int) -> jax.Array:
    """Return what `all_codes` does, but only for position `index` of each `run` inputs."""
    fields = []
    for plane, width in zip(w.planes, plane_widths(w.scheme.element.bits), strict=True):
        word, place = divmod(index * width, 32)
        words = plane.reshape(-1, run * width // 32, plane.shape[-1])[:, word]
        fields.append(words << (32 - width - place))
    return _joined(fields, w.scheme.element.bits)


def _joined(fields: list[jax.Array], bits: int) -> jax.Array:
    """Join each plane's field, at the top of its word, into one code at the top of a word."""
    if len(fields) == 1:
        return fields[0]
    widths = plane_widths(bits)
    parts = []
    used = 0
    for field, width in zip(fields, widths, strict=True):
        used += width
        parts.append((field >> (32 - width)) << (32 - used))
    return functools.reduce(jnp.bitwise_or, parts)


def elements(leading: jax.Array, fmt: Format) -> tuple[jax.Array, float]:
    """Decode the code at the top of each word. Multiply by the second result to get its value."""
    if isinstance(fmt, IntFormat):
        aligned = leading.view(jnp.int32) if fmt.signed else leading
        return (aligned >> (32 - fmt.bits)).astype(jnp.int32).astype(jnp.float32), 1.0
    if fmt == BF16:
        return from_bits(leading & np.uint32(0xFFFF_0000)), 1.0
    if isinstance(fmt, FloatFormat) and fits_half(fmt):
        # Hardware widens float16, subnormals included, in one instruction.
        magnitude_mask = (1 << (fmt.bits - 1)) - 1
        mask = 0x8000 | (magnitude_mask << (10 - fmt.mantissa_bits))
        half = (leading.view(jnp.int32) >> (21 - fmt.exponent_bits)) & mask
        return half.astype(jnp.uint16).view(jnp.float16).astype(jnp.float32), 2.0 ** (15 - fmt.bias)
    return decode(leading >> (32 - fmt.bits), fmt), 1.0


def fits_half(fmt: Format) -> bool:
    """Say whether a shift makes the format's codes float16 values, up to one factor."""
    if not isinstance(fmt, FloatFormat) or not fmt.signed:
        return False
    if not fmt.subnormals or fmt.flush_to_zero:
        return False
    if fmt.exponent_bits == 5:
        return fmt.specials == "ieee" and fmt.mantissa_bits <= 10
    return fmt.exponent_bits < 5 and fmt.specials in ("fn", "finite") and fmt.mantissa_bits <= 10


class BlockTerms(NamedTuple):
    """A weight is `(element - zero) * scale - offset`. A term that is None plays no part."""

    zero: jax.Array | int | None
    scale: jax.Array | None
    offset: jax.Array | None


def block_terms(w: Words, count: int, stride: int) -> BlockTerms:
    """Decode the terms of the blocks at inputs `0, stride, ...`."""

    def sampled(values: jax.Array) -> jax.Array:
        if len(values) == 1:
            return values
        repeats = w.block // stride
        missing = max(0, -(-count // repeats) - len(values))
        return jnp.pad(values, [(0, missing), (0, 0)]).repeat(repeats, 0)[:count]

    implied_zero = w.scheme.implied_zero or None
    zero = implied_zero if w.zero is None else sampled(decode(w.zero, w.scheme.element))
    scale, offset = (
        None if each is None else sampled(terms.decoded(each, w.scheme, axis=0))
        for each in (w.scale, w.offset)
    )
    return BlockTerms(zero, scale, offset)
