"""Products with quantized weights, and attention on quantized keys and values."""

from typing import TYPE_CHECKING

from numfmt import lazy
from numfmt.ops.attention import dot_product_attention
from numfmt.ops.choice import Choice
from numfmt.ops.prepared import Prepared, prepare
from numfmt.ops.product import choose_implementation, matmul

# The manual lists these here, though they are built on this package.
if TYPE_CHECKING:
    from numfmt.transforms import Transformed, init_lora, transform, with_lora
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = [
    "Choice",
    "Prepared",
    "Transformed",
    "choose_implementation",
    "dot_product_attention",
    "init_lora",
    "matmul",
    "prepare",
    "transform",
    "with_lora",
]
