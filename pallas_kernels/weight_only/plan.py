"""Launch settings fitted to the operands and to the GPU's shared memory."""

import itertools
import math
from typing import NamedTuple

from pallas_kernels import architectures
from pallas_kernels.weight_only.config import BLOCK_ROWS, TILE_INPUTS, TILE_OUTPUTS, Config
from pallas_kernels.weight_only.layout import Layout
from pallas_kernels.weight_only.lossless_layout import LosslessLayout

AnyLayout = Layout | LosslessLayout
STORED_ROWS = 64  # written out at a time
COPIED_WORDS = 128  # `cp.async` copies a whole number of words for each thread
_RESERVED_BYTES = 3 * 1024  # for barriers, the table and alignment


class Plan(NamedTuple):
    rows: int  # in a block
    warpgroups: int
    tiles: int
    stages: int
    split: int
    steps: int  # in each part of the split but the last
    words: int  # of a tile in shared memory
    tma: bool

    @property
    def groups(self) -> int:
        """Of 64 outputs, in a block."""
        return self.warpgroups * self.tiles


def steps_in_a_part(steps: int, config: Config) -> int:
    """Count the steps whose products share one accumulator."""
    return -(-steps // config.split)


def fitted(
    config: Config, layout: AnyLayout, rows: int, steps: int, groups: int, architecture: int
) -> Plan:
    if not config.mma and architecture != architectures.HOPPER:
        raise ValueError(f"sm_{architecture} has no wgmma; pass Config(mma=True)")
    part_steps = steps_in_a_part(steps, config)
    split = -(-steps // part_steps)
    warpgroups = 1 if config.mma else math.gcd(config.warpgroups, groups)
    tiles = math.gcd(config.tiles, groups // warpgroups)
    words = layout.tile_words + -layout.tile_words % (COPIED_WORDS if config.mma else 1)
    tile_bytes = 4 * words

    def stages_that_fit(height: int, warpgroups: int, tiles: int) -> int:
        staged = warpgroups * min(height, STORED_ROWS) * TILE_OUTPUTS * (2 if split == 1 else 4)
        room = architectures.shared_bytes(architecture) - _RESERVED_BYTES - staged
        return room // (tile_bytes * warpgroups * tiles + 2 * height * TILE_INPUTS)

    def fits(height: int, warpgroups: int, tiles: int) -> bool:
        most_sums = 128 if config.mma else 256  # an mma holds the activations in registers too
        return stages_that_fit(height, warpgroups, tiles) >= 2 and tiles * height <= most_sums

    def copied_bytes(shape: tuple[int, int]) -> float:
        height, tiles = shape
        return -(-rows // height) * (tile_bytes + 2 * height * TILE_INPUTS / tiles)

    height = -(-rows // 8) * 8 if rows <= STORED_ROWS else BLOCK_ROWS
    if config.mma:
        shapes = itertools.product(range(8, STORED_ROWS + 1, 8), {1, math.gcd(2, tiles), tiles})
        height, tiles = min((s for s in shapes if fits(s[0], 1, s[1])), key=copied_bytes)
    while not fits(height, warpgroups, tiles):
        warpgroups, tiles = (warpgroups, tiles // 2) if tiles > 1 else (warpgroups // 2, 1)
    stages = max(2, min(config.stages, part_steps, stages_that_fit(height, warpgroups, tiles)))
    tma = architectures.has_tma(architecture)
    return Plan(height, warpgroups, tiles, stages, split, part_steps, words, tma)
