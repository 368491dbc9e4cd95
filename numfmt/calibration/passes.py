"""The passes of the named methods. The algorithms behind them are in `numfmt.ptq`."""

import dataclasses

import jax
import numpy as np

from numfmt.calibration.protocol import InputTransform, Layers, Needs, Pass
from numfmt.calibration.tuning import Tuned, Tuning, distilled
from numfmt.defaults import check_range
from numfmt.formats import IntFormat
from numfmt.ptq.awq import awq_scales, clipped
from numfmt.ptq.cholesky import shrinkage
from numfmt.ptq.correction import corrected
from numfmt.ptq.distillation import check_rate
from numfmt.ptq.equalization import equalizing_scales
from numfmt.ptq.gptq import DAMPING, FALLBACK, check_damping, solve
from numfmt.ptq.smoothquant import smoothquant_scales
from numfmt.ptq.turns import turns_of
from numfmt.quant import get_scheme, quantize
from numfmt.quant.scheme import is_fitted

_MOST_FACTOR = 1024


@dataclasses.dataclass(frozen=True)
class OwnSamples(Pass):
    """Has a language model write `factor` windows for each given one, from passages of those."""

    factor: int = 3

    def __post_init__(self) -> None:
        check_range("factor", self.factor, 1, _MOST_FACTOR)

    @property
    def needs(self) -> Needs:
        return Needs(more_batches=self.factor)


@dataclasses.dataclass(frozen=True)
class TokenWeights(Pass):
    """Counts each token by how much an error there would change the function's result.

    Those figures come from one random draw, so they are noisy. A `power` under 1 trusts them less.
    With `robust`, a language model draws a random sign for every word, which is less noisy; and a
    token whose input is unusually large has that size trusted by the same power.
    """

    power: float = 0.75
    robust: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(token_power=self.power, robust=self.robust)


@dataclasses.dataclass(frozen=True)
class AWQ(Pass):
    """Scales up the weights of active inputs."""

    @property
    def needs(self) -> Needs:
        return Needs(dense_batches=1)

    def transform(self, layers: Layers) -> InputTransform:
        scales = awq_scales(layers.w, layers.statistics, layers.scheme, layers.sources)
        return InputTransform(scales)


@dataclasses.dataclass(frozen=True)
class SmoothQuant(Pass):
    """Moves the activations' outliers into the weights. A `strength` of None is searched for."""

    strength: float | None = None

    def __post_init__(self) -> None:
        check_range("strength", self.strength, 0, 1)

    @property
    def needs(self) -> Needs:
        return Needs(dense_batches=1, sample=self.strength is None, activations=True)

    def transform(self, layers: Layers) -> InputTransform:
        assert layers.activations is not None
        scales = smoothquant_scales(
            layers.w,
            layers.statistics,
            self.strength,
            sources=layers.sources,
            sample=layers.sample if self.strength is None else None,
            scheme=layers.scheme,
            activations=layers.activations,
        )
        return InputTransform(scales)


@dataclasses.dataclass(frozen=True)
class Equalization(Pass):
    """Evens out each input's power with that of its weights.

    Unless activations are narrow, only the power that error feedback cannot predict counts.
    """

    @property
    def needs(self) -> Needs:
        return Needs(dense_batches=0.25)  # it needs only one figure for each input

    def transform(self, layers: Layers) -> InputTransform:
        assert layers.sources is not None
        scales = equalizing_scales(
            layers.w,
            layers.statistics.hessian,
            layers.samples,
            layers.scheme,
            layers.activations,
            layers.sources,
        )
        return InputTransform(scales)


@dataclasses.dataclass(frozen=True)
class Rotation(Pass):
    """Rotates each attention head's values by a Hadamard matrix, which folds into the weights.

    With `online`, a layer also rotates its inputs as it runs, wherever that lowers its error.
    """

    online: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(sample=self.online, unrounded_inputs=self.online)

    def transform(self, layers: Layers) -> InputTransform:
        return InputTransform(rotates_heads=True)

    def apply(self, layers: Layers) -> list[Layers]:
        rotated = layers.rotated() if self.online else layers
        return [layers] if rotated is layers else [layers, rotated]


