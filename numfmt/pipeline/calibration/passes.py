"""The passes of calibration, each a value, and the methods that are lists of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from numfmt import ptq
from numfmt.defaults import check_range
from numfmt.formats import IntFormat
from numfmt.ptq import Statistics
from numfmt.ptq.awq import clipped
from numfmt.ptq.calibration import searching
from numfmt.ptq.gptq import DAMPING, FALLBACK, solve
from numfmt.ptq.hessians import TRUST
from numfmt.quant import QArray, Scheme, quantize

_LEAST_WEIGHT = np.float32(1e-20)
Kind = TypeVar("Kind", bound="Pass")


class Layers(NamedTuple):
    """Layers that read one input, as one matrix; and what calibration saw of that input."""

    w: jax.Array
    statistics: Statistics
    scheme: Scheme
    activations: Scheme | None


@dataclasses.dataclass(frozen=True)
class Pass:
    """One step of a calibration method. A list of them may be given as `method=`."""


@dataclasses.dataclass(frozen=True)
class ChannelScaling(Pass):
    """Rescales input channels before any rounding. The layer before takes the inverse."""

    def _scales(self, layers: Layers, sample: np.ndarray, sources: np.ndarray) -> jax.Array:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Rounding(Pass):
    """Chooses the codes. This one takes the nearest, as a method with no such pass does."""

    def _rounded(self, layers: Layers) -> tuple[QArray, str | None]:
        """The weights, and what it fell back to."""
        return quantize(layers.w, layers.scheme), None


@dataclasses.dataclass(frozen=True)
class AWQ(ChannelScaling):
    """Scales up the weights of active inputs."""

    def _scales(self, layers: Layers, sample: np.ndarray, sources: np.ndarray) -> jax.Array:
        return ptq.awq_scales(layers.w, layers.statistics, layers.scheme, sources)


@dataclasses.dataclass(frozen=True)
class SmoothQuant(ChannelScaling):
    """Moves the activations' outliers into the weights. A `strength` of None is searched for."""

    strength: float | None = None

    def __post_init__(self) -> None:
        check_range("strength", self.strength, 0, 1)

    def _scales(self, layers: Layers, sample: np.ndarray, sources: np.ndarray) -> jax.Array:
        if layers.activations is None:
            raise ValueError("smoothquant needs --activations")
        return ptq.smoothquant_scales(
            layers.w,
            layers.statistics,
            self.strength,
            sources=sources,
            sample=sample if self.strength is None else None,
            scheme=layers.scheme,
            activations=layers.activations,
        )


@dataclasses.dataclass(frozen=True)
class Clipping(Rounding):
    """Rounds to nearest, under the scale of least output error for each block."""

    def _rounded(self, layers: Layers) -> tuple[QArray, str | None]:
        return clipped(layers.w, layers.statistics.hessian, layers.scheme), None


@dataclasses.dataclass(frozen=True)
class GPTQ(Rounding):
    """Rounds one input's weights at a time, and lets the rest make up for the error."""

    def _rounded(self, layers: Layers) -> tuple[QArray, str | None]:
        q, damping = solve(layers.w, layers.statistics.hessian, layers.scheme, DAMPING)
        if np.isinf(damping):
            return quantize(layers.w, layers.scheme), FALLBACK
        return q, f"GPTQ needed a damping of {damping:.2g}" if damping > 2 * DAMPING else None


@dataclasses.dataclass(frozen=True)
class ScaleSearch(Pass):
    """Tries other scales for each block, and keeps the best."""

    def _applied_to(self, scheme: Scheme) -> Scheme:
        return searching(scheme)


@dataclasses.dataclass(frozen=True)
class TokenWeights(Pass):
    """Counts each token by how much an error there would change the model's predictions.

    Those figures come from one draw a token, so they are noisy. A `power` under 1 trusts them less.
    """

    power: float = TRUST

    def _weights(self, sensitivities: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            weights = (sensitivities / sensitivities.mean((1, 2), keepdims=True)) ** self.power
        # No token is padding, so none may be absent from the maxima, however little it counts.
        return np.maximum(np.nan_to_num(weights, nan=1), _LEAST_WEIGHT)


Passes = tuple[Pass, ...]
Method = str | Sequence[Pass]


def passes_of(method: Method, activations: Scheme | None, strength: float | None = None) -> Passes:
    # Scaling buys floats nothing, and nor does it help GPTQ on weights alone.
    has_outliers = activations is not None and isinstance(activations.element, IntFormat)
    named: dict[str, list[Pass]] = {
        "rtn": [],
        "gptq": [ScaleSearch(), GPTQ()],
        "awq": [AWQ(), Clipping()],
        "smoothquant": [SmoothQuant(strength)],
        "auto": [TokenWeights(), *[SmoothQuant(strength)] * has_outliers, ScaleSearch(), GPTQ()],
    }
    passes = named.get(method.lower()) if isinstance(method, str) else method
    if not isinstance(passes, Sequence) or not all(isinstance(each, Pass) for each in passes):
        raise ValueError(f"unknown method {method!r}; use {', '.join(named)} or a list of passes")
    if strength is not None and SmoothQuant(strength) not in passes:
        raise ValueError("--strength is for smoothquant, and for auto with int8 activations")
    for kind in Rounding, ScaleSearch, TokenWeights:
        if len(found := all_of(passes, kind)) > 1:
            raise ValueError(f"a method takes only one of {found[0]} and {found[1]}")
    return tuple(passes)


def all_of(passes: Sequence[Pass], kind: type[Kind]) -> list[Kind]:
    return [each for each in passes if isinstance(each, kind)]


def scheme_under(passes: Passes, scheme: Scheme) -> Scheme:
    return next((each._applied_to(scheme) for each in all_of(passes, ScaleSearch)), scheme)


def method_name(method: Method) -> str:
    if isinstance(method, str):
        return method.lower()
    return " + ".join(type(each).__name__ for each in method) or "rtn"
