"""The order in which a block's matrices are calibrated, and which share a pass over the batches."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from numfmt.calibration.network import Block

HESSIAN_COPIES = 3  # the total, a batch's, and their sum


class Span(NamedTuple):
    """Matrices `start` to `stop` of the stack of one group."""

    group: int
    start: int
    stop: int


def hessian_bytes(width: int) -> int:
    return 4 * HESSIAN_COPIES * width**2


def in_turn(block: Block, numbers: Collection[int], room: float) -> list[list[Span]]:
    """Gives each group a pass of its own, in the order in which the block runs them.

    The groups in a scan take turns at each of its steps. A stack that does not fit takes several.
    """
    passes: list[list[Span]] = []
    chosen = [number for number in range(len(block.groups)) if number in numbers]
    for scan, together in itertools.groupby(chosen, lambda number: block.groups[number].scan):
        steps = 1 if scan is None else scan[1]
        for step, number in itertools.product(range(steps), together):
            each = block.groups[number].shape(block.tensors)[0] // steps
            passes += _packed(block, [Span(number, step * each, (step + 1) * each)], room)
    return passes


def together(
    block: Block, numbers: Collection[int], room: float, pooled: Collection[int] = ()
) -> list[list[Span]]:
    """Gives as few passes as fit. The stack of a `pooled` group counts as one matrix."""
    spans = [
        Span(number, 0, 1 if number in pooled else group.shape(block.tensors)[0])
        for number, group in enumerate(block.groups)
        if number in numbers
    ]
    return [*_packed(block, spans, room)]


def _packed(block: Block, spans: Sequence[Span], room: float) -> Iterator[list[Span]]:
    """A matrix that alone needs more than `room` still gets a pass."""
    packed: list[Span] = []
    left = room
    for number, start, end in spans:
        size = hessian_bytes(block.groups[number].shape(block.tensors)[2])
        while start < end:
            if packed and left < size:
                yield packed
                packed, left = [], room
            stop = int(min(end, start + max(left // size, 1)))
            packed.append(Span(number, start, stop))
            left -= size * (stop - start)
            start = stop
    if packed:
        yield packed
