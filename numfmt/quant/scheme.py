"""Schemes: an element format, and how scales are shared, stored and chosen."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any, Literal, get_args

from numfmt.formats import Format, IntFormat, TableFormat, get_format
from numfmt.formats.registry import (
    BF16,
    E2M1,
    E4M3,
    E8M0,
    FP16,
    FP32,
    NF4,
    FormatLike,
    is_of_a_family,
)
from numfmt.quant.scale_codes import largest_scale

Block = int | tuple[int, int] | Literal["channel", "tensor"]
ScaleRule = Literal["absmax", "ceil", "search", "signed"]
WIDEST_SCALED = 2**17  # A format that reaches further takes no scale.


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a tensor is stored: `value = (element - zero_point) * (scale * tensor_scale)`.

    Attributes:
      element: the format of each value.
      block: what shares a scale. A length along the quantized axis; `(rows, length)` for a tile;
        `"channel"` for the whole axis; or `"tensor"`.
      scale_format: the format of a stored scale, which may be any; or None for no scales.
      scale: the rule that picks each scale. `"absmax"` maps the largest magnitude to the largest
        element (with E8M0 scales, the OCP floor rule); `"ceil"` rounds that scale up, so that
        nothing clips; `"search"` looks for the storable scale of least squared error; `"signed"`
        also tries negative ones, so that the longer side of the range meets a block's extreme.
      symmetric: if false, each block of an integer format has a zero point.
      two_level: whether a float32 scale for the tensor multiplies the block scales.
      offsets: whether each block of unsigned integers has an offset, stored like its scale, which
        is subtracted from `element * scale`.
      nested: a scheme in which the scales and offsets are themselves quantized, or None.
      name: for display; it takes no part in equality.

    Raises:
      ValueError: if the fields do not go together.

    Examples:
      >>> Scheme("e2m2", block=32, scale_format="bf16", name="five bits")
      Scheme(five bits: e2m2, bf16 scale per 32, absmax)
    """

    element: Format
    _: dataclasses.KW_ONLY
    block: Block = "channel"
    scale_format: Format | None = FP32
    scale: ScaleRule = "absmax"
    symmetric: bool = True
    two_level: bool = False
    offsets: bool = False
    nested: "Scheme | None" = None
    name: str = dataclasses.field(default="custom", compare=False)

    if TYPE_CHECKING:  # names are taken too, and become formats

        def __init__(
            self,
            element: FormatLike,
            *,
            block: Block = "channel",
            scale_format: FormatLike | None = FP32,
            scale: ScaleRule = "absmax",
            symmetric: bool = True,
            two_level: bool = False,
            offsets: bool = False,
            nested: "Scheme | None" = None,
            name: str = "custom",
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "element", get_format(self.element))
        if isinstance(self.block, list):
            object.__setattr__(self, "block", tuple(self.block))
        if self.block not in ("channel", "tensor") and not _is_block_size(self.block):
            raise ValueError(
                "block must be a positive integer, a pair of them, 'channel' or 'tensor', "
                f"not {self.block!r}"
            )
        if self.scale not in get_args(ScaleRule):
            raise ValueError(
                f"unknown scale rule {self.scale!r}; use absmax, ceil, search or signed"
            )
        if not self.symmetric and not isinstance(self.element, IntFormat):
            raise ValueError(f"a zero point needs integer elements, not {self.element.name}")
        if self.scale_format is None:
            self._check_unscaled()
        else:
            object.__setattr__(self, "scale_format", get_format(self.scale_format))
            self._check_scaled(self.scale_format)
        if is_fitted(self):
            self._check_fitted()

    def _check_fitted(self) -> None:
        fmt = self.scale_format
        plain = self.symmetric and not self.two_level
        if fmt is None or not fmt.signed or not plain or not isinstance(self.block, int):
            raise ValueError(
                "offsets, nested scales and the signed rule need blocks of one length and signed "
                "scales, with no zero point or tensor scale"
            )
        last_level = self.nested.scale_format if self.nested else fmt
        if last_level is not None and not last_level.has_nan:
            raise ValueError(
                "offsets, nested scales and the signed rule need scales that have NaN, unlike "
                f"{last_level.name}"
            )
        if self.offsets and not (isinstance(self.element, IntFormat | TableFormat)):
            raise ValueError(f"offsets go with integers or a table, not {self.element.name}")
        inner = self.nested
        if inner and (
            fmt != FP32
            or inner.nested
            or not isinstance(inner.block, int)
            or inner.two_level
            or not inner.symmetric
        ):
            raise ValueError("nested scales decode to fp32, from one level of blocks of one length")

    def _check_unscaled(self) -> None:
        options = self.block, self.scale, self.two_level
        if options != ("channel", "absmax", False):
            raise ValueError(f"{self.name} has no scales, so it takes no block or scale option")
        if not self.element.has_nan:
            raise ValueError(f"{self.element.name} has no NaN, so it needs scales to carry one")

    def _check_scaled(self, scale_format: Format) -> None:
        if largest_scale(scale_format) < 2.0**-100 or scale_format.smallest > 2.0**100:
            raise ValueError(
                f"scales need a positive value between 2^-100 and 2^100, which {scale_format.name} "
                "lacks"
            )
        low, high = self.range
        from_zero = low == 0 and (self.offsets or isinstance(self.element, TableFormat))
        if not ((low < 0 or from_zero) and 0 < high <= WIDEST_SCALED):
            raise ValueError(
                f"scaled elements must have both signs and a range within 2^17; "
                f"{self.element.name} spans {low:g} to {high:g}"
            )
        if self.two_level and scale_format.max > WIDEST_SCALED:
            raise ValueError(f"{scale_format.name} scales need no second level")

    @property
    def implied_zero(self) -> int:
        """The zero point when none is stored: the middle of an unsigned integer's range."""
        unsigned = isinstance(self.element, IntFormat) and not self.element.signed
        return 1 << (self.element.bits - 1) if unsigned and not self.offsets else 0

    @property
    def range(self) -> tuple[float, float]:
        """The least and greatest of `element - implied_zero`."""
        return self.element.min - self.implied_zero, self.element.max - self.implied_zero

    @property
    def transposable(self) -> bool:
        """Whether blocks are the same along both axes of a matrix."""
        square = isinstance(self.block, tuple) and self.block[0] == self.block[1]
        return self.scale_format is None or self.block == "tensor" or square

    def __repr__(self) -> str:
        parts = [f"{self.name}: {self.element.name}"]
        if self.scale_format is None:
            return f"Scheme({parts[0]})"
        stored = f"{self.scale_format.name} scale"
        if not self.symmetric:
            stored += " and zero point"
        if self.offsets:
            stored += " and offset"
        parts.append(f"{stored} per {block_text(self.block)}")
        if self.two_level:
            parts.append("tensor scale")
        if self.nested:
            parts.append(f"held in {self.nested}")
        parts.append(self.scale)
        return f"Scheme({', '.join(parts)})"


