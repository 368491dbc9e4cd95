"""Products with quantized weights."""

from numfmt.ops.choice import Choice
from numfmt.ops.prepared import Prepared, prepare
from numfmt.ops.product import choose_implementation, matmul
from numfmt.ops.transforming.lora import init_lora, with_lora
from numfmt.ops.transforming.serving import Transformed, transform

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
