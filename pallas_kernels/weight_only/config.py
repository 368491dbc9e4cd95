"""Launch settings, and the tile that every operand layout is cut into."""

import dataclasses

TILE_OUTPUTS = 64  # one wgmma's rows: the weights are its left operand
TILE_INPUTS = 256  # one pipeline step
CHUNK_INPUTS = 64  # decoded at a time
MAX_ROWS = 64


@dataclasses.dataclass(frozen=True)
class Config:
    """How the work is spread. Settings that a shape cannot use are reduced to ones it can.

    Attributes:
      warpgroups: tiles of outputs in a block. They share one copy of the activations.
      stages: pipeline steps held in shared memory; at least 2.
      split: blocks that share the inputs of a tile. Their partial sums are added afterwards.
    """

    warpgroups: int = 1
    stages: int = 4
    split: int = 1
