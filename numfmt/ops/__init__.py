"""Products with quantized weights."""

import importlib
from typing import TYPE_CHECKING

from numfmt.ops.choice import Choice
from numfmt.ops.prepared import Prepared, prepare
from numfmt.ops.product import choose_implementation, matmul

if TYPE_CHECKING:
    from numfmt.transforms import Transformed, init_lora, transform, with_lora

__all__ = [
    "Choice",
    "Prepared",
    "Transformed",
    "choose_implementation",
    "init_lora",
    "matmul",
    "prepare",
    "transform",
    "with_lora",
]


def __getattr__(name: str) -> object:
    """Find the names that the manual lists here, though `numfmt.transforms` defines them."""
    if name in __all__:
        return getattr(importlib.import_module("numfmt.transforms"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
