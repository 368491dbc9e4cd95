"""The layouts that some buffers' sizes allow, built up one decision at a time."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from numfmt.checkpoints.layouts.buffers import buffer_bytes, group_order, state_entry
from numfmt.checkpoints.layouts.layout import Layout
from numfmt.checkpoints.layouts.packing import Packing, Shape
from numfmt.formats import IntFormat, get_format
from numfmt.quant import Scheme, get_scheme
from numfmt.quant.scheme import Block

Raw = Mapping[str, np.ndarray]
_ELEMENTS = {4: ("e2m1", "uint4", "int4", "nf4"), 8: ("e4m3", "e5m2", "int8", "uint8")}
_SCALES = "e4m3", "e8m0", "bf16", "fp16", "fp32"
_BLOCKS = 8, 16, 32, 64, 128, 256, 512, 1024
_TILES = (16, 16), (32, 32), (64, 64), (128, 128)
_TOGETHER = 1, 2, 4, 8


class Candidate(NamedTuple):
    """`buffers` gives the name of the buffer in each role."""

    layout: Layout
    buffers: Mapping[str, str]

    def refined(self, buffers: Mapping[str, str], scheme: Any = (), **fields: Any) -> "Candidate":
        changed = get_scheme(self.layout.scheme, **dict(scheme))
        layout = dataclasses.replace(self.layout, scheme=changed, **fields)
        return Candidate(layout, {**self.buffers, **buffers})


def codes(raw: Raw, shape: Shape, axis: int) -> Iterator[Candidate]:
    """Scales are decided here only if they lie among the codes, and so move them."""
    for bits, elements in _ELEMENTS.items():
        for layout in _code_layouts(bits, shape, axis):
            size = buffer_bytes(layout, shape)["codes"]
            for name in (name for name in raw if raw[name].size == size):
                for element in elements:
                    yield Candidate(layout, {"codes": name}).refined({}, {"element": element})


def _code_layouts(bits: int, shape: Shape, axis: int) -> Iterator[Layout]:
    scheme = Scheme(get_format(_ELEMENTS[bits][0]))
    for packing in _packings(bits, {*_BLOCKS[:6], shape[1]}, shape[1]):
        yield Layout(scheme, packing, axis=axis)
        if packing.along == "outputs" or packing.transposed:
            continue
        options = itertools.product(_BLOCKS[:6], _TOGETHER, ("e4m3", "bf16", "fp32"))
        for block, together, fmt in options:
            inline = get_scheme(scheme, block=block, scale_format=fmt)
            spans = packing.kind != "halves" or packing.span in (block, block * together)
            if shape[1] % (block * together) == 0 and spans:
                yield Layout(inline, packing, scales="before", together=together, axis=axis)
                yield Layout(inline, packing, scales="after", together=together, axis=axis)


def _packings(bits: int, spans: Any = (), inputs: int = 0) -> Iterator[Packing]:
    kinds: Any = ("bytes", "words", "interleaved") if bits == 4 else ("bytes", "words")
    axes: Any = "inputs", "outputs"
    for transposed, high_first in itertools.product((False, True), repeat=2):
        order: Any = {"transposed": transposed, "high_first": high_first}
        for kind, along in itertools.product(kinds, axes):
            if bits == 4 or kind == "words" or (along, high_first) == ("inputs", False):
                yield Packing(kind, along=along, **order)
        for span in sorted(spans) if bits == 4 else ():
            if span > 2 and span % 2 == inputs % span == 0:
                yield Packing("halves", span=span, **order)


def scales(start: Candidate, raw: Raw, shape: Shape) -> Iterator[Candidate]:
    if start.layout.inline:
        for fmt in _SCALES:
            if get_format(fmt).bits == start.layout.scale_format.bits:
                yield start.refined({}, {"scale_format": fmt})
        return
    blocks: list[Block] = [block for block in _BLOCKS if block < shape[1]]
    blocks += ["channel", "tensor", *(tile for tile in _TILES if tile[0] < max(shape))]
    placements = "separate", "transposed", "swizzled"
    for block, fmt, placement in itertools.product(blocks, _SCALES, placements):
        plain = start.refined({}, {"block": block, "scale_format": fmt}, scales=placement)
        options = [plain]
        if (fmt, placement) == ("fp32", "separate"):
            options += [plain.refined({"state": name}, nested=True) for name in _states(raw)]
        for option in options:
            for candidate in _filled(option, raw, shape):
                yield candidate
                yield from _grouped(candidate, raw, shape)


def zero_points(start: Candidate, raw: Raw, shape: Shape) -> Iterator[Candidate]:
    yield start
    if isinstance(start.layout.scheme.element, IntFormat):
        for packing, offset in itertools.product(_packings(start.layout.bits), (0, 1)):
            fields = {"zero_points": packing, "zero_offset": offset}
            yield from _filled(start.refined({}, {"symmetric": False}, **fields), raw, shape)


def tensor_scales(start: Candidate, raw: Raw, shape: Shape) -> Iterator[Candidate]:
    yield start
    if start.layout.scale_format.max <= 2**17:  # as `Scheme` allows
        for divides in False, True:
            yield from _filled(start.refined({}, {"two_level": True}, divides=divides), raw, shape)


def _filled(start: Candidate, raw: Raw, shape: Shape) -> Iterator[Candidate]:
    """With each choice of unused buffers whose sizes suit the roles that are still open."""
    sizes = {r: n for r, n in buffer_bytes(start.layout, shape).items() if r not in start.buffers}
    unused = [name for name in raw if name not in start.buffers.values()]
    fitting = ([name for name in unused if raw[name].size == size] for size in sizes.values())
    for names in itertools.product(*fitting):
        if len(set(names)) == len(names):
            yield Candidate(start.layout, {**start.buffers, **dict(zip(sizes, names, strict=True))})


def _grouped(start: Candidate, raw: Raw, shape: Shape) -> Iterator[Candidate]:
    for name, buffer in raw.items():
        if buffer.size == 4 * shape[1] and name not in start.buffers.values():
            with contextlib.suppress(ValueError):
                group_order(start.layout, buffer, shape)
                yield start.refined({"groups": name})


def _states(raw: Raw) -> Iterator[str]:
    for name, buffer in raw.items():
        with contextlib.suppress(ValueError):
            if buffer.size < 4096 and isinstance(state_entry(buffer, "nested_offset"), float):
                yield name
