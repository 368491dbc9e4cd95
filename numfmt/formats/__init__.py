"""Element formats as data, and functions that encode, decode, round and pack them."""

from numfmt.formats.decoding import decode
from numfmt.formats.encoding import encode, round_to
from numfmt.formats.packing import pack, unpack
from numfmt.formats.registry import get_format
from numfmt.formats.types import (
    FixedFormat,
    FloatFormat,
    Format,
    IntFormat,
    PositFormat,
    TableFormat,
)
from numfmt.formats.widths import round_to_bits

__all__ = [
    "FixedFormat",
    "FloatFormat",
    "Format",
    "IntFormat",
    "PositFormat",
    "TableFormat",
    "decode",
    "encode",
    "get_format",
    "pack",
    "round_to",
    "round_to_bits",
    "unpack",
]
