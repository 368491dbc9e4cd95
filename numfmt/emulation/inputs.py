"""What a matrix instruction is given: an element format, and perhaps a scale for each block."""

from typing import NamedTuple

from numfmt.formats import FloatFormat, Format, get_format
from numfmt.formats.registry import E4M3, E8M0, FormatLike
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import GGML_SCHEMES, NAMED_SCHEMES

InputLike = FormatLike | Scheme
Inputs = InputLike | tuple[InputLike | None, InputLike | None]


class Input(NamedTuple):
    """One operand, as the instruction sees it.

    Attributes:
      element: the format of each value.
      block: how many values share a scale that the instruction applies, or None for no scales.
      scale: the format of those scales.
    """

    element: Format
    block: int | None = None
    scale: FloatFormat | None = None

    def __str__(self) -> str:
        if self.scale is None:
            return self.element.name
        names = (name for name, scheme in NAMED_SCHEMES.items() if input_of(scheme) == self)
        return next(names, f"{self.element.name} with an {self.scale.name} scale per {self.block}")


def pair_of(inputs: Inputs | None) -> tuple[Format | Scheme | None, Format | Scheme | None]:
    """Look up the format or scheme of each operand. One entry stands for both."""
    pair = inputs if isinstance(inputs, tuple | list) else (inputs, inputs)
    if len(pair) != 2:
        raise ValueError(f"inputs is one format or scheme, or a pair of them, not {inputs!r}")
    a, b = (None if each is None else format_or_scheme(each) for each in pair)
    return a, b


def format_or_scheme(given: InputLike) -> Format | Scheme:
    """Look up a name. One that names both, such as `"int8"`, is the format."""
    if isinstance(given, Scheme):
        return given
    try:
        return get_format(given)
    except ValueError as error:
        if str(given).lower() in NAMED_SCHEMES | GGML_SCHEMES:
            return get_scheme(str(given))
        raise ValueError(f"{error}; or a scheme, such as mxfp8 or nvfp4") from None


def block_length(scheme: Scheme) -> int | None:
    """Return how many values along K share a scale, or None if all of them do."""
    if isinstance(scheme.block, str):
        return None
    return scheme.block[1] if isinstance(scheme.block, tuple) else scheme.block


def input_of(given: Format | Scheme) -> Input:
    """Describe an operand. Only the scales of MX and NVFP4 reach an instruction."""
    if not isinstance(given, Scheme):
        return Input(given)
    block = block_length(given)
    if block in (16, 32) and given.scale_format in (E8M0, E4M3):
        return Input(given.element, block, given.scale_format)
    return Input(given.element)