def block_text(block: Block) -> str:
    """Spell a block as people write it, such as `128x128`."""
    return "x".join(map(str, block)) if isinstance(block, tuple) else str(block)


def is_fitted(scheme: Scheme) -> bool:
    """Say whether the `fitting` module chooses this scheme's scales."""
    return scheme.offsets or scheme.nested is not None or scheme.scale == "signed"


def takes_one_scale(scheme: Scheme) -> bool:
    """Say whether one calibrated number can stand for what a tensor's largest value would set."""
    return scheme.symmetric and (scheme.two_level or scheme.block == "tensor")


def _is_block_size(block: Any) -> bool:
    sizes = block if isinstance(block, tuple) and len(block) == 2 else (block,)
    return all(hasattr(size, "__index__") and size > 0 for size in sizes)


SchemeLike = Scheme | str

NAMED_SCHEMES = {
    scheme.name: scheme
    for scheme in [
        Scheme(BF16, scale_format=None, name="bf16"),
        Scheme(FP16, scale_format=None, name="fp16"),
        Scheme(E4M3, name="fp8"),
        Scheme(E4M3, block="tensor", name="fp8-tensor"),
        Scheme(E4M3, block=(128, 128), name="fp8-block"),
        Scheme(IntFormat(8), name="int8"),
        Scheme(get_format("uint4"), block=128, scale_format=BF16, symmetric=False, name="int4"),
        Scheme(E2M1, block=16, scale_format=E4M3, two_level=True, name="nvfp4"),
        Scheme(E2M1, block=32, scale_format=E8M0, name="mxfp4"),
        Scheme(get_format("e2m3"), block=32, scale_format=E8M0, name="mxfp6"),
        Scheme(E4M3, block=32, scale_format=E8M0, name="mxfp8"),
        Scheme(NF4, block=64, name="nf4"),
    ]
}


