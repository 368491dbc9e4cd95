"""Element formats as data, and functions that encode, decode, round and pack them."""

from numfmt.formats.decoding import decode
from numfmt.formats.encoding import encode, round_to
from numfmt.formats.packing import pack, unpack
from numfmt.formats.registry import get_format
from numfmt.formats.types import FloatFormat, Format, IntFormat, TableFormat

__all__ = [
    "FloatFormat",
    "Format",
    "IntFormat",
    "TableFormat",
    "decode",
    "encode",
    "get_format",
    "pack",
    "round_to",
    "unpack",
]
