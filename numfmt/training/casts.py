"""`Cast`: how one operand of a product is rounded."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import FloatFormat, Format, IntFormat, get_format
from numfmt.formats.registry import BF16, E2M1, E4M3, FP32, FormatLike
from numfmt.formats.rounding import Rounding
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import (
    GGML_SCHEMES,
    NAMED_SCHEMES,
    WIDEST_SCALED,
    is_fitted,
    takes_one_scale,
)

Reduction = Literal["max", "most_recent"] | Callable[[jax.Array], jax.Array]
_REDUCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "max": jnp.max,
    "most_recent": lambda history: history[0],
}
_MOST_POINTS = 256


@dataclasses.dataclass(frozen=True)
class Delayed:
    """Delayed scaling: a tensor's one scale comes from the amaxes of earlier steps.

    Attributes:
      history: how many steps the window holds.
      margin: headroom above the amax, in powers of two.
      reduction: `"max"`, `"most_recent"`, or a function from the window (newest first, and zero
        where no step has come yet) to one amax. Where it gives zero the scale stays as it was.

    Raises:
      ValueError: if `history` is not positive, `margin` is beyond ±64, or `reduction` is unknown.

    Examples:
      >>> Cast("fp8-tensor", scaling=Delayed(history=16)).scaling
      Delayed(history=16, margin=0, reduction='max')
    """

    history: int = 1024
    margin: float = 0
    reduction: Reduction = "max"

    def __post_init__(self) -> None:
        if not hasattr(self.history, "__index__") or self.history < 1:
            raise ValueError(f"history must be a positive integer, not {self.history!r}")
        if not -64 <= self.margin <= 64:
            raise ValueError(f"margin counts powers of two, from -64 to 64, not {self.margin}")
        if not callable(self.reduction) and self.reduction not in _REDUCTIONS:
            raise ValueError(
                f"reduction must be 'max', 'most_recent' or a function, not {self.reduction!r}"
            )

    def next_amax(self, history: jax.Array) -> jax.Array:
        """Reduce a window of amaxes to the one that sets the next step's scale."""
        reduce = self.reduction if callable(self.reduction) else _REDUCTIONS[self.reduction]
        amax = jnp.asarray(reduce(history), jnp.float32)
        if amax.size != 1:
            raise ValueError(f"reduction must return one amax, not an array of {amax.shape}")
        return amax.reshape(()) * 2.0**self.margin


@dataclasses.dataclass(frozen=True)
class Hadamard:
    """A Hadamard transform with random signs, along the axis that a product contracts.

    It spreads outliers over their neighbours. Both operands of the product pass through it, which
    leaves the exact result as it was.

    Attributes:
      points: how many neighbours are mixed; a power of two from 2 to 256.
      signs: a mask whose bit `i` negates value `i` of each group first. Without one, a recipe
        draws the signs from its seed.

    Examples:
      >>> Hadamard(16, signs=0xD7E8)  # Transformer Engine's
      Hadamard(16, signs=0xd7e8)
    """

    points: int = 16
    signs: int | None = None

    def with_signs(self, seed: int) -> "Hadamard":
        """Return this transform, with signs that are drawn from `seed` if it has none."""
        if self.signs is not None:
            return self
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], self.points)
        return Hadamard(self.points, sum(1 << i for i in range(self.points) if signs[i] < 0))

    def __repr__(self) -> str:
        signs = "" if self.signs is None else f", signs={self.signs:#x}"
        return f"Hadamard({self.points}{signs})"


@dataclasses.dataclass(frozen=True)
class FourOverSix:
    """Four-over-six: an NVFP4 block maps its amax to 4 where that loses less than mapping it to 6.

    Attributes:
      error: `"mae"` or `"mse"`, by which the two candidates are compared.
      largest_scale: the block scale that the tensor's amax gets when it maps to 6. The default
        leaves room for the other candidate, which is 1.5 times as large.

    Examples:
      >>> Cast("nvfp4", four_over_six=True).four_over_six
      FourOverSix(error='mae', largest_scale=256)
    """

    error: Literal["mae", "mse"] = "mae"
    largest_scale: float = 256


