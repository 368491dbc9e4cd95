"""Launch settings, and the tile that every operand layout is cut into."""

import dataclasses

TILE_OUTPUTS = 64  # one wgmma's rows: the weights are its left operand
TILE_INPUTS = 256  # one pipeline step
CHUNK_INPUTS = 64  # decoded at a time
CHUNKS = TILE_INPUTS // CHUNK_INPUTS
BLOCK_ROWS = 128  # of activations, at most; more rows take more blocks of threads


@dataclasses.dataclass(frozen=True)
class Config:
    """How the work is spread. Settings that a shape cannot use are reduced to ones it can.

    Only `split` and `mma` change the order of a sum, and so the result's last bits.

    Attributes:
      warpgroups: in a block. They share one copy of the activations. With `mma` there is one.
      stages: pipeline steps held in shared memory; at least 2.
      split: blocks that share the inputs of a tile. Their partial sums are added afterwards.
      tiles: groups of 64 outputs that each warpgroup sums in its registers.
      lookup: whether the weight should be laid out for the table decoder.
      mma: the body that runs on any GPU from Ampere on, rather than Hopper's own.
    """

    warpgroups: int = 1
    stages: int = 4
    split: int = 1
    tiles: int = 1
    lookup: bool = False
    mma: bool = False
