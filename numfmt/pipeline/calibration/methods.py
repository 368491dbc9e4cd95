"""The named methods and efforts, as lists of passes."""

from collections.abc import Sequence

from numfmt.defaults import CALIBRATION_WINDOWS, EFFORTS, QUICK_WINDOWS
from numfmt.formats import IntFormat
from numfmt.pipeline.calibration.passes import (
    AWQ,
    GPTQ,
    Clipping,
    Distillation,
    Equalization,
    ErrorCorrection,
    OwnSamples,
    Pass,
    Passes,
    Rotation,
    Rounding,
    ScaleSearch,
    SmoothQuant,
    TokenWeights,
    TwoSided,
    all_of,
)
from numfmt.quant import Scheme

Method = str | Sequence[Pass]
_ONE_OF_EACH = (
    Rounding,
    ScaleSearch,
    TokenWeights,
    Rotation,
    ErrorCorrection,
    OwnSamples,
    Distillation,
)


def chosen(method: Method | None, effort: str | None, default: str) -> Method:
    """An effort is a method too, but each has its own option."""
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
    has_outliers = activations is not None and isinstance(activations.element, IntFormat)
    smoothing: list[Pass] = [*[SmoothQuant(strength)] * has_outliers]
    shared = [TokenWeights(robust=True), *(smoothing or [Equalization()])]
    shared += [Rotation(), ScaleSearch(signed=True)]
    named: dict[str, list[Pass]] = {
        "rtn": [],
        "gptq": [ScaleSearch(), GPTQ()],
        "awq": [AWQ(), Clipping()],
        "smoothquant": [SmoothQuant(strength)],
        "auto": [TokenWeights(), *smoothing, ScaleSearch(), GPTQ()],
        "quick": [*shared, TwoSided()],
        "standard": [*shared, ErrorCorrection(), TwoSided()],
        "best": [OwnSamples(), *shared, ErrorCorrection(), TwoSided(), Distillation()],
    }
    passes = named.get(method.lower()) if isinstance(method, str) else method
    if not isinstance(passes, Sequence) or not all(isinstance(each, Pass) for each in passes):
        names = ", ".join(name for name in named if name not in EFFORTS)
        raise ValueError(f"unknown method {method!r}; use {names} or a list of passes")
    if strength is not None and SmoothQuant(strength) not in passes:
        raise ValueError("--strength is for smoothquant, and for auto with int8 activations")
    for kind in _ONE_OF_EACH:
        if len(found := all_of(passes, kind)) > 1:
            raise ValueError(f"a method takes only one of {found[0]} and {found[1]}")
    return tuple(passes)


def rotating_online(passes: Passes) -> Passes:
    return *(each for each in passes if not isinstance(each, Rotation)), Rotation(online=True)


def method_name(method: Method) -> str:
    if isinstance(method, str):
        return method.lower()
    return " + ".join(type(each).__name__ for each in method) or "rtn"