@dataclasses.dataclass(frozen=True)
class Cast:
    """How one operand of a product is rounded. Blocks run along the axis that is contracted.

    A `Recipe` checks that the fields go together, so that its error can name the role.

    Attributes:
      scheme: a scheme or its name, or None for full precision. A format stands for the scheme
        that `get_scheme` gives its name, or has no scale if it is as wide as fp16.
      rounding: how the elements are rounded; one of the modes that `encode` lists.
      hadamard: a `Hadamard` or its number of points, or None.
      scaling: `"current"`, to take scales from the tensor itself; or `"delayed"` or a `Delayed`,
        to take the scale of the whole tensor from earlier steps.
      power_of_two: whether float32 scales are rounded up to powers of two.
      four_over_six: True or a `FourOverSix`, for NVFP4. It implies `transformer_engine`.
      row_scaled: whether each row of a two-level scheme has a second-level scale of its own.
      transformer_engine: whether the arithmetic is Transformer Engine's. Values are then
        multiplied by the reciprocal of their scale, and not divided by it; and a Hadamard
        transform's result is rounded to the operand's dtype. Delayed FP8 always multiplies.

    Raises:
      ValueError: if the scheme is unknown.

    Examples:
      >>> Cast("mxfp4", rounding="stochastic", hadamard=32)
      Cast(mxfp4, rounding='stochastic', hadamard=Hadamard(32))
    """

    scheme: Scheme | None
    _: dataclasses.KW_ONLY
    rounding: Rounding = "nearest_even"
    hadamard: Hadamard | None = None
    scaling: Literal["current"] | Delayed = "current"
    power_of_two: bool = False
    four_over_six: FourOverSix | None = None
    row_scaled: bool = False
    transformer_engine: bool = False

    if TYPE_CHECKING:  # names and numbers are taken too, and become the values that they stand for

        def __init__(
            self,
            scheme: Scheme | FormatLike | None,
            *,
            rounding: Rounding = "nearest_even",
            hadamard: Hadamard | int | None = None,
            scaling: Literal["current", "delayed"] | Delayed = "current",
            power_of_two: bool = False,
            four_over_six: FourOverSix | bool | None = None,
            row_scaled: bool = False,
            transformer_engine: bool = False,
        ) -> None: ...

    def __post_init__(self) -> None:
        object.__setattr__(self, "scheme", as_scheme(self.scheme))
        if not isinstance(self.hadamard, Hadamard | None):
            object.__setattr__(self, "hadamard", Hadamard(self.hadamard))
        if self.scaling == "delayed":
            object.__setattr__(self, "scaling", Delayed())
        if isinstance(self.four_over_six, bool):
            object.__setattr__(self, "four_over_six", FourOverSix() if self.four_over_six else None)

    @property
    def delayed(self) -> Delayed | None:
        """The settings of delayed scaling, or None if the scaling is current."""
        return self.scaling if isinstance(self.scaling, Delayed) else None

    def __repr__(self) -> str:
        parts = [scheme_text(self.scheme)]
        for field in dataclasses.fields(self)[1:]:
            if getattr(self, field.name) != field.default:
                parts.append(f"{field.name}={getattr(self, field.name)!r}")
        return f"Cast({', '.join(parts)})"


def as_scheme(given: Scheme | FormatLike | None) -> Scheme | None:
    """Return the scheme that a scheme's name or a format stands for."""
    if isinstance(given, Scheme | None):
        return given
    try:
        fmt = get_format(given)
    except ValueError:
        return get_scheme(str(given))
    if fmt.name in NAMED_SCHEMES and fmt == get_format(fmt.name):
        return NAMED_SCHEMES[fmt.name]
    if (fmt.bits >= 16 and fmt.has_nan) or needs_no_scale(fmt):
        return Scheme(fmt, scale_format=None, name=fmt.name)
    return Scheme(fmt, block=32, scale_format=BF16, name=fmt.name)


def needs_no_scale(fmt: Format) -> bool:
    """Say whether a format has so wide a range, as bf16 does, that no scale goes with it."""
    return fmt.max > WIDEST_SCALED


