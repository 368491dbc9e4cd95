"""`Layout`: how another tool lays one quantized matrix out in buffers."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from numfmt.checkpoints.layouts.packing import Packing, Places, Shape
from numfmt.formats import FloatFormat
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.blocks import scale_shape
from numfmt.quant.scale_codes import has_own_dtype
from numfmt.quant.scheme import SchemeLike, block_text

Placement = Literal["separate", "transposed", "swizzled", "before", "after"]
NESTED_BLOCKS = 256
_TILE = 128, 4  # of swizzled scales


@dataclasses.dataclass(frozen=True)
class Layout:
    """What `from_buffers` reads, `to_buffers` writes and `infer_layout` searches for.

    Attributes:
      scheme: the element type, block and scale type, and whether there are zero points and a
        tensor scale.
      codes: how the elements are packed.
      scales: `"separate"` is a buffer of `[outputs, blocks]`, `"transposed"` its transpose, and
        `"swizzled"` the 128x4 tiles that Blackwell reads. `"before"` and `"after"` put the scales
        of each `together` blocks beside their codes.
      zero_points: how the `[outputs, blocks]` zero points of an asymmetric scheme are packed.
      zero_offset: what is added to a stored zero point.
      divides: whether the stored tensor scale divides.
      nested: whether each scale is an index into a table, itself scaled and shifted.
      finite_scales: whether the scale code for NaN marks a block of zeros.
      axis: -1 if the tensor is `[outputs, inputs]`, and -2 for its transpose.
    """

    scheme: Scheme
    codes: Packing = Packing()
    _: dataclasses.KW_ONLY
    scales: Placement = "separate"
    together: int = 1
    zero_points: Packing = Packing()
    zero_offset: int = 0
    divides: bool = False
    nested: bool = False
    finite_scales: bool = False
    axis: int = -1

    if TYPE_CHECKING:  # a name is taken too, and becomes a scheme

        def __init__(self, scheme: SchemeLike, codes: Packing = ..., **fields: Any) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "scheme", get_scheme(self.scheme))
        if self.bits not in (4, 8) or self.scheme.scale_format is None:
            raise ValueError(f"a layout holds scaled 4- or 8-bit codes, not {self.scheme.name}")
        if not has_own_dtype(self.scheme.scale_format):
            raise ValueError(
                f"a layout holds scales that have a dtype, unlike {self.scheme.scale_format.name}"
            )
        if self.bits == 8 and {self.codes.kind, self.zero_points.kind} - {"bytes", "words"}:
            raise ValueError("8-bit codes are packed in bytes or words")
        if self.scales not in get_args(Placement) or self.axis not in (-1, -2):
            raise ValueError(
                f"scales is one of {', '.join(get_args(Placement))}, and axis -1 or -2; "
                f"not {self.scales!r} and {self.axis}"
            )
        if self.inline and not self._suits_inline_scales():
            raise ValueError("scales beside their codes need whole blocks packed along the rows")

    def _suits_inline_scales(self) -> bool:
        block, codes = self.scheme.block, self.codes
        rowwise = codes.along == "inputs" and not codes.transposed
        run = codes.span if codes.kind == "halves" else 8
        return rowwise and isinstance(block, int) and self.together * block % run == block % 8 == 0

    @property
    def bits(self) -> int:
        return self.scheme.element.bits

    @property
    def scale_format(self) -> FloatFormat:
        assert isinstance(self.scheme.scale_format, FloatFormat)
        return self.scheme.scale_format

    @property
    def inline(self) -> bool:
        return self.scales in ("before", "after")

    def blocks(self, shape: Shape) -> Shape:
        rows, columns = scale_shape(self.scheme.block, shape)
        return rows, columns

    def buffer_types(self, shape: Shape) -> dict[str, tuple[int, tuple[int, ...]]]:
        """For each buffer that a matrix needs, by role: the bytes in an item, and the shape."""
        (rows, blocks), scale_bytes = self.blocks(shape), self.scale_format.bits // 8
        types: dict[str, tuple[int, tuple[int, ...]]] = {}
        if self.inline:
            groups, codes, scales = self._inline_sizes(shape)
            types["codes"] = 1, (rows, groups * (codes + scales) // 8)
        else:
            types["codes"] = self.codes.word_bytes, self.codes.buffer_shape(shape, self.bits)
            tiles = 32 * -(-rows // _TILE[0]), 16 * -(-blocks // _TILE[1])
            arranged = {"transposed": (blocks, rows), "swizzled": tiles}
            stored = arranged.get(self.scales, (rows, blocks))
            types["scale"] = 1 if self.nested else scale_bytes, stored
        if self.nested:
            types["scale_table"] = 4, (256,)
            types["scale_scale"] = 4, (-(-rows * blocks // NESTED_BLOCKS),)
        if not self.scheme.symmetric:
            packed = self.zero_points.buffer_shape((rows, blocks), self.bits)
            types["zero_point"] = self.zero_points.word_bytes, packed
        if self.scheme.two_level:
            types["tensor_scale"] = 4, (1,)
        return types

    def code_places(self, shape: Shape) -> Places:
        places = self.codes.places(shape, self.bits)
        if not self.inline:
            return places
        groups, codes, scales = self._inline_sizes(shape)
        passed = places.columns * self.bits // codes + (self.scales == "before")
        rows = np.arange(shape[0]) * groups * (codes + scales) // self.bits
        return Places(rows, places.columns + passed * scales // self.bits)

    def scale_places(self, shape: Shape) -> Places:
        """In items of the scale's type."""
        height, width = self.blocks(shape)
        rows, blocks = np.arange(height), np.arange(width)
        if self.inline:
            groups, codes, scales = self._inline_sizes(shape)
            item = self.scale_format.bits
            stride, first = (codes + scales) // item, codes // item * (self.scales == "after")
            group, within = divmod(blocks, self.together)
            return Places(rows * groups * stride, group * stride + first + within)
        if self.scales == "swizzled":
            across = -(-width // 4)
            rows = 512 * across * (rows // 128) + 16 * (rows % 32) + 4 * (rows % 128 // 32)
            return Places(rows, 512 * (blocks // 4) + blocks % 4)
        if self.scales == "transposed":
            return Places(rows, blocks * height)
        return Places(rows * width, blocks)

    def zero_places(self, shape: Shape) -> Places:
        return self.zero_points.places(self.blocks(shape), self.bits)

    def _inline_sizes(self, shape: Shape) -> tuple[int, int, int]:
        """The groups in a row, and the bits of codes and of scales in each."""
        assert isinstance(self.scheme.block, int)
        length = self.together * self.scheme.block
        if shape[1] % length:
            raise ValueError(f"its {shape[1]} inputs are not whole groups of {length}")
        return shape[1] // length, length * self.bits, self.together * self.scale_format.bits

    def __str__(self) -> str:
        scheme, placement = self.scheme, str(self.scales)
        if self.inline:
            placement += " each block" if self.together == 1 else f" each {self.together} blocks"
        kind = "nested" if self.nested else self.scale_format.name
        parts = [
            f"{scheme.element.name} in {self.codes.summary(self.bits)}",
            f"{kind} scale per {block_text(scheme.block)}, {placement}",
        ]
        if not scheme.symmetric:
            less = f", less {self.zero_offset}" * bool(self.zero_offset)
            parts.append(f"zero points in {self.zero_points.summary(self.bits)}{less}")
        if scheme.two_level:
            parts.append(f"a tensor scale {'divides' if self.divides else 'multiplies'}")
        return "; ".join(parts + ["the matrix is [inputs, outputs]"] * (self.axis == -2))
