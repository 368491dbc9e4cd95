"""How much information each field of a tensor's codes carries."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import FloatFormat, Format, get_format
from numfmt.formats.printing import shown
from numfmt.formats.registry import FormatLike
from numfmt.quant import QArray

_AT_ONCE = 2**20  # counting widens each code to eight bytes


class Entropy(NamedTuple):
    """Bits a value. A format that is not a float has no fields, so only `whole` and `floor`.

    Attributes:
      whole: of the codes taken whole.
      floor: the least for a code that touches only the exponent.
    """

    sign: float | None
    exponent: float | None
    mantissa: float | None
    whole: float
    floor: float

    def __repr__(self) -> str:
        fields = (f"{k}={shown(v, '.3f')}" for k, v in self._asdict().items() if v is not None)
        return f"Entropy({', '.join(fields)})"


def entropy(w: ArrayLike | QArray, fmt: FormatLike | None = None) -> Entropy:
    """Of a bf16, fp16 or FP8 array, of a `QArray`'s codes, or of integer codes in `fmt`.

    Returns:
      Bits a value, for the whole code and for each field.
    """
    return entropy_of_counts(*code_counts(w, fmt))


def exponent_entropy(w: ArrayLike | QArray) -> float:
    """The bits of information in each exponent.

    Returns:
      Bits a value.

    Raises:
      TypeError: if the values have no exponents.

    Examples:
      >>> exponent_entropy(np.float16([1, 1.5, 2, 3]))
      1.0
    """
    exponent = entropy(w).exponent
    if exponent is None:
        raise TypeError(f"{w} has no exponents")
    return exponent


def code_counts(w: ArrayLike | QArray, fmt: FormatLike | None = None) -> tuple[np.ndarray, Format]:
    if isinstance(w, QArray):
        return code_counts(w.codes, w.scheme.element)
    array = np.asarray(w)
    if array.itemsize > 2 and fmt is None:
        raise TypeError(f"entropy takes values of at most 16 bits, not {array.dtype}")
    element = get_format(array.dtype if fmt is None else fmt)
    codes, size = array.reshape(-1).view(f"u{array.itemsize}"), 2**element.bits
    counts = np.zeros(size, np.int64)
    for start in range(0, codes.size, _AT_ONCE):
        counts += np.bincount(codes[start : start + _AT_ONCE] & size - 1, minlength=size)
    return counts, element


def by_field(counts: np.ndarray, fmt: FloatFormat) -> np.ndarray:
    """`[sign, exponent, mantissa]`."""
    return counts.reshape(-1, 2**fmt.exponent_bits, 2**fmt.mantissa_bits)


def entropy_of_counts(counts: np.ndarray, fmt: Format) -> Entropy:
    if not isinstance(fmt, FloatFormat):
        return Entropy(None, None, None, _bits(counts), _bits(counts))
    fields = by_field(counts, fmt)
    sign, exponent, mantissa = (_bits(fields.sum(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    return Entropy(sign, exponent, mantissa, _bits(counts), exponent + fmt.bits - fmt.exponent_bits)


def _bits(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / max(counts.sum(), 1)
    return float(np.sum(shares * np.log2(1 / shares)))
