"""`nfmt inspect`: a format's range and layout, and how it stores a value; or else a model."""

import math
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numfmt as nf
from numfmt.cli.output import JsonFile, protect, say, show, write_json
from numfmt.cli.plot import PlotFile, plot_exponents
from numfmt.cli.progress import progress

if TYPE_CHECKING:
    from numfmt.formats import FloatFormat, Format

_SPECIALS = {
    "ieee": "infinities and NaNs in the top exponent",
    "fn": "NaN is all ones; no infinity",
    "fnuz": "NaN takes the code of -0; no infinity",
    "extended": "NaN takes the code of -0, or else the last; infinity is the largest that is left",
    "finite": "none",
}


def inspect(
    name: Annotated[
        str,
        typer.Argument(
            metavar="FORMAT|MODEL", help="Such as e4m3 or int4; or a file, folder or hub name."
        ),
    ],
    value: Annotated[float | None, typer.Argument(help="A number to encode.")] = None,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Show a format's range and bit layout, or each tensor of a model with its entropy.

    Example: nfmt inspect e4m3 1.5
    """
    if value is None and (os.path.exists(name) or "/" in name or "." in name):
        _inspect_model(name, json_file, plot)
        return
    fmt = nf.get_format(name)
    if plot is not None:
        raise ValueError("--plot draws a model's exponents, and does not apply to a format")
    facts = _facts(fmt) | ({} if value is None else _stored(fmt, value))
    for label, fact in facts.items():
        say(f"{label.replace('_', ' '):<18} {fact:{'.9g' if isinstance(fact, float) else ''}}")
    write_json(json_file, facts)


def _inspect_model(source: str, json_file: Path | None, plot: Path | None) -> None:
    from numfmt.checkpoints.finite import is_parameter

    protect([json_file, plot], source)
    with progress() as report:
        result = nf.inspect_checkpoint(source, progress=report)
    show(result, json_file)
    if plot is not None:
        plot_exponents(plot, source, result.exponents)
    rows = result.tensors + result.quantized
    if damaged := [*dict.fromkeys(row["name"] for row in rows if not row["finite"])]:
        others = f", and so do {len(damaged) - 1} more" * (len(damaged) > 1)
        if any(map(is_parameter, damaged)):
            raise ValueError(f"{damaged[0]} holds NaN or infinity{others}")
        warnings.warn(f"{damaged[0]} holds NaN{others}", stacklevel=1)


def _facts(fmt: "Format") -> dict[str, Any]:
    facts = {"format": fmt.name, "bits": fmt.bits, "min": fmt.min, "max": fmt.max}
    if isinstance(fmt, nf.IntFormat | nf.FixedFormat):
        layout = "two's complement" if fmt.signed else "unsigned"
        return facts | {"layout": layout, "step": fmt.smallest}
    if isinstance(fmt, nf.PositFormat):
        return facts | {
            "layout": f"a sign, a regime, up to {fmt.es} exponent bits and a fraction",
            "smallest_positive": fmt.smallest,
            "precision": f"{fmt.precision} bits near 1, and fewer further out",
            "special_values": "NaR takes the code of -0; no infinity",
        }
    if isinstance(fmt, nf.TableFormat):
        values = " ".join(f"{value:.4g}" for value in fmt.values)
        return facts | {"layout": "an index into the values", "values": values}
    letters = "S" * fmt.signed + "E" * fmt.exponent_bits + "M" * fmt.mantissa_bits
    zero = "" if fmt.subnormals else "; no zero"
    flush = "; subnormals flush to zero" if fmt.flush_to_zero else ""
    return facts | {
        "layout": " ".join(filter(None, _fields(letters, fmt))),
        "exponent_bias": fmt.bias,
        "smallest_normal": math.ldexp(1, fmt.min_exponent),
        "smallest_positive": fmt.smallest,
        "precision": f"{fmt.mantissa_bits + 1} bits; relative step {2.0**-fmt.mantissa_bits:g}",
        "special_values": _SPECIALS[fmt.specials] + zero + flush,
    }


def _fields(digits: str, fmt: "FloatFormat") -> tuple[str, str, str]:
    end = fmt.signed + fmt.exponent_bits
    return digits[: fmt.signed], digits[fmt.signed : end], digits[end:]


def _stored(fmt: "Format", value: float) -> dict[str, Any]:
    import numpy as np

    if math.isnan(value) and not fmt.has_nan:
        raise ValueError(f"{fmt.name} has no NaN")
    has_infinity = isinstance(fmt, nf.FloatFormat) and fmt.has_infinity
    keeps_infinity = math.isinf(value) and (has_infinity or isinstance(fmt, nf.PositFormat))
    # Formats this close to float32 take nothing wider.
    fine = isinstance(fmt, nf.FloatFormat) and fmt.mantissa_bits > 21
    x = np.float32(value) if fine else value
    code = int(nf.encode(x, fmt, saturate=not keeps_infinity))
    stored = float(np.asarray(nf.decode(np.uint32(code), fmt)))
    digits, decoding = f"{code:0{fmt.bits}b}", f"{stored:.9g}"
    if isinstance(fmt, nf.FloatFormat):
        sign, exponent, mantissa = fields = _fields(digits, fmt)
        digits = " ".join(filter(None, fields))
        normal = int(exponent, 2) > 0 or not fmt.subnormals
        if math.isfinite(stored):
            decoding = (
                f"{'-' if sign == '1' else '+'}2^({int(exponent, 2) + (not normal)} - {fmt.bias})"
                f" x ({int(normal)} + {int(mantissa or '0', 2)}/{2**fmt.mantissa_bits})"
                f" = {decoding}"
            )
    facts = {"value": value, "code": digits, "decodes_as": decoding, "stored": stored}
    outside = math.isfinite(stored) and not fmt.min <= value <= fmt.max
    error = {"error": stored - value} if math.isfinite(stored - value) else {}
    return facts | error | ({"note": "out of range, so it saturates"} if outside else {})
