"""Arithmetic as other hardware does it: correctly rounded operations, and tensor cores' sums."""

from typing import TYPE_CHECKING

from numfmt import lazy
from numfmt.emulation.accumulators import Accumulator
from numfmt.emulation.arithmetic import Arithmetic
from numfmt.emulation.product import matmul

# `profile` lives with the other transforms, which are built on this package.
if TYPE_CHECKING:
    from numfmt.transforms.line_profiling import LineProfile, profile
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = ["Accumulator", "Arithmetic", "LineProfile", "matmul", "profile"]
