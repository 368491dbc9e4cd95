"""The named recipes. Each only fills in the roles of a `Recipe` from a few options."""

import dataclasses
from typing import Any, ClassVar, Literal

from numfmt.formats import FloatFormat, Format, get_format
from numfmt.formats.registry import FormatLike
from numfmt.quant import get_scheme
from numfmt.quant.scheme import SchemeLike
from numfmt.training.casts import (
    Cast,
    Delayed,
    FourOverSix,
    Hadamard,
    Reduction,
    needs_no_scale,
)
from numfmt.training.dot_state import Role
from numfmt.training.recipes import CastLike, Overrides, Recipe


def _derived(default: Any) -> Any:
    """Declare a field of `Recipe` that a preset works out, and does not take."""
    return dataclasses.field(default=default, init=False)


def _option(default: Any) -> Any:
    """Declare a keyword that a preset prints only when it differs from its default."""
    return dataclasses.field(default=default, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Preset(Recipe):
    activations: CastLike = _derived(None)
    weights: CastLike = _derived(None)
    gradients: CastLike = _derived(None)
    output: Overrides = _derived(())
    input_gradient: Overrides = _derived(())
    weight_gradient: Overrides = _derived(())
    seed: int = _derived(0)
    accumulator: Any = _option(None)
    forward: FormatLike = "e4m3"
    backward: FormatLike | None = "e4m3"

    def __post_init__(self) -> None:
        object.__setattr__(self, "forward", _signed(self.forward, "forward"))
        if self.backward is not None:
            object.__setattr__(self, "backward", _signed(self.backward, "backward"))
        fields: dict[str, Any] = {
            "activations": self._in_format(self.forward, "activations"),
            "weights": self._in_format(self.forward, "weights"),
            "gradients": self._in_format(self.backward, "gradients"),
        }
        if self.backward is not None:
            fields |= self._overrides(fields)
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    def _cast(self, element: Format, role: Role) -> Cast:
        """Return the cast of a role whose elements have this format."""
        raise NotImplementedError

    def _overrides(self, roles: dict[str, Cast]) -> dict[str, Overrides]:
        """Return the overrides of the two backward products, given the roles' casts."""
        return {}

    def _in_format(self, element: Any, role: Role) -> Cast:
        if element is None or needs_no_scale(element):
            return Cast(element)
        return self._cast(element, role)

    def __repr__(self) -> str:
        values = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.init and (field.repr or getattr(self, field.name) != field.default)
        }
        for name in "forward", "backward":
            element = values.pop(name)
            values[name] = element and element.name
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in values.items())})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DelayedScaling(_Preset):
    """Each tensor has one scale, from the amaxes of earlier steps, as in Transformer Engine.

    Until a step has ended there is no such amax. FP8 activations and weights then have a scale of
    1. Gradients, and tensors in any other format, take their scale from their own values.

    Attributes:
      history: how many steps the window holds.
      margin: headroom above the amax, in powers of two.
      reduction: as in `Delayed`.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Raises:
      ValueError: if `history` is not positive, `margin` is beyond ±64, or `reduction` is unknown.

    Examples:
      >>> import jax.numpy as jnp
      >>> recipe = DelayedScaling(history=16)
      >>> q, state = recipe.cast(jnp.array([1.0, -896.0]), recipe.init("e4m3"))
      >>> float(state.saturation), float(recipe.advance(state).scale)
      (0.5, 2.0)
    """

    history: int = 1024
    margin: float = 0
    reduction: Reduction = "max"
    _: dataclasses.KW_ONLY
    backward: FormatLike | None = "e5m2"

    def _cast(self, element: Format, role: Role) -> Cast:
        delay = Delayed(self.history, self.margin, self.reduction)
        return Cast(get_scheme("fp8-tensor", element=element), scaling=delay)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CurrentScaling(_Preset):
    """Each scale comes from the tensor that is being cast.

    Attributes:
      per: `"tensor"` for one scale, or `"row"` for one in each row along the contracted axis.
      power_of_two: whether scales are rounded up to powers of two.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Raises:
      ValueError: if `per` is neither.

    Examples:
      >>> CurrentScaling(per="row").activations.block
      'channel'
    """

    per: Literal["tensor", "row"] = "tensor"
    _: dataclasses.KW_ONLY
    power_of_two: bool = _option(False)
    backward: FormatLike | None = "e5m2"

    def _cast(self, element: Format, role: Role) -> Cast:
        if self.per not in ("tensor", "row"):
            raise ValueError(f"per must be 'tensor' or 'row', not {self.per!r}")
        scheme = get_scheme("fp8" if self.per == "row" else "fp8-tensor", element=element)
        # With one scale and a float that has NaN, this is Transformer Engine's current scaling.
        is_theirs = self.per == "tensor" and isinstance(element, FloatFormat) and element.has_nan
        return Cast(scheme, power_of_two=self.power_of_two, transformer_engine=is_theirs)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockScaling(_Preset):
    """Each 1x128 of activations or gradients, and each 128x128 of weights, has a float32 scale.

    Attributes:
      power_of_two: whether scales are rounded up to powers of two.
      transformer_engine: whether the arithmetic is Transformer Engine's, as in `Cast`.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Examples:
      >>> BlockScaling().weights.block
      (128, 128)
    """

    _: dataclasses.KW_ONLY
    power_of_two: bool = _option(False)
    transformer_engine: bool = _option(False)

    def _cast(self, element: Format, role: Role) -> Cast:
        scheme = get_scheme(
            "fp8-block", element=element, block=(128, 128) if role == "weights" else 128
        )
        return Cast(
            scheme, power_of_two=self.power_of_two, transformer_engine=self.transformer_engine
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MXFP8Scaling(_Preset):
    """Each 32 values have a power of two as their scale, rounded up so that nothing clips.

    Attributes:
      square_weights: whether a weight's blocks are 32x32, so that both passes see one weight.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Examples:
      >>> MXFP8Scaling(square_weights=True).weights.block
      (32, 32)
    """

    _: dataclasses.KW_ONLY
    square_weights: bool = _option(False)

    def _cast(self, element: Format, role: Role) -> Cast:
        block = (32, 32) if role == "weights" and self.square_weights else 32
        return Cast(get_scheme("mxfp8", element=element, block=block, scale="ceil"))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NVFP4Scaling(_Preset):
    """Weights are NVFP4 in blocks of 16x16, and activations and gradients in blocks of 1x16.

    Gradients round stochastically, under scales that clip nothing, so they are unbiased. Both
    operands of the weight-gradient product pass through a 16-point Hadamard transform.

    Attributes:
      seed: picks the transform's signs, and seeds the rounding if `init_dot` gets no key.
      hadamard: the transform, as `Cast` takes it; None for none.
      stochastic: whether gradients round stochastically.
      square_weights: whether a weight's blocks are 16x16, or else 1x16.
      gradient_scale: the rule for the gradients' scales. `"absmax"` rounds them to nearest, which
        clips some blocks, and so biases the gradient.
      four_over_six: `"weights"`, `"activations"` or `"all"` for both; or None.
      transformer_engine: whether the arithmetic is Transformer Engine's, as in `Cast`.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Raises:
      ValueError: if `gradient_scale` or `four_over_six` is none of those.

    Examples:
      >>> NVFP4Scaling().gradients.rounding
      'stochastic'
    """

    seed: int = 0
    _: dataclasses.KW_ONLY
    hadamard: Hadamard | int | None = _option(16)
    stochastic: bool = _option(True)
    square_weights: bool = _option(True)
    gradient_scale: Literal["ceil", "absmax"] = _option("ceil")
    four_over_six: Literal["weights", "activations", "all"] | None = _option(None)
    transformer_engine: bool = _option(False)
    forward: FormatLike = "e2m1"
    backward: FormatLike | None = "e2m1"

    def __post_init__(self) -> None:
        if self.gradient_scale not in ("ceil", "absmax"):
            raise ValueError(f"gradient_scale is 'ceil' or 'absmax', not {self.gradient_scale!r}")
        if self.four_over_six not in ("weights", "activations", "all", None):
            raise ValueError(
                f"four_over_six is 'weights', 'activations', 'all' or None, "
                f"not {self.four_over_six!r}"
            )
        super().__post_init__()

    def _cast(self, element: Format, role: Role) -> Cast:
        if role == "gradients":
            return Cast(
                get_scheme("nvfp4", element=element, scale=self.gradient_scale),
                rounding="stochastic" if self.stochastic else "nearest_even",
                transformer_engine=self.transformer_engine,
            )
        block = (16, 16) if role == "weights" and self.square_weights else 16
        return Cast(
            get_scheme("nvfp4", element=element, block=block),
            four_over_six=FourOverSix() if self.four_over_six in (role, "all") else None,
            transformer_engine=self.transformer_engine,
        )

    def _overrides(self, roles: dict[str, Cast]) -> dict[str, Overrides]:
        if not self.hadamard:
            return {}
        rotated = dataclasses.replace(roles["gradients"], hadamard=self.hadamard)  # type: ignore[arg-type]
        return {"weight_gradient": {"gradients": rotated}}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MXFP4Scaling(_Preset):
    """Each 32 values have a power of two as their scale, rounded up so that nothing clips.

    The forward pass rounds to nearest. In the backward pass, every operand passes through a
    Hadamard transform and rounds stochastically, so both gradients are unbiased.

    Attributes:
      seed: picks the transform's signs, and seeds the rounding if `init_dot` gets no key.
      hadamard: the transform, as `Cast` takes it; None for none.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Examples:
      >>> MXFP4Scaling().operands["input_gradient", "weights"].hadamard.points
      32
    """

    seed: int = 0
    _: dataclasses.KW_ONLY
    hadamard: Hadamard | int | None = _option(32)
    forward: FormatLike = "e2m1"
    backward: FormatLike | None = "e2m1"

    def _cast(self, element: Format, role: Role) -> Cast:
        scheme = get_scheme("mxfp4", element=element, scale="ceil")
        if role != "gradients":
            return Cast(scheme)
        return Cast(scheme, rounding="stochastic", hadamard=self.hadamard)

    def _overrides(self, roles: dict[str, Cast]) -> dict[str, Overrides]:
        weights = dataclasses.replace(roles["weights"], rounding="stochastic")
        activations = dataclasses.replace(roles["activations"], rounding="stochastic")
        return {
            "input_gradient": {"weights": weights},
            "weight_gradient": {"activations": activations},
        }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class INT8Scaling(_Preset):
    """Each row along the contracted axis has a float32 scale, and gradients round stochastically.

    This is the recipe of AQT.

    Attributes:
      seed: seeds the rounding if `init_dot` gets no key.
      forward: the format of activations and weights.
      backward: the format of gradients, or None for a backward pass in full precision.
      accumulator: as in `Recipe`.

    Examples:
      >>> INT8Scaling().gradients
      Cast(int8, rounding='stochastic')
    """

    seed: int = 0
    _: dataclasses.KW_ONLY
    forward: FormatLike = "int8"
    backward: FormatLike | None = "int8"

    def _cast(self, element: Format, role: Role) -> Cast:
        scheme = get_scheme("int8", element=element)
        return Cast(scheme, rounding="stochastic" if role == "gradients" else "nearest_even")


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class FakeQuantization(Recipe):
    """The forward pass sees each weight as `scheme` stores it: quantization-aware training.

    Gradients pass straight through, in full precision. The trained weights, quantized in the same
    scheme, are exactly those that the forward pass saw.

    Attributes:
      scheme: for the weights.
      activations: a scheme for the other operand, or None.

    Examples:
      >>> FakeQuantization("int4", activations="int8").activations.name
      'int8'
    """

    _stores_weights: ClassVar[bool] = True
    _role_of_cast: ClassVar[Role] = "weights"
    scheme: SchemeLike = "int4"
    activations: SchemeLike | None = None
    weights: CastLike = _derived(None)
    gradients: CastLike = _derived(None)
    output: Overrides = _derived(())
    input_gradient: Overrides = _derived(())
    weight_gradient: Overrides = _derived(())
    seed: int = _derived(0)
    accumulator: Any = _derived(None)

    def __init__(self, scheme: SchemeLike = "int4", activations: SchemeLike | None = None) -> None:
        object.__setattr__(self, "scheme", get_scheme(scheme))
        rounded = None if activations is None else get_scheme(activations)
        super().__init__(activations=rounded, weights=self.scheme)

    def __repr__(self) -> str:
        return f"FakeQuantization({self.scheme}, activations={self.activations})"


def _signed(element: FormatLike, name: str) -> Format:
    fmt = get_format(element)
    if fmt.min >= 0:
        raise ValueError(f"{name} needs a format with both signs, not {fmt.name}")
    return fmt
