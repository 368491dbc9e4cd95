"""A matrix with one code to an element: every layout is made from this, and can return to it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from numfmt.formats import Format, decode, unpack
from numfmt.formats.decoding import codes_of
from numfmt.formats.registry import FP32
from numfmt.lossless import Compressed, decompress
from numfmt.native.partitioning import Dimensions, whole_units
from numfmt.ops.layouts import terms
from numfmt.ops.layouts.terms import Nested, Terms
from numfmt.quant import QArray, Scheme, get_scheme
from numfmt.quant.blocks import block_shape
from numfmt.quant.decoding import stored_scale
from numfmt.quant.elements import Grid, decode_elements
from numfmt.quant.qarray import static
from numfmt.quant.scheme import without_rule
from numfmt.quant.storage import stored_zero_codes

LOSSLESS = get_scheme("bf16", name="lossless")


class MatrixLayout(Protocol):
    """What every layout of one `[K, N]` matrix offers. Each layout is a pytree.

    One that can be split over devices also has `dimensions()`, which names its axes `k` and `n`,
    and `share(inputs, outputs)`, which divides its static sizes by the numbers of shards.
    """

    @property
    def granule(self) -> int:
        """The number of columns that are stored together."""

    def unpacked(self, start: jax.Array | int, width: int) -> "Unpacked":
        """Unpack `width` columns from `start`, a multiple of the granule that may be traced."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Unpacked:
    """One `[K, N]` matrix, by column.

    Attributes:
      codes: `[N, K]`.
      scale: the block scales `[N, blocks]`, or None if a column has only one.
      zero: uint8 zero point codes `[N, blocks]`, or None.
      column_scale: float32 `[N]`, applied to the product: the tensor scale, or a column's only one.
      offset: what each block subtracts, held as its scale is; or None.
    """

    codes: jax.Array
    scale: Terms | None
    zero: jax.Array | None
    column_scale: jax.Array
    scheme: Scheme = static()
    block: int = static()
    offset: Terms | None = None

    granule = 1

    def unpacked(self, start: jax.Array | int, width: int) -> "Unpacked":
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, width), self)

    def values(self, column_scale: jax.Array | float = 1.0) -> jax.Array:
        """Decode to float32 `[N, K]`. With `column_scale[:, None]`, this equals `dequantize`."""

        def spread(by_block: jax.Array) -> jax.Array:
            return by_block.repeat(self.block, 1)[:, : self.codes.shape[1]]

        scheme = self.scheme
        if scheme.scale_format is None:
            return decode(self.codes, scheme.element)
        step = jnp.float32(1)
        if self.scale is not None:
            step = spread(terms.decoded(self.scale, scheme))
        zero = (
            scheme.implied_zero if self.zero is None else spread(decode(self.zero, scheme.element))
        )
        values = decode_elements(self.codes, Grid(step * column_scale, zero), scheme)
        if self.offset is None:
            return values
        return values - spread(terms.decoded(self.offset, scheme)) * column_scale

    def in_one_level(self) -> "Unpacked":
        """Decode any nested scales and offsets to float32."""
        scale, offset = (
            codes_of(terms.decoded(each, self.scheme), FP32) if isinstance(each, Nested) else each
            for each in (self.scale, self.offset)
        )
        scheme = dataclasses.replace(self.scheme, nested=None)
        return dataclasses.replace(self, scale=scale, offset=offset, scheme=scheme)

    def with_nan_columns(self, codes: jax.Array, fmt: Format) -> "Unpacked":
        """Make NaN the scale of each column where `codes` has one, for decoders that miss it."""
        has_nan = jnp.isnan(decode(codes, fmt)).any(1)
        return dataclasses.replace(
            self, column_scale=jnp.where(has_nan, jnp.nan, self.column_scale)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stored:
    """A weight that was not prepared. Its codes stay in their bytes until columns are asked for."""

    data: jax.Array  # `[N, bytes]`, or if transposed `[K, bytes]`
    rest: Unpacked  # with no codes
    inputs: int = static()
    transposed: bool = static(default=False)

    @property
    def granule(self) -> int:
        return 8 if self.transposed else 1

    @property
    def outputs(self) -> int:
        return len(self.rest.codes)

    def unpacked(self, start: jax.Array | int, width: int) -> Unpacked:
        bits = min(self.rest.scheme.element.bits, 8)
        if self.transposed:
            data = lax.dynamic_slice_in_dim(self.data, start // 8 * bits, width // 8 * bits, 1)
            codes = (data if bits == 8 else unpack(data, bits, length=width)).T
        else:
            data = lax.dynamic_slice_in_dim(self.data, start, width)
            codes = data if bits == 8 else unpack(data, bits, length=self.inputs)
        return dataclasses.replace(self.rest.unpacked(start, width), codes=codes)

    def dimensions(self) -> Dimensions:
        rest = self.rest
        by_block = ["n k" for _ in jax.tree.leaves((rest.scale, rest.zero))]
        offsets = ["n k" for _ in jax.tree.leaves(rest.offset)]
        names = "k n" if self.transposed else "n k", "n _", by_block, "n", offsets
        inputs = input_units(self.inputs, rest.block, rest.scheme, 1 if self.transposed else 8)
        return Dimensions(names, {"k": inputs, "n": whole_units(self.outputs, self.granule)})

    def share(self, inputs: int, outputs: int) -> "Stored":
        own = self.inputs // inputs
        rest = dataclasses.replace(self.rest, block=min(self.rest.block, own))
        return dataclasses.replace(self, rest=rest, inputs=own)


def input_units(inputs: int, block: int, scheme: Scheme, run: int) -> int:
    """Count the pieces of K that hold whole runs, and whole blocks unless there is only one."""
    if terms.stay_nested(scheme):
        return whole_units(inputs, math.lcm(block * terms.nested_blocks(scheme), run))
    return whole_units(inputs, run if block >= inputs else math.lcm(block, run))


def from_qarray(q: QArray) -> Stored:
    """Wrap a matrix whose blocks run along K, and which is stored as `[N, K]`."""
    scheme = without_rule(q.scheme)
    outputs, inputs = q.shape
    rows, block = block_shape(scheme.block, q.shape)

    def by_column(per_block: jax.Array) -> jax.Array:
        return per_block if len(per_block) == outputs else per_block.repeat(rows, 0)[:outputs]

    column_scale = jnp.full(outputs, 1 if q.tensor_scale is None else q.tensor_scale, jnp.float32)
    scale = zero = offset = None
    has_second_term = scheme.two_level or scheme.nested or scheme.offsets
    if q._scale is not None and q._scale.shape[-1] == 1 and not has_second_term:
        column_scale *= by_column(stored_scale(q))[:, 0]
    elif q._scale is not None:
        scale = jax.tree.map(by_column, terms.of(q._scale, scheme))
    if not scheme.symmetric:
        zero = by_column(stored_zero_codes(q))
    if scheme.offsets:
        offset = terms.of(q._offset, scheme)
    rest = Unpacked(q.data[:, :0], scale, zero, column_scale, scheme, block, offset)
    return Stored(q.data, rest, inputs)


def from_bf16(patterns: jax.Array) -> Unpacked:
    """Wrap `[N, K]` bit patterns of bf16 values."""
    ones = jnp.ones(len(patterns), jnp.float32)
    return Unpacked(patterns.astype(jnp.uint16), None, None, ones, LOSSLESS, patterns.shape[1])


def from_compressed(c: Compressed) -> Unpacked:
    """Decode a lossless weight, for a back end that cannot read it as it is."""
    return from_bf16(jnp.atleast_2d(decompress(c).T).view(jnp.uint16))


def interchanged(w: MatrixLayout, outputs: int) -> Unpacked:
    """Unpack a whole matrix, so that another back end can lay it out."""
    return w.unpacked(0, outputs)


def side_by_side(parts: Sequence[Unpacked]) -> Unpacked:
    """Concatenate the columns of matrices that have one scheme."""
    if len({each.scheme.nested for each in parts}) > 1:  # Some were prepared in one level.
        parts = [each.in_one_level() for each in parts]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)