def _ggml(
    name: str,
    element: FormatLike,
    block: int,
    scales: FormatLike | None = None,
    offsets: bool = False,
) -> Scheme:
    """Describe one of llama.cpp's types.

    If `scales` names a format, the scales are stored in it, and those of each 256 values share an
    fp16 scale of their own.
    """
    scheme = Scheme(
        element, block=block, scale_format=FP16, scale="signed", offsets=offsets, name=name
    )
    if scales is None:
        return scheme
    nested = Scheme(scales, block=256 // block, scale_format=FP16, name=f"{name} scales")
    return dataclasses.replace(scheme, scale_format=FP32, nested=nested)


_IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_IQ4 = TableFormat(_IQ4_VALUES, name="iq4")
_TO_15, _TO_63 = (TableFormat(tuple(range(n + 1)), name=f"0..{n}") for n in (15, 63))
GGML_SCHEMES = {
    scheme.name: scheme
    for scheme in [
        _ggml("q2_k", "uint2", 16, _TO_15, offsets=True),
        _ggml("q3_k", "uint3", 16, "uint6"),
        _ggml("q4_k", "uint4", 32, _TO_63, offsets=True),
        _ggml("q5_k", "uint5", 32, _TO_63, offsets=True),
        _ggml("q6_k", "uint6", 16, "int8"),
        _ggml("q4_0", "uint4", 32),
        _ggml("q4_1", "uint4", 32, offsets=True),
        _ggml("q5_0", "uint5", 32),
        _ggml("q5_1", "uint5", 32, offsets=True),
        Scheme("int8", block=32, scale_format=FP16, name="q8_0"),
        _ggml("iq4_nl", _IQ4, 32),
        _ggml("iq4_xs", _IQ4, 32, "uint6"),
    ]
}


def get_scheme(scheme: SchemeLike, **options: Any) -> Scheme:
    """Look up a scheme by name (in any case), and replace any of `Scheme`'s fields.

    An element format that names no scheme, such as `"e2m2"` or `"int5"`, gets a bf16 scale for
    each 32 values. One whose range needs no scale, such as `"posit8"`, gets none.

    Args:
      scheme: a name, or a `Scheme`.
      **options: fields of `Scheme`, with their new values.

    Returns:
      The scheme. One that is given with no options comes back as it is.

    Raises:
      ValueError: if the name is unknown, or the fields do not go together.

    Examples:
      >>> get_scheme("int4", block=64, symmetric=True).block, get_scheme("e2m2").block
      (64, 32)
    """
    if not isinstance(scheme, Scheme):
        scheme = _named(scheme)
    return dataclasses.replace(scheme, **options) if options else scheme


def _named(given: object) -> Scheme:
    name = given.lower() if isinstance(given, str) else ""
    named = NAMED_SCHEMES | GGML_SCHEMES
    if name in named:
        return named[name]
    if name.startswith("lossless"):
        raise ValueError("this takes a scheme that rounds, such as int8; not a lossless one")
    if not (is_of_a_family(name) or re.fullmatch(r"u?int\d+|tf32|ternary", name)):
        raise ValueError(
            f"unknown scheme {given!r}; use one of {', '.join(named)}, or an element "
            "format such as e2m2 or int5"
        )
    element = get_format(name)
    if element.signed and element.has_nan and element.max > WIDEST_SCALED:
        return Scheme(element, scale_format=None, name=name)
    return Scheme(element, block=32, scale_format=BF16, name=name)


def without_rule(scheme: Scheme) -> Scheme:
    """Reset the scale rule, which plays no part in reading a tensor."""
    return scheme if scheme.scale == "absmax" else dataclasses.replace(scheme, scale="absmax")


def difference(a: Scheme, b: Scheme) -> str | None:
    """Describe the first field in which two ways to store a tensor differ, if any does."""
    for name in "element", "block", "scale_format", "symmetric", "two_level", "offsets", "nested":
        if getattr(a, name) != getattr(b, name):
            return (
                f"{name} is {getattr(a, name)!r} in {a.name} and {getattr(b, name)!r} in {b.name}"
            )
    return None
