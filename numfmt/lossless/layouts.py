"""The types and shapes of the leaves in each lossless layout. Files hold these, so they stay."""

import math
from typing import Literal

import numpy as np

from numfmt.lossless.runs import RUN

Layout = Literal["fixed", "tiered", "raw"]
LeafTypes = dict[str, tuple[str, tuple[int, ...]]]
UNUSED = np.iinfo(np.int32).max  # the position of a side list's padding
GROWABLE = "_stream", "_positions", "_values"  # the leaves whose length depends on the values


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the rows and columns of a tensor whose last axis is taken as its columns."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def lanes_and_runs(columns: int) -> tuple[int, int]:
    """Count a row's lanes, and the runs in each. Lanes are long, so that their index is small."""
    runs = -(-columns // RUN)
    divisors = (count for count in range(96, 31, -1) if runs % count == 0)
    each = runs if runs <= 96 else next(divisors, 64)
    return -(-runs // each), each


def leaf_types(layout: Layout, shape: tuple[int, ...]) -> LeafTypes:
    """Return the dtype and the shape of each leaf, with -1 for a length that may vary."""
    rows, columns = matrix_shape(shape)
    types: LeafTypes = {"_base": ("<i4", ())}
    if layout == "raw":
        types["_plain"] = "<u2", (rows, columns)
        return types
    lanes, lane_runs = lanes_and_runs(columns)
    width = lanes * lane_runs * RUN
    types["_plain"] = "<u4", (width // 4, rows)
    if layout == "tiered":
        types["_codes"] = "<u4", (2,)
        types["_lengths"] = "<u2", (rows, lanes)
        types["_stream"] = "<u4", (-1,)
    else:
        types["_codes"] = "<u4", (width // 8, rows)
    types["_positions"] = "<i4", (-1,)
    types["_values"] = "<u2", (-1,)
    return types
