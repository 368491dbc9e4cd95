"""Element formats as frozen, hashable data."""

import dataclasses
import itertools
import math
from typing import Any, Literal, get_args

import numpy as np

Specials = Literal["ieee", "fn", "fnuz", "extended", "finite"]


@dataclasses.dataclass(frozen=True, init=False)
class FloatFormat:
    """A binary float whose every value fits in float32.

    Args:
      exponent_bits: 1 to 8.
      mantissa_bits: 0 to 23, without the implicit bit.
      bias: `2**(exponent_bits - 1) - 1` unless given.
      specials: which codes are not numbers. `"ieee"`: the top exponent holds infinity and NaN.
        `"fn"`: only the all-ones magnitude, as NaN. `"fnuz"`: only the code of -0, as NaN.
        `"extended"`, as in IEEE P3109: NaN takes the code of -0, or without a sign the last code,
        and the largest magnitude that is left is infinity. `"finite"`: none.
      signed: whether there is a sign bit.
      subnormals: if false, exponent 0 is an ordinary one and there is no zero, as in E8M0.
      flush_to_zero: whether a result that would be subnormal becomes zero. The codes of
        subnormals then decode to zero too.
      name: for display; two formats with the same codes are equal under any names.

    Raises:
      ValueError: if the fields do not go together, or a value would not fit in float32.

    Examples:
      >>> FloatFormat(2, 2, specials="finite").max
      7.0
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool
    subnormals: bool
    name: str = dataclasses.field(compare=False)
    flush_to_zero: bool = False

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        specials: Specials = "ieee",
        signed: bool = True,
        subnormals: bool = True,
        flush_to_zero: bool = False,
        name: str | None = None,
    ) -> None:
        if exponent_bits not in range(1, 9) or mantissa_bits not in range(24):
            raise ValueError(
                "a float format has 1 to 8 exponent bits and 0 to 23 mantissa bits, "
                f"not {exponent_bits} and {mantissa_bits}"
            )
        if specials not in get_args(Specials):
            raise ValueError(f"specials must be one of {get_args(Specials)}, not {specials!r}")
        if specials == "fnuz" and not (signed and subnormals):
            raise ValueError("specials='fnuz' takes the code of -0, so it needs a sign and a zero")
        if specials == "ieee" and mantissa_bits == 0:
            raise ValueError("specials='ieee' needs a mantissa bit for NaN; use 'fn' or 'finite'")
        if not subnormals and (flush_to_zero or specials == "extended"):
            raise ValueError(
                "flush_to_zero and specials='extended' need a zero, which subnormals=False removes"
            )
        if specials == "extended" and not signed and mantissa_bits == 1:
            specials = "ieee"  # The codes are the same, so the formats must be equal.
        vars(self).update(
            exponent_bits=int(exponent_bits),
            mantissa_bits=int(mantissa_bits),
            bias=2 ** (int(exponent_bits) - 1) - 1 if bias is None else bias,
            specials=specials,
            signed=signed,
            subnormals=subnormals,
            flush_to_zero=bool(flush_to_zero and mantissa_bits),
            name=name or f"e{exponent_bits}m{mantissa_bits}{'_ftz' if flush_to_zero else ''}",
        )
        least_positive_code = 1 << self.mantissa_bits if self.flush_to_zero else 1
        if self.max_code < least_positive_code:
            raise ValueError(f"{self.name} with specials={specials!r} has no range")
        top = max((self.max_code >> self.mantissa_bits) - self.bias, self.min_exponent)
        if top > 127 or self.min_exponent - mantissa_bits < -149:
            raise ValueError(f"{self.name} with bias {self.bias} has values outside float32")

    @property
    def bits(self) -> int:
        """The width of a code."""
        return int(self.signed) + self.exponent_bits + self.mantissa_bits

    @property
    def precision(self) -> int:
        """The most significant bits that a value has."""
        return self.mantissa_bits + 1

    @property
    def min_exponent(self) -> int:
        """The power of two of the smallest normal value."""
        lowest_field = 1 if self.subnormals else 0
        return lowest_field - self.bias

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = reserved_codes(self.specials, self.mantissa_bits, self.signed)
        magnitudes = 1 << (self.exponent_bits + self.mantissa_bits)
        return magnitudes - 1 - reserved

    @property
    def has_nan(self) -> bool:
        """Whether some code stands for NaN."""
        return self.specials != "finite"

    @property
    def has_infinity(self) -> bool:
        """Whether the code after `max_code` stands for infinity."""
        return self.specials in ("ieee", "extended")

    @property
    def nan_replaces_negative_zero(self) -> bool:
        """Whether the sign bit alone is the code of NaN."""
        return self.signed and self.specials in ("fnuz", "extended")

    @property
    def max(self) -> float:
        """The largest finite value."""
        exponent, fraction = divmod(self.max_code, 1 << self.mantissa_bits)
        if exponent or not self.subnormals:
            fraction += 1 << self.mantissa_bits
        power = max(exponent - self.bias, self.min_exponent)
        return math.ldexp(fraction, power - self.mantissa_bits)

    @property
    def min(self) -> float:
        """The least finite value, which is negative if there is a sign."""
        if self.signed:
            return -self.max
        return 0.0 if self.subnormals else self.smallest

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        if self.subnormals and not self.flush_to_zero:
            return math.ldexp(1, self.min_exponent - self.mantissa_bits)
        return math.ldexp(1, self.min_exponent)

    def __repr__(self) -> str:
        sign = "S1 " if self.signed else ""
        zero = "" if self.subnormals else ", no zero"
        flush = ", flush to zero" if self.flush_to_zero else ""
        return (
            f"FloatFormat({self.name}: {sign}E{self.exponent_bits} M{self.mantissa_bits}, "
            f"bias {self.bias}, {self.smallest:.4g} to {self.max:.6g}, "
            f"specials {self.specials}{zero}{flush})"
        )


@dataclasses.dataclass(frozen=True)
class IntFormat:
    """An integer format. Signed codes are two's complement.

    Args:
      bits: 2 to 8.
      signed: whether it has negative values.

    Raises:
      ValueError: for any other width.

    Examples:
      >>> IntFormat(4)
      IntFormat(int4: -8 to 7)
    """

    bits: int
    signed: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.bits not in range(2, 9):
            raise ValueError(f"an integer format has 2 to 8 bits, not {self.bits}")

    @property
    def name(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"

    @property
    def has_nan(self) -> bool:
        return False

    @property
    def max(self) -> int:
        magnitude_bits = self.bits - 1 if self.signed else self.bits
        return (1 << magnitude_bits) - 1

    @property
    def min(self) -> int:
        return -self.max - 1 if self.signed else 0

    @property
    def smallest(self) -> int:
        return 1

    @property
    def precision(self) -> int:
        return self.bits - self.signed

    def __repr__(self) -> str:
        return f"IntFormat({self.name}: {self.min} to {self.max})"


@dataclasses.dataclass(frozen=True)
class FixedFormat:
    """A fixed-point format: an integer over `2**fraction_bits`. Signed codes are two's complement.

    Args:
      bits: 2 to 22, with the sign. Rounding only once needs two of float32's 24 bits to spare.
      fraction_bits: 0 to 64, the places after the binary point.
      signed: whether it has negative values.

    Raises:
      ValueError: for any other widths.

    Examples:
      >>> FixedFormat(8, 4)
      FixedFormat(fixed8f4: -8 to 7.9375 in steps of 0.0625)
    """

    bits: int
    fraction_bits: int
    signed: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.bits not in range(2, 23) or self.fraction_bits not in range(65):
            raise ValueError(
                "a fixed-point format has 2 to 22 bits, so that it fits well within float32, and "
                f"0 to 64 fraction bits, not {self.bits} and {self.fraction_bits}"
            )
        vars(self).update(bits=int(self.bits), fraction_bits=int(self.fraction_bits))

    @property
    def name(self) -> str:
        return f"{'fixed' if self.signed else 'ufixed'}{self.bits}f{self.fraction_bits}"

    @property
    def has_nan(self) -> bool:
        return False

    @property
    def max(self) -> float:
        return ((1 << self.precision) - 1) * self.smallest

    @property
    def min(self) -> float:
        return -self.max - self.smallest if self.signed else 0.0

    @property
    def smallest(self) -> float:
        return math.ldexp(1, -self.fraction_bits)

    @property
    def precision(self) -> int:
        return self.bits - self.signed

    def __repr__(self) -> str:
        span = f"{self.min:.9g} to {self.max:.9g}"
        return f"FixedFormat({self.name}: {span} in steps of {self.smallest:.9g})"


@dataclasses.dataclass(frozen=True)
class PositFormat:
    """A posit. Its one code that is not a number, NaR, decodes to NaN.

    Args:
      bits: 2 to 16.
      es: the most exponent bits that follow the regime, from 0 to 4. The 2022 standard has 2.

    Raises:
      ValueError: for any other widths, or if a value would not fit in float32.

    Examples:
      >>> PositFormat(8, 0)
      PositFormat(posit8es0: 2^-6 to 2^6)
    """

    bits: int
    es: int = 2

    def __post_init__(self) -> None:
        if self.bits not in range(2, 17) or self.es not in range(5):
            raise ValueError(
                f"a posit has 2 to 16 bits and an es of 0 to 4, not {self.bits} and {self.es}"
            )
        vars(self).update(bits=int(self.bits), es=int(self.es))
        if self.max_exponent > 126:
            raise ValueError(f"{self.name} has values outside float32")

    @property
    def name(self) -> str:
        return f"posit{self.bits}" if self.es == 2 else f"posit{self.bits}es{self.es}"

    @property
    def signed(self) -> bool:
        return True

    @property
    def has_nan(self) -> bool:
        return True

    @property
    def max_exponent(self) -> int:
        """The power of two of the largest value."""
        return (self.bits - 2) << self.es

    @property
    def max(self) -> float:
        return math.ldexp(1, self.max_exponent)

    @property
    def min(self) -> float:
        return -self.max

    @property
    def smallest(self) -> float:
        return 1 / self.max

    @property
    def precision(self) -> int:
        return max(self.bits - 2 - self.es, 1)

    def __repr__(self) -> str:
        return f"PositFormat({self.name}: 2^-{self.max_exponent} to 2^{self.max_exponent})"


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """A format that is given by the list of its values.

    Args:
      values: 2 to 65,536 increasing float32 numbers. A value's code is its index. Codes past the
        last one are never written, and decode to NaN.
      name: for display; it takes no part in equality.

    Raises:
      ValueError: for any other count, or if the values are not finite and increasing.

    Examples:
      >>> TableFormat((-1, -0.25, 0.25, 1)).bits
      2
    """

    values: tuple[float, ...]
    name: str = dataclasses.field(default="table", compare=False, kw_only=True)

    def __post_init__(self) -> None:
        values = tuple(np.asarray(self.values, np.float32).tolist())
        object.__setattr__(self, "values", values)
        if not 2 <= len(values) <= 2**16:
            raise ValueError(f"a table has 2 to 65,536 values, not {len(values)}")
        if not np.isfinite(values).all() or any(a >= b for a, b in itertools.pairwise(values)):
            raise ValueError("a table's values must be finite and strictly increasing")

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def by_code(self) -> tuple[float, ...]:
        """What each code of this width decodes to."""
        return self.values + (math.nan,) * (2**self.bits - len(self.values))

    @property
    def signed(self) -> bool:
        return self.min < 0

    @property
    def has_nan(self) -> bool:
        return False

    @property
    def max(self) -> float:
        return self.values[-1]

    @property
    def min(self) -> float:
        return self.values[0]

    @property
    def smallest(self) -> float:
        """The smallest positive value, or infinity if there is none."""
        return next((value for value in self.values if value > 0), math.inf)

    @property
    def precision(self) -> int:
        """That of float32, since an entry may be any float32."""
        return 24

    def __repr__(self) -> str:
        return f"TableFormat({self.name}: {len(self.values)} values, {self.min:g} to {self.max:g})"


Format = FloatFormat | IntFormat | FixedFormat | PositFormat | TableFormat
"""Each has `name`, `bits`, `signed` and `has_nan`, and the finite range `min` to `max`.

Its `smallest` is its smallest positive value, and no value has more than `precision` significant
bits.
"""


def reserved_codes(specials: Specials, mantissa_bits: Any, signed: bool) -> Any:
    """Count a float format's largest magnitudes that are not numbers. The width may be traced."""
    if specials == "ieee":
        return 1 << mantissa_bits
    if specials == "extended":
        return 1 if signed else 2
    return 1 if specials == "fn" else 0


def code_dtype(bits: int) -> np.dtype:
    """Return the narrowest unsigned type that holds a code of this width."""
    if bits <= 8:
        return np.dtype(np.uint8)
    return np.dtype(np.uint16 if bits <= 16 else np.uint32)