@dataclasses.dataclass(frozen=True)
class ScaleSearch(Pass):
    """Has the rounding try other scales for each block, and keep the best.

    With `signed`, it tries negative ones too, for the integers that only numfmt's files hold.
    """

    signed: bool = False

    def apply(self, layers: Layers) -> Layers:
        scheme = layers.scheme
        element, scale_format = scheme.element, scheme.scale_format
        # INT8 has so little error to save that clipping costs more, on unseen data.
        if scale_format is None or element == IntFormat(8) or is_fitted(scheme):
            return layers
        is_signed_integer = isinstance(element, IntFormat) and element.signed
        is_plain = scheme.symmetric and not scheme.two_level and isinstance(scheme.block, int)
        has_signed_scales = scale_format.signed and scale_format.has_nan
        may_be_negative = self.signed and is_signed_integer and is_plain and has_signed_scales
        rule = "signed" if may_be_negative else "search"
        return layers._replace(scheme=get_scheme(scheme, scale=rule))


@dataclasses.dataclass(frozen=True)
class ErrorCorrection(Pass):
    """Moves the weights so that their outputs make up for the errors before them.

    A layer that rounds its inputs makes up for that too. It needs at least two batches, since it
    goes only as far as the even ones predict the odd ones.
    """

    @property
    def needs(self) -> Needs:
        return Needs(errors=True)

    def apply(self, layers: Layers) -> Layers:
        if not layers.errors:
            return layers
        damping = shrinkage(layers.statistics.hessian, layers.samples)
        return layers._replace(w=corrected(layers.w, *layers.errors, damping), errors=())


@dataclasses.dataclass(frozen=True)
class Clipping(Pass):
    """Rounds to nearest, under the scale of least output error for each block."""

    @property
    def needs(self) -> Needs:
        return Needs(rounding="nearest")

    def apply(self, layers: Layers) -> Layers:
        return layers.rounded(clipped(layers.w, layers.statistics.hessian, layers.scheme))


@dataclasses.dataclass(frozen=True)
class GPTQ(Pass):
    """Rounds one input's weights at a time, and lets the rest make up for the error.

    A `damping` of None follows from how many tokens there are for each input.
    """

    damping: float | None = DAMPING

    def __post_init__(self) -> None:
        check_damping(self.damping or 0)

    @property
    def needs(self) -> Needs:
        return Needs(rounding="feedback")

    def apply(self, layers: Layers) -> Layers:
        def damping_of(hessian: jax.Array) -> float:
            if self.damping is not None:
                return self.damping
            return float(shrinkage(hessian, layers.samples))

        w, hessian, outputs = layers.w, layers.statistics.hessian, layers.output_hessian
        turns = None
        if self.needs.output_hessian and outputs is not None:
            turns = turns_of(w, outputs, damping_of(outputs))
        asked = damping_of(hessian)
        q, used = solve(w, hessian, layers.scheme, asked, True, turns)
        if np.isinf(used):
            return layers.rounded(quantize(w, layers.scheme), FALLBACK)
        note = f"GPTQ needed a damping of {used:.2g}" if used > 2 * asked else None
        return layers.rounded(q, note)


@dataclasses.dataclass(frozen=True)
class TwoSided(GPTQ):
    """Rounds as `GPTQ` does, and lets later outputs make up for earlier ones too."""

    damping: float | None = None

    @property
    def needs(self) -> Needs:
        return Needs(rounding="feedback", output_hessian=True)


@dataclasses.dataclass(frozen=True)
class Distillation(Pass):
    """Tunes scales, norms and biases, so that the model's results come nearer to the original's.

    It takes `factor` examples for each given batch. A language model writes those itself, and any
    other function goes over its batches again. `learning_rate` is as in `ptq.distill`.
    """

    factor: int = 3
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_range("factor", self.factor, 1, _MOST_FACTOR)
        check_rate(self.learning_rate)

    @property
    def needs(self) -> Needs:
        return Needs(tuning=True)

    def tune(self, tuning: Tuning) -> Tuned:
        return distilled(tuning, self.factor, self.learning_rate)
