"""Read the collectives in a compiled program."""

import math
import re
from typing import NamedTuple

_LINE = re.compile(
    r"= (.+?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)
_ARRAY = re.compile(r"([a-z]+)(\d*)\w*\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    dtype: str
    bits: int  # of one element
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)


def collectives(text):
    """List each array that a collective gives."""
    found = []
    for types, kind, is_start in _LINE.findall(text):
        arrays = _ARRAY.findall(types)
        if is_start and kind == "all-gather":  # Its type lists the operands, then the results.
            arrays = arrays[len(arrays) // 2 :]
        for letters, bits, shape in arrays:
            lengths = tuple(int(length) for length in shape.split(",") if length)
            found.append(Collective(kind, letters + bits, int(bits or 8), lengths))
    return found


def moved(text):
    """List the results of all collectives but sums."""
    return [each for each in collectives(text) if each.kind not in ("all-reduce", "reduce-scatter")]


def moved_bits(text):
    return sum(each.size * each.bits for each in moved(text))
