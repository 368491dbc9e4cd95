"""Launch settings."""

import dataclasses

TILE = 128  # every FP8 operand is padded to this; also a pipeline step, and a block of scales


@dataclasses.dataclass(frozen=True)
class Config:
    """How the work is spread. Settings that a shape cannot use are reduced to ones it can.

    Attributes:
      wide: whether a block of threads covers 256 by 128 outputs rather than 128 by 128.
      band: tiles along M that are launched together, so that they share operands in the L2 cache.
    """

    wide: bool = True
    band: int = 8
