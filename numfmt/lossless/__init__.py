"""bf16 in fewer bits, exactly."""

from numfmt.lossless.array import Compressed, decompress, stack
from numfmt.lossless.encoding import compress
from numfmt.lossless.entropy import Entropy, entropy, exponent_entropy

__all__ = [
    "Compressed",
    "Entropy",
    "compress",
    "decompress",
    "entropy",
    "exponent_entropy",
    "stack",
]
