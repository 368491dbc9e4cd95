"""Accumulators as values, and which one a name stands for."""

import dataclasses
import numbers
from typing import Literal, get_args

from numfmt.emulation import cards
from numfmt.emulation.inputs import Input, InputLike, Inputs, format_or_scheme, input_of, pair_of
from numfmt.formats import FloatFormat, Format, get_format
from numfmt.formats.registry import E2M1, FP32, FormatLike
from numfmt.formats.rounding import Rounding
from numfmt.quant import Scheme

Method = Literal["fused", "blockwise", "two_stage", "interleaved", "pairwise"]
ROUNDINGS = "nearest_even", "nearest_away", "toward_zero", "up", "down"
EXACT_RUN = 16  # the products that the blockwise method adds exactly
_UNDERFLOW = 7
# With more, a product would not be exact in float32.
_MOST_MANTISSA_BITS = 11


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """How a matrix unit adds up products.

    A step takes a group of exact products and the running total. It aligns them to the largest
    exponent, drops the bits that fall off, adds, and rounds. A total that overflows is infinite.

    Attributes:
      group: the products in a step, from 1 to 256.
      bits: the fraction bits kept after alignment, from 1 to 35. The total keeps no more.
      rounding: of each step's total: `"nearest_even"`, `"nearest_away"`, `"toward_zero"`, `"up"`
        or `"down"`. None is as the cards do it: toward zero where the first two methods give
        float32, and otherwise to nearest even.
      promote: after this many products, the total is added to a float32 sum and starts again
        from zero. It is a multiple of `group`, or None for never.
      method: `"fused"` is the step above, as on NVIDIA's cards. `"blockwise"` first adds each 16
        FP4 products exactly, and aligns by their scales (B200). `"two_stage"` adds the products,
        and then the total (MI300). `"interleaved"` also adds even and odd products apart
        (MI300's FP8). `"pairwise"` is a tree of float32 additions with no subnormals (MI250).
      underflow: for the first two methods, how many binades below the result's normal range the
        exponent of alignment may lie.

    Raises:
      ValueError: if a field is out of range, or does not go with the method.

    Examples:
      >>> hopper = Accumulator.of("H100", "e4m3")
      >>> dataclasses.replace(hopper, promote=128)
      Accumulator(group=32, bits=13, promote=128)
    """

    group: int
    bits: int
    rounding: Rounding | None = None
    promote: int | None = None
    _: dataclasses.KW_ONLY
    method: Method = "fused"
    underflow: int = _UNDERFLOW

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"unknown method {self.method!r}; use {', '.join(get_args(Method))}")
        if self.rounding not in (None, *ROUNDINGS):
            raise ValueError(
                f"an Accumulator rounds by {', '.join(ROUNDINGS)}, not {self.rounding!r}; "
                "a format as the accumulator takes every mode"
            )
        _check_range("group", self.group, 1, 256)
        _check_range("bits", self.bits, 1, 35 if self.aligns_total else 30)
        _check_range("underflow", self.underflow, 0, 200)
        if self.promote is not None:
            _check_range("promote", self.promote, 1, 2**30)
            if self.promote % self.group:
                raise ValueError(f"promote={self.promote} is no multiple of group={self.group}")
        self._check_method()

    def _check_method(self) -> None:
        unit = {"blockwise": EXACT_RUN, "interleaved": 2}.get(self.method, 1)
        if self.group % unit:
            raise ValueError(f"the {self.method} method needs a group in multiples of {unit}")
        if self.underflow != _UNDERFLOW and not self.aligns_total:
            raise ValueError(f"the {self.method} method takes no underflow")
        is_float32 = self.bits == 23 and self.rounding in (None, "nearest_even")
        if self.method == "pairwise" and not (is_float32 and self.group in (1, 2, 4, 8, 16)):
            raise ValueError(
                "the pairwise method adds in float32, so it needs bits=23, rounding to nearest "
                "even, and a group of 1, 2, 4, 8 or 16"
            )

    @classmethod
    def of(cls, card: str, inputs: Inputs) -> "Accumulator":
        """Return the accumulator with which a card sums the products of these inputs.

        Args:
          card: a name such as `"H100"`, in any case.
          inputs: a format or a scheme, or one for each operand.

        Raises:
          ValueError: if the card is unknown, or does not take the inputs.
        """
        name = cards.card_named(card)
        if name is None:
            raise ValueError(f"unknown card {card!r}; use one of {', '.join(cards.CARDS)}")
        a, b = pair_of(inputs)
        if a is None or b is None:
            raise ValueError("a card's accumulator depends on the formats of both inputs")
        return cls(**cards.instruction(name, input_of(a), input_of(b)).accumulator)

    @property
    def aligns_total(self) -> bool:
        """Whether the running total is aligned together with the products."""
        return self.method in ("fused", "blockwise")

    def __repr__(self) -> str:
        shown = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"Accumulator({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in shown)})"


