"""What each of the first bytes of a layout's buffers holds."""

import math

import numpy as np

from numfmt.checkpoints.layouts.layout import Layout
from numfmt.checkpoints.layouts.packing import Places, Shape

_MOST_BYTES = 48


def first_bytes(layout: Layout, shape: tuple[int, ...]) -> dict[str, list[list[str]]]:
    """By role, a label for each byte, or one for each of its nibbles, the lowest first.

    `w0,3` is the weight at row 0 and column 3; `s` and `z` are a block's scale and zero point.
    """
    size: Shape = (shape[0], shape[1]) if layout.axis == -1 else (shape[1], shape[0])
    types = layout.buffer_types(size)
    shown = {role: 8 for role in ("codes", "scale", "zero_point") if role in types}
    if layout.inline:
        assert isinstance(layout.scheme.block, int)
        group = layout.buffer_types((1, layout.together * layout.scheme.block))["codes"][1][1]
        shown["codes"] = min(group + 2, _MOST_BYTES)
    labels: dict[str, list[list[str]]] = {
        role: [[] for _ in range(min(count, types[role][0] * math.prod(types[role][1])))]
        for role, count in shown.items()
    }

    def mark(role: str, letter: str, places: Places, bits: int) -> None:
        limit = len(labels[role]) * 8 // bits
        rows, columns = (np.flatnonzero(each < limit) for each in places)
        found = sorted((places.rows[n] + places.columns[k], n, k) for n in rows for k in columns)
        for field, n, k in (each for each in found if each[0] < limit):
            for byte in range(field * bits // 8, -(-(field + 1) * bits // 8)):
                labels[role][byte].append(
                    f"{letter}{n},{k}" if layout.axis == -1 else f"{letter}{k},{n}"
                )

    mark("codes", "w", layout.code_places(size), layout.bits)
    scale_bits = 8 if layout.nested else layout.scale_format.bits
    mark("codes" if layout.inline else "scale", "s", layout.scale_places(size), scale_bits)
    if "zero_point" in labels:
        mark("zero_point", "z", layout.zero_places(size), layout.bits)
    return labels
