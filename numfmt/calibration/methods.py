"""The named methods and efforts, as lists of passes."""

from collections.abc import Sequence

from numfmt.calibration.passes import (
    AWQ,
    GPTQ,
    Clipping,
    Equalization,
    ErrorCorrection,
    OwnSamples,
    Rotation,
    ScaleSearch,
    SmoothQuant,
    TokenWeights,
    TwoSided,
)
from numfmt.calibration.protocol import Pass, Passes, needs_of
from numfmt.defaults import CALIBRATION_WINDOWS, EFFORTS, QUICK_WINDOWS
from numfmt.formats import IntFormat
from numfmt.quant import Scheme, get_scheme

Method = str | Sequence[Pass]
# What a size budget chooses among when no schemes are named.
BUDGET_SCHEMES = (*(get_scheme(f"int{bits}", block=64) for bits in range(2, 8)), get_scheme("int8"))


def chosen(method: Method | None, effort: str | None, default: str) -> Method:
    """Gives the method that these two options name. An effort is a method too."""
    if effort is None:
        return default if method is None else method
    if str(effort).lower() not in EFFORTS:
        raise ValueError(f"unknown effort {effort!r}; use {', '.join(EFFORTS)}")
    if method is not None:
        raise ValueError("--effort chooses the method; give only one of them")
    return effort


def is_effort(method: Method) -> bool:
    return method_name(method) in EFFORTS


def usual_windows(method: Method) -> int:
    return QUICK_WINDOWS if method_name(method) == "quick" else CALIBRATION_WINDOWS


def passes_of(method: Method, activations: Scheme | None, strength: float | None = None) -> Passes:
    """Gives the passes of a named method, or checks a list of them.

    Raises:
      ValueError: if the name is unknown, or the passes do not go together.
    """
    has_outliers = activations is not None and isinstance(activations.element, IntFormat)
    smoothing: list[Pass] = [SmoothQuant(strength)] if has_outliers else []
    scaling = smoothing or [Equalization()]
    start = [TokenWeights(robust=True), *scaling]
    rest = [Rotation(), ScaleSearch(signed=True), TwoSided()]
    named: dict[str, list[Pass]] = {
        "rtn": [],
        "gptq": [ScaleSearch(), GPTQ()],
        "awq": [AWQ(), Clipping()],
        "smoothquant": [SmoothQuant(strength)],
        "auto": [TokenWeights(), *smoothing, ScaleSearch(), GPTQ()],
        "quick": [*start, *rest],
        "standard": [*start, ErrorCorrection(), *rest],
        "best": [OwnSamples(), *start, ErrorCorrection(), *rest],
    }
    passes = named.get(method.lower()) if isinstance(method, str) else method
    if not isinstance(passes, Sequence) or not all(isinstance(each, Pass) for each in passes):
        names = ", ".join(name for name in named if name not in EFFORTS)
        raise ValueError(f"unknown method {method!r}; use {names} or a list of passes")
    if strength is not None and SmoothQuant(strength) not in passes:
        raise ValueError("--strength is for smoothquant, and for auto with int8 activations")
    needs_of(passes)
    return tuple(passes)


def rotating_online(passes: Passes) -> Passes:
    """Gives the same passes, with layers free to rotate their inputs as they run."""
    online = Rotation(online=True)
    return *(each for each in passes if each not in (Rotation(), online)), online


def method_name(method: Method) -> str:
    if isinstance(method, str):
        return method.lower()
    return " + ".join(type(each).__name__ for each in method) or "rtn"