AccumulatorLike = Accumulator | FormatLike


def resolved(accumulator: AccumulatorLike) -> Accumulator | Format | str:
    """Return an `Accumulator` as it is, a card's name as the table spells it, or a format.

    Raises:
      ValueError: if it is none of those.
    """
    if isinstance(accumulator, Accumulator):
        return accumulator
    if isinstance(accumulator, str) and (card := cards.card_named(accumulator)):
        return card
    try:
        return get_format(accumulator)
    except (TypeError, ValueError):
        raise ValueError(
            f"unknown accumulator {accumulator!r}; use a card ({', '.join(cards.CARDS)}), "
            "a format such as fp16, or an Accumulator"
        ) from None


def is_plain(accumulator: AccumulatorLike) -> Format | None:
    """Return the format of a plain sum, or None if the accumulator is a matrix unit's."""
    found = resolved(accumulator)
    return None if isinstance(found, Accumulator | str) else found


def why_not(
    accumulator: AccumulatorLike, a: InputLike, b: InputLike, result: FormatLike = FP32
) -> str | None:
    """Say why an accumulator cannot multiply these formats or schemes, or return None if it can."""
    arguments = resolved(accumulator), format_or_scheme(a), format_or_scheme(b), get_format(result)
    try:
        chosen(*arguments)
    except ValueError as error:
        return str(error)
    return None


def chosen(
    accumulator: Accumulator | Format | str, a: Format | Scheme, b: Format | Scheme, result: Format
) -> Accumulator | Format:
    """Return what sums these inputs' products: a card's own accumulator, or the given one.

    Raises:
      ValueError: if it does not take the inputs, or cannot give the result.
    """
    for scheme in a, b:
        if isinstance(scheme, Scheme) and (not scheme.symmetric or scheme.offsets):
            raise ValueError(f"an accumulator takes no zero points or offsets, as in {scheme.name}")
    inputs = input_of(a), input_of(b)
    if isinstance(accumulator, str):
        instruction = cards.instruction(accumulator, *inputs)
        if result not in instruction.results:
            names = " or ".join(each.name for each in instruction.results)
            raise ValueError(f"{accumulator} sums {inputs[0]} in {names}, not in {result.name}")
        return Accumulator(**instruction.accumulator)
    if isinstance(accumulator, Accumulator):
        _check_result(accumulator, result)
        for each in inputs:
            _check_input(accumulator, each)
    return accumulator


def total_rounding(accumulator: Accumulator, result: FloatFormat) -> tuple[FloatFormat, Rounding]:
    """Return the format to which each step's total is rounded, and the mode."""
    mantissa_bits = min(accumulator.bits, result.mantissa_bits)
    fmt = FloatFormat(result.exponent_bits, mantissa_bits, bias=result.bias)
    truncates = accumulator.aligns_total and result == FP32
    return fmt, accumulator.rounding or ("toward_zero" if truncates else "nearest_even")


def is_ordinary(fmt: Format) -> bool:
    """Say whether a format is a float with a sign, both zeros, subnormals and a mantissa."""
    if not isinstance(fmt, FloatFormat) or fmt.specials not in ("ieee", "fn", "finite"):
        return False
    widths = fmt.exponent_bits, fmt.mantissa_bits
    usual = fmt.signed and fmt.subnormals and fmt.mantissa_bits > 0 and fmt.min_exponent >= -126
    return usual and fmt == FloatFormat(*widths, bias=fmt.bias, specials=fmt.specials)


def _check_result(accumulator: Accumulator, result: Format) -> None:
    if not (isinstance(result, FloatFormat) and is_ordinary(result) and result.specials == "ieee"):
        raise ValueError(f"an Accumulator's result is an IEEE-style float, not {result.name}")
    if accumulator.method == "pairwise" and result != FP32:
        raise ValueError(f"the pairwise method sums in fp32, not in {result.name}")


def _check_input(accumulator: Accumulator, given: Input) -> None:
    element = given.element
    if not isinstance(element, FloatFormat):
        raise ValueError(f"an Accumulator aligns the exponents of floats, which {given} is not")
    scale_bits = 0 if given.scale is None else given.scale.mantissa_bits
    if element.mantissa_bits + scale_bits + bool(scale_bits) > _MOST_MANTISSA_BITS:
        raise ValueError(
            f"an Accumulator takes inputs of at most {_MOST_MANTISSA_BITS} mantissa bits, such as "
            f"tf32 or e4m3, and not {given}"
        )
    if accumulator.method == "blockwise" and (element != E2M1 or given.scale is None):
        raise ValueError(f"the blockwise method takes mxfp4 and nvfp4, not {given}")
    if accumulator.method == "pairwise" and given.scale is not None:
        raise ValueError(f"the pairwise method takes no block scales, as in {given}")


def _check_range(name: str, value: object, least: int, most: int) -> None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_whole and least <= int(value) <= most):  # type: ignore[call-overload]
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r}")
