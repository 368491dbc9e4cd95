"""Element formats as frozen, hashable data."""

import dataclasses
import itertools
import math
from typing import Literal, get_args

import numpy as np

Specials = Literal["ieee", "fn", "fnuz", "finite"]


@dataclasses.dataclass(frozen=True, init=False)
class FloatFormat:
    """A binary float whose every value fits in float32.

    Args:
      exponent_bits: 1 to 8.
      mantissa_bits: 0 to 23, without the implicit bit.
      bias: `2**(exponent_bits - 1) - 1` unless given.
      specials: which codes are not numbers. `"ieee"`: the top exponent holds infinity and NaN.
        `"fn"`: only the all-ones magnitude, as NaN. `"fnuz"`: only the code of -0, as NaN.
        `"finite"`: none.
      signed: whether there is a sign bit.
      subnormals: if false, exponent 0 is an ordinary one and there is no zero, as in E8M0.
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

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        specials: Specials = "ieee",
        signed: bool = True,
        subnormals: bool = True,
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
        vars(self).update(
            exponent_bits=int(exponent_bits),
            mantissa_bits=int(mantissa_bits),
            bias=2 ** (int(exponent_bits) - 1) - 1 if bias is None else bias,
            specials=specials,
            signed=signed,
            subnormals=subnormals,
            name=name or f"e{exponent_bits}m{mantissa_bits}",
        )
        if self.max_code == 0:
            raise ValueError(f"{self.name} with specials={specials!r} has no range")
        top = max((self.max_code >> self.mantissa_bits) - self.bias, self.min_exponent)
        if top > 127 or self.min_exponent - mantissa_bits < -149:
            raise ValueError(f"{self.name} with bias {self.bias} has values outside float32")

    @property
    def bits(self) -> int:
        """The width of a code."""
        return int(self.signed) + self.exponent_bits + self.mantissa_bits

    @property
    def min_exponent(self) -> int:
        """The power of two of the smallest normal value."""
        lowest_field = 1 if self.subnormals else 0
        return lowest_field - self.bias

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        magnitudes = 1 << (self.exponent_bits + self.mantissa_bits)
        return magnitudes - 1 - reserved

    @property
    def has_nan(self) -> bool:
        """Whether some code stands for NaN."""
        return self.specials != "finite"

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
        if self.subnormals:
            return math.ldexp(1, self.min_exponent - self.mantissa_bits)
        return math.ldexp(1, self.min_exponent)

    def __repr__(self) -> str:
        sign = "S1 " if self.signed else ""
        zero = "" if self.subnormals else ", no zero"
        return (
            f"FloatFormat({self.name}: {sign}E{self.exponent_bits} M{self.mantissa_bits}, "
            f"bias {self.bias}, {self.smallest:.4g} to {self.max:.6g}, "
            f"specials {self.specials}{zero})"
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

    def __repr__(self) -> str:
        return f"IntFormat({self.name}: {self.min} to {self.max})"


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """A format that is given by the list of its values.

    Args:
      values: 2, 4, ... or 256 increasing float32 numbers. A value's code is its index.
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
        if len(values) not in [2**bits for bits in range(1, 9)]:
            raise ValueError(f"a table has 2, 4, ... or 256 values, not {len(values)}")
        if not np.isfinite(values).all() or any(a >= b for a, b in itertools.pairwise(values)):
            raise ValueError("a table's values must be finite and strictly increasing")

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @property
    def has_nan(self) -> bool:
        return False

    @property
    def max(self) -> float:
        return self.values[-1]

    @property
    def min(self) -> float:
        return self.values[0]

    def __repr__(self) -> str:
        return f"TableFormat({self.name}: {len(self.values)} values, {self.min:g} to {self.max:g})"


Format = FloatFormat | IntFormat | TableFormat
"""Each has `name`, `bits` and `has_nan`, and the finite range `min` to `max`."""


def code_dtype(bits: int) -> np.dtype:
    """Return the narrowest unsigned type that holds a code of this width."""
    if bits <= 8:
        return np.dtype(np.uint8)
    return np.dtype(np.uint16 if bits <= 16 else np.uint32)