def scheme_text(scheme: Scheme | None) -> str:
    """Spell a scheme by its name, unless it differs from the scheme that has that name."""
    named = NAMED_SCHEMES | GGML_SCHEMES
    return scheme.name if scheme and named.get(scheme.name) == scheme else str(scheme)


def follows_from_maxima(scheme: Scheme | None) -> bool:
    """Say whether a scheme needs nothing but each block's amax to choose its scales."""
    if scheme is None or scheme.scale_format is None or is_fitted(scheme):
        return False
    signed = isinstance(scheme.element, FloatFormat | IntFormat) and scheme.element.min < 0
    return signed and scheme.symmetric and scheme.scale in ("absmax", "ceil")


def has_float32_scales(scheme: Scheme) -> bool:
    """Say whether each scale is the float32 that maps a block's amax to the largest element."""
    return follows_from_maxima(scheme) and scheme.scale_format == FP32 and scheme.scale == "absmax"


def check(cast: Cast) -> None:
    """Raise a `ValueError` if the fields of a cast do not go together."""
    if cast.rounding not in get_args(Rounding):
        raise ValueError(f"unknown rounding {cast.rounding!r}; use {', '.join(get_args(Rounding))}")
    if cast.scaling != "current" and not cast.delayed:
        raise ValueError(f"scaling is 'current', 'delayed' or a Delayed, not {cast.scaling!r}")
    if cast.hadamard:
        _check_hadamard(cast.hadamard)
    if cast.scheme is not None:
        _check_scales(cast, cast.scheme)
    elif cast != Cast(None, hadamard=cast.hadamard):
        raise ValueError(f"{cast} has no scheme, so it takes no option but hadamard")


def _check_hadamard(transform: Hadamard) -> None:
    points = transform.points
    if not isinstance(points, int) or not 2 <= points <= _MOST_POINTS or points & (points - 1):
        raise ValueError(
            f"a Hadamard transform has a power of two of points, from 2 to {_MOST_POINTS}, "
            f"not {points!r}"
        )
    if transform.signs is not None and not 0 <= transform.signs < 2**points:
        raise ValueError(f"the signs {transform.signs:#x} are not a mask of {points} bits")


def _check_scales(cast: Cast, scheme: Scheme) -> None:
    name = scheme_text(scheme)
    if scheme.range[0] >= 0 and not scheme.offsets:
        raise ValueError(f"{name} holds no negative values; use a format with both signs")
    by_amax = follows_from_maxima(scheme)
    if cast.delayed and not (takes_one_scale(scheme) and scheme.scale in ("absmax", "ceil")):
        raise ValueError(
            f"delayed scaling needs one scale for the tensor, from its amax, which {name} lacks; "
            "use a scheme such as fp8-tensor or nvfp4"
        )
    if cast.power_of_two and not has_float32_scales(scheme):
        raise ValueError(f"power_of_two needs symmetric float32 absmax scales, which {name} lacks")
    if cast.row_scaled and not (by_amax and scheme.two_level and isinstance(scheme.block, int)):
        raise ValueError(f"row_scaled needs two levels of scales and 1D blocks, unlike {name}")
    if cast.row_scaled and cast.delayed:
        raise ValueError("row_scaled leaves no scale of the whole tensor for delayed scaling")
    if cast.transformer_engine and not (by_amax and isinstance(scheme.scale_format, FloatFormat)):
        raise ValueError(f"Transformer Engine has no arithmetic for {name}")
    if cast.four_over_six:
        _check_four_over_six(cast, scheme, cast.four_over_six)


def _check_four_over_six(cast: Cast, scheme: Scheme, options: FourOverSix) -> None:
    found = scheme.element, scheme.scale_format, scheme.two_level, scheme.scale
    if found != (E2M1, E4M3, True, "absmax") or scheme.block not in (16, (16, 16)):
        raise ValueError(f"four_over_six needs nvfp4, not {scheme_text(scheme)}")
    if cast.rounding != "nearest_even":
        raise ValueError(f"four_over_six compares nearest roundings, not {cast.rounding} ones")
    if options.error not in ("mae", "mse") or not 1 <= options.largest_scale <= E4M3.max:
        raise ValueError(f"{options} needs 'mae' or 'mse', and a largest scale from 1 to 448")
