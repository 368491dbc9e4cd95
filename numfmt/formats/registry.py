"""The named formats, and their NumPy types."""

import dataclasses
import re
from collections.abc import Callable

import ml_dtypes
import numpy as np
from jax.typing import DTypeLike

from numfmt.formats.types import (
    FixedFormat,
    FloatFormat,
    Format,
    IntFormat,
    PositFormat,
    Specials,
    TableFormat,
)

FormatLike = Format | DTypeLike

FP32 = FloatFormat(8, 23, name="fp32")
FP16 = FloatFormat(5, 10, name="fp16")
BF16 = FloatFormat(8, 7, name="bf16")
TF32 = FloatFormat(8, 10, name="tf32")
E4M3 = FloatFormat(4, 3, specials="fn")
E5M2 = FloatFormat(5, 2)
E5M3FNU = FloatFormat(5, 3, specials="fn", signed=False, name="e5m3fnu")
E2M1 = FloatFormat(2, 1, specials="finite")
E8M0 = FloatFormat(8, 0, specials="fn", signed=False, subnormals=False)

# The table of QLoRA (Dettmers, Pagnoni, Holtzman and Zettlemoyer, 2023).
NF4 = TableFormat(
    (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    name="nf4",
)  # fmt: skip
TERNARY = TableFormat((-1, 0, 1), name="ternary")

_BY_DTYPE_NAME: dict[str, Format] = {
    "float32": FP32,
    "float16": FP16,
    "bfloat16": BF16,
    "float8_e4m3fn": E4M3,
    "float8_e5m2": E5M2,
    "float8_e3m4": FloatFormat(3, 4),
    "float8_e4m3": FloatFormat(4, 3, name="float8_e4m3"),
    "float8_e4m3fnuz": FloatFormat(4, 3, bias=8, specials="fnuz", name="e4m3fnuz"),
    "float8_e4m3b11fnuz": FloatFormat(4, 3, bias=11, specials="fnuz", name="e4m3b11fnuz"),
    "float8_e5m2fnuz": FloatFormat(5, 2, bias=16, specials="fnuz", name="e5m2fnuz"),
    "float8_e5m3fnu": E5M3FNU,
    "float8_e8m0fnu": E8M0,
    "float6_e3m2fn": FloatFormat(3, 2, specials="finite"),
    "float6_e2m3fn": FloatFormat(2, 3, specials="finite"),
    "float4_e2m1fn": E2M1,
}
_INTEGERS = [IntFormat(bits, signed=signed) for signed in (True, False) for bits in range(2, 9)]
_POSITS = PositFormat(8), PositFormat(16)
NAMED_FORMATS: dict[str, Format] = {
    fmt.name: fmt for fmt in [*_BY_DTYPE_NAME.values(), TF32, *_INTEGERS, *_POSITS, NF4, TERNARY]
}
# Later entries win, so that "e4m3" is the OCP format and not ml_dtypes' float8_e4m3.
_BY_NAME = (
    {name.split("_")[-1]: fmt for name, fmt in _BY_DTYPE_NAME.items()}
    | _BY_DTYPE_NAME
    | NAMED_FORMATS
)


def get_format(fmt: FormatLike) -> Format:
    """Look up a format by name (in any case) or by dtype. A format is returned as it is.

    Any other `eXmY` is a signed float with the usual bias. As in the OCP formats, it has no
    infinity or NaN when under 8 bits; otherwise it follows IEEE 754. Other names that hold their
    format's fields are spelled like `p3109_k8p3se`, `posit12`, `posit8es0`, `fixed16f8` and
    `ufixed8f8`. A float's name with `_ftz` after it flushes subnormals to zero.

    Args:
      fmt: a name such as `"e4m3"`, a NumPy or ml_dtypes type, or a format.

    Returns:
      A `FloatFormat`, `IntFormat`, `FixedFormat`, `PositFormat` or `TableFormat`.

    Raises:
      ValueError: if the name is unknown, or float32 cannot hold the format's values.

    Examples:
      >>> get_format("E4M3").max, get_format("float8_e4m3").max, get_format("e2m2").max
      (448.0, 240.0, 7.0)
    """
    if isinstance(fmt, Format):
        return fmt
    name = fmt.lower() if isinstance(fmt, str) else np.dtype(fmt).name
    if name in _BY_NAME:
        return _BY_NAME[name]
    for pattern, make in _FAMILIES.items():
        if match := re.fullmatch(pattern, name):
            return make(*match.groups())
    raise ValueError(
        f"unknown format {name!r}; use one of {', '.join(NAMED_FORMATS)}, or a name like e2m2, "
        "p3109_k8p3se, posit8es0, fixed16f8 or fp16_ftz"
    )


def is_of_a_family(name: str) -> bool:
    """Say whether a name spells out a format's fields, as `e2m2` and `posit8` do."""
    return any(re.fullmatch(pattern, name) for pattern in _FAMILIES)


def _float(exponent_digits: str, mantissa_digits: str) -> Format:
    exponent = int(exponent_digits)
    mantissa = int(mantissa_digits)
    specials_fit = 1 + exponent + mantissa >= 8 and mantissa > 0
    return FloatFormat(exponent, mantissa, specials="ieee" if specials_fit else "finite")


def _p3109(width_digits: str, precision_digits: str, signedness: str, domain: str) -> Format:
    """Make a format of IEEE P3109: `s`igned or `u`nsigned, and `e`xtended or `f`inite."""
    width = int(width_digits)
    precision = int(precision_digits)
    name = f"p3109_k{width}p{precision}{signedness}{domain}"
    if width < 2 or not 1 <= precision <= width:
        raise ValueError(f"{name} is no format: k must be at least 2, and p from 1 to k")
    signed = signedness == "s"
    # With no exponent bit left, a signed format has the same codes as it has with one.
    mantissa = min(precision, width - signed) - 1
    exponent = width - signed - mantissa
    if exponent > 8 or mantissa > 23:
        raise ValueError(
            f"float32 cannot hold {name}, which has {exponent} exponent bits and {mantissa} "
            "mantissa bits; the most are 8 and 23"
        )
    finite: Specials = "fnuz" if signed else "fn"
    specials: Specials = "extended" if domain == "e" else finite
    bias = 2 ** (exponent - 1)
    return FloatFormat(exponent, mantissa, bias=bias, specials=specials, signed=signed, name=name)


def _posit(bits: str, es: str | None) -> Format:
    return PositFormat(int(bits), int(es or 2))


def _fixed(unsigned: str, bits: str, fraction_bits: str) -> Format:
    return FixedFormat(int(bits), int(fraction_bits), signed=not unsigned)


def _flushing(name: str) -> Format:
    fmt = get_format(name)
    if not isinstance(fmt, FloatFormat):
        raise ValueError(f"{name} is no float, so it has no subnormals to flush")
    return dataclasses.replace(fmt, flush_to_zero=True, name=f"{fmt.name}_ftz")


_FAMILIES: dict[str, Callable[..., Format]] = {
    r"e(\d+)m(\d+)": _float,
    r"p3109_k(\d+)p(\d+)([su])([ef])": _p3109,
    r"posit(\d+)(?:es(\d+))?": _posit,
    r"(u?)fixed(\d+)f(\d+)": _fixed,
    r"(\w+)_ftz": _flushing,
}


def native_dtype(fmt: Format) -> np.dtype | None:
    """Return the NumPy or ml_dtypes float type with this format's codes, if there is one."""
    name = next((name for name, known in _BY_DTYPE_NAME.items() if known == fmt), "")
    scalar = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    return None if scalar is None else np.dtype(scalar)
