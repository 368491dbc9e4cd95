"""Products with quantized weights."""

from numfmt.ops.choice import Choice
from numfmt.ops.prepared import Prepared, prepare
from numfmt.ops.product import choose_implementation, matmul

__all__ = ["Choice", "Prepared", "choose_implementation", "matmul", "prepare"]
