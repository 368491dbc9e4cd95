"""The passes of calibration, each a value."""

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
from numfmt.ptq.cholesky import shrinkage
from numfmt.ptq.distillation import check_rate
from numfmt.ptq.equalization import equalizing_scales
from numfmt.ptq.gptq import DAMPING, FALLBACK, check_damping, solve
from numfmt.ptq.hessians import TRUST
from numfmt.ptq.turns import turns_of
from numfmt.quant import QArray, Scheme, get_scheme, quantize

_LEAST_WEIGHT = np.float32(1e-20)
_ENOUGH_WINDOWS, _MOST_FACTOR = 8, 1024
Kind = TypeVar("Kind", bound="Pass")


class Layers(NamedTuple):
    """Layers that read one input, as one matrix; and what calibration saw of them.

    Attributes:
      samples: the rows behind the statistics.
      outputs: the Hessian of their outputs, if one was gathered.
    """

    w: jax.Array
    statistics: Statistics
    scheme: Scheme
    activations: Scheme | None
    samples: int = 1
    outputs: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Pass:
    """One step of a calibration method. A list of them may be given as `method=`."""


@dataclasses.dataclass(frozen=True)
class ChannelScaling(Pass):
    """Rescales input channels before any rounding. The layer before takes the inverse."""

    def _windows(self, count: int) -> int:
        """How many of the windows it looks at."""
        return count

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
class Equalization(ChannelScaling):
    """Evens out each input's power with that of its weights.

    Unless activations are narrow, only the power that error feedback cannot predict counts.
    """

    def _windows(self, count: int) -> int:
        return max(count // 4, _ENOUGH_WINDOWS)  # it needs only one figure for each input

    def _scales(self, layers: Layers, sample: np.ndarray, sources: np.ndarray) -> jax.Array:
        w, statistics, scheme, activations, samples, _ = layers
        return equalizing_scales(w, statistics.hessian, samples, scheme, activations, sources)


@dataclasses.dataclass(frozen=True)
class GPTQ(Rounding):
    """Rounds one input's weights at a time, and lets the rest make up for the error.

    A `damping` of None follows from how many tokens there are for each input.
    """

    damping: float | None = DAMPING

    def __post_init__(self) -> None:
        check_damping(self.damping or 0)

    def _damping(self, hessian: jax.Array, samples: int) -> float:
        return float(shrinkage(hessian, samples)) if self.damping is None else self.damping

    def _rounded(self, layers: Layers) -> tuple[QArray, str | None]:
        w, hessian, outputs = layers.w, layers.statistics.hessian, layers.outputs
        asked = self._damping(hessian, layers.samples)
        turns = (
            None
            if outputs is None
            else turns_of(w, outputs, self._damping(outputs, layers.samples))
        )
        q, damping = solve(w, hessian, layers.scheme, asked, True, turns)
        if np.isinf(damping):
            return quantize(w, layers.scheme), FALLBACK
        return q, f"GPTQ needed a damping of {damping:.2g}" if damping > 2 * asked else None


@dataclasses.dataclass(frozen=True)
class TwoSided(GPTQ):
    """As `GPTQ`, and later outputs make up for earlier ones too, by the model's own gradients."""

    damping: float | None = None


@dataclasses.dataclass(frozen=True)
class ErrorCorrection(Pass):
    """Moves the weights of each block's last layer, to make up for the residual stream's error.

    A layer that rounds its inputs makes up for that too.
    """


@dataclasses.dataclass(frozen=True)
class Rotation(Pass):
    """Rotates each head's values by a Hadamard matrix, which folds into the weights.

    With `online`, a layer's inputs are rotated as it runs too, wherever that lowers its error.
    """

    online: bool = False


@dataclasses.dataclass(frozen=True)
class OwnSamples(Pass):
    """Adds `factor` windows for each given one. The model writes them, from passages of those."""

    factor: int = 3

    def __post_init__(self) -> None:
        check_range("factor", self.factor, 1, _MOST_FACTOR)


@dataclasses.dataclass(frozen=True)
class Distillation(Pass):
    """Tunes scales, norms and biases against the original's logits, on fresh text of its own.

    The model writes `factor` windows for each given one. Each is a step, or is held out.
    `learning_rate` is as in `ptq.distill`.
    """

    factor: int = 3
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_range("factor", self.factor, 1, _MOST_FACTOR)
        check_rate(self.learning_rate)


@dataclasses.dataclass(frozen=True)
class ScaleSearch(Pass):
    """Tries other scales for each block, and keeps the best.

    With `signed`, negative ones too, for the widths of integer that only numfmt's files hold.
    """

    signed: bool = False

    def _applied_to(self, scheme: Scheme) -> Scheme:
        element, fmt = scheme.element, scheme.scale_format
        own = isinstance(element, IntFormat) and element.signed and element.bits < 8
        plain = scheme.symmetric and not scheme.two_level and isinstance(scheme.block, int)
        if self.signed and own and plain and fmt is not None and fmt.signed:
            return get_scheme(scheme, scale="signed")
        return searching(scheme)


@dataclasses.dataclass(frozen=True)
class TokenWeights(Pass):
    """Counts each token by how much an error there would change the model's predictions.

    Those figures come from one draw a token, so they are noisy. A `power` under 1 trusts them less.
    With `robust`, a draw is a random sign for every word, which is less noisy; and a token whose
    input is unusually large has that size trusted by the same power.
    """

    power: float = TRUST
    robust: bool = False

    def _weights(self, sensitivities: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            weights = (sensitivities / sensitivities.mean((1, 2), keepdims=True)) ** self.power
        # No token is padding, so none may be absent from the maxima, however little it counts.
        return np.maximum(np.nan_to_num(weights, nan=1), _LEAST_WEIGHT)


Passes = tuple[Pass, ...]


def all_of(passes: Sequence[Pass], kind: type[Kind]) -> list[Kind]:
    return [each for each in passes if isinstance(each, kind)]


def scheme_under(passes: Passes, scheme: Scheme) -> Scheme:
    return next((each._applied_to(scheme) for each in all_of(passes, ScaleSearch)), scheme)


def one_of(passes: Sequence[Pass], kind: type[Kind]) -> Kind | None:
    return next(iter(all_of(passes, kind)), None)
