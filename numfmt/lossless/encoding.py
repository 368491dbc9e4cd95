"""`compress`. It runs on the host, as the sizes of its results depend on the data."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.lossless import runs
from numfmt.lossless.array import Compressed
from numfmt.lossless.entropy import by_field, code_counts
from numfmt.lossless.layouts import UNUSED, lanes_and_runs, leaf_types, matrix_shape
from numfmt.lossless.runs import RUN
from numfmt.quant.platforms import likely_device

MOST_VALUES = 2**31 - 2
_AT_ONCE = 2**18
_NIBBLES = np.arange(0, 32, 4)


def compress(
    w: ArrayLike,
    layout: Literal["fixed", "tiered", "auto"] = "fixed",
    *,
    capacity: int | None = None,
) -> Compressed:
    """Store a bf16 array of any shape exactly, in fewer bits.

    Where a layout would not be smaller, a simpler one is used: `tiered`, then `fixed`, then `raw`.

    Args:
      w: the array. For `matmul`, give it as `[out, in]` and pass the result's `.T`.
      layout: `"fixed"` (12 bits), `"tiered"` (under 11), or `"auto"` for tiered on a CPU and
        fixed on an accelerator.
      capacity: the side list's length. By default it is rounded up to one of a few sizes.

    Returns:
      A `Compressed`, which `matmul` takes.

    Raises:
      TypeError: unless the array is bfloat16.

    Examples:
      >>> w = jax.random.normal(jax.random.key(0), (256, 512), jnp.bfloat16)
      >>> round(compress(w).bits_per_weight, 2)
      12.02
    """
    bits = _checked_bits(w, layout)
    if layout == "auto":
        # No accelerator has a kernel for `tiered`.
        layout = "tiered" if likely_device(w).platform == "cpu" else "fixed"
    form = outline(bits.view(jnp.bfloat16), layout, capacity)
    matrix = bits.reshape(matrix_shape(bits.shape))
    return jax.device_put(_filled(form, matrix), may_alias=form.layout != "raw")


def outline(w: np.ndarray, layout: str, capacity: int | None = None) -> Compressed:
    """What `compress` would give, with only shapes for its large leaves. It takes little memory."""
    rows, columns = matrix_shape(w.shape)
    raw: Any = np.int32(0), jax.ShapeDtypeStruct((rows, columns), np.uint16), *[None] * 5
    forms = [Compressed(*raw, "raw", w.shape, False)]  # type: ignore[call-arg]
    width = math.prod(lanes_and_runs(columns)) * RUN if w.size else math.inf
    if width > 2 * columns:  # padding alone would outweigh the saving
        return forms[0]
    exponents = by_field(*code_counts(w)).sum((0, 2))  # type: ignore[arg-type]
    base = int(np.convolve(exponents[1:255], np.ones(15, np.int64), "valid").argmax())
    by_rank = np.append(1 + np.argsort(-exponents[base + 1 : base + 16], kind="stable"), 0)
    for name in ["fixed", "tiered"][: 1 + (layout == "tiered")]:
        listed = steps = 0
        matrix = w.view(np.uint16).reshape(rows, columns)
        for band in _bands(matrix, base, by_rank if name == "tiered" else None):
            listed += int(np.count_nonzero(band.listed))
            steps += 0 if band.steps is None else int(band.steps.sum())
        if listed > rows * width // 8:
            break
        bucket = max(1, rows * int(width) // 8192)  # a 256th of a bit a weight
        lengths = dict.fromkeys(
            ["_positions", "_values"], _capacity(listed, w.size, name, capacity)
        )
        lengths["_stream"] = -(-(steps // 16 + 3) // bucket) * bucket
        leaves: dict[str, Any] = {"_lengths": None, "_stream": None}
        for leaf, (dtype, shape) in leaf_types(name, w.shape).items():  # type: ignore[arg-type]
            leaves[leaf] = jax.ShapeDtypeStruct(
                [lengths[leaf]] if leaf in lengths else shape, dtype
            )
        leaves["_base"] = np.int32(base)
        if name == "tiered":
            leaves["_codes"] = (by_rank.reshape(2, 8) << _NIBBLES).sum(1).astype(np.uint32)
        forms.append(Compressed(**leaves, layout=name, _shape=w.shape, _transposed=False))  # type: ignore[arg-type]
    return min(forms, key=lambda form: form.nbytes)


def _checked_bits(w: ArrayLike, layout: str) -> np.ndarray:
    if layout not in ("fixed", "tiered", "auto"):
        raise ValueError(f"unknown layout {layout!r}; use fixed, tiered or auto")
    if isinstance(w, jax.core.Tracer):
        raise TypeError("compress cannot run under jit, as its size depends on the data")
    if np.size(w) > MOST_VALUES:
        raise ValueError(f"compress takes up to {MOST_VALUES} values; split this {np.shape(w)}")
    array = np.asarray(w)
    if array.dtype != jnp.bfloat16:
        raise TypeError(f"lossless layouts hold bfloat16, not {array.dtype}; a cast would round it")
    return array.view(np.uint16)


class _Band(NamedTuple):
    """A few padded rows. `listed` marks the values that go to the side list.

    In the tiered layout, `steps` has the length of each run.
    """

    rows: slice
    bits: np.ndarray
    codes: np.ndarray
    listed: np.ndarray
    steps: np.ndarray | None


def _bands(matrix: np.ndarray, base: int, by_rank: np.ndarray | None) -> Iterator[_Band]:
    columns = matrix.shape[1]
    width = math.prod(lanes_and_runs(columns)) * RUN
    for start in range(0, len(matrix), count := max(_AT_ONCE // width, 16)):
        bits = np.pad(matrix[start : start + count], [(0, 0), (0, width - columns)])
        codes, steps = (bits >> 7).astype(np.uint8, order="C") - np.uint8(base), None
        codes *= codes <= 15
        kept = codes != 0
        if by_rank is not None:
            codes[:, columns:] = by_rank[0]
            widths = _prefix_code(by_rank)[0].take(codes.reshape(-1, RUN))
            totals = np.einsum("ij->i", widths)
            long = np.flatnonzero(totals > 64)  # the codes that overflow a run are listed
            kept.reshape(-1, RUN)[long] &= widths[long].cumsum(1) <= 64
            steps = np.minimum(totals, 64) // 2
        yield _Band(slice(start, start + count), bits, codes, ~kept & (bits << 1 != 0), steps)


def _filled(form: Compressed, matrix: np.ndarray) -> Compressed:
    if form.layout == "raw":
        return dataclasses.replace(form, _plain=matrix)  # type: ignore[arg-type]
    c: Any = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), form)
    table = np.asarray(form._codes) if form.layout == "tiered" else None
    by_rank = None if table is None else (table[:, None] >> _NIBBLES & 15).reshape(-1)
    columns, used, tiers = matrix.shape[1], 0, []
    for rows, bits, codes, listed, steps in _bands(matrix, int(form._base), by_rank):
        c._plain[:, rows] = _words((bits >> 8 & 0x80 | bits & 0x7F).astype(np.uint8) * ~listed)
        found = np.flatnonzero(listed[:, :columns])
        side = slice(used, used := used + len(found))
        c._positions[side], c._values[side] = found + rows.start * columns, bits[listed]
        if by_rank is None or steps is None:
            c._codes[:, rows] = _words(codes[:, ::2] | codes[:, 1::2] << 4)
        else:
            c._lengths[rows] = steps.reshape(len(codes), c._lengths.shape[1], -1).sum(2)
            tiers.append((*_windows(codes.reshape(-1, RUN), by_rank), steps))
    c._positions[used:] = UNUSED
    if table is not None:
        high, low, steps = map(np.concatenate, zip(*tiers, strict=True))
        tiers.clear()
        # Its length is fixed by the shape, so that tensors of one shape share a compilation.
        room = 2 * len(steps) + 3 + max(1, len(steps) * RUN // 8192)
        stream = _stream(high, low, steps.cumsum(dtype=np.uint32) - steps, room)
        c._stream[:], c._codes[:] = np.asarray(stream)[: len(c._stream)], table
    return dataclasses.replace(c, _base=form._base)


def _words(row_bytes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(row_bytes).view(np.uint32).T


def _capacity(needed: int, size: int, layout: str, given: int | None) -> int:
    if given is not None and given < max(needed, 1):
        raise ValueError(f"this tensor needs a capacity of at least {max(needed, 1)}, not {given}")
    if layout == "tiered":  # its streams differ in length anyway
        bucket = max(1, size // 16384)
        return given or -(-max(needed, 1) // bucket) * bucket
    least = max(1, size // 2048)  # most trained matrices need less
    return given or least << (max(needed - 1, 0) // least).bit_length()


def _prefix_code(by_rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The width and the bits of each exponent code."""
    escapes, last = np.divmod(np.argsort(by_rank), 3)
    return (2 * escapes + 2).astype(np.uint8), ((4**escapes - 1) * 4 + last).astype(np.uint64)


def _windows(codes: np.ndarray, by_rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The high and low words of each run's bits, filled up with ones."""
    widths, patterns = _prefix_code(by_rank)
    ends = widths[codes].cumsum(1, dtype=np.uint8)
    fits = ends <= 64
    placed = (patterns[codes] << (64 - ends)).sum(1, where=fits)
    windows = placed | ~np.uint64(0) >> ends.max(1, where=fits, initial=0).astype(np.uint64)
    return (windows >> np.uint64(32)).astype(np.uint32), windows.astype(np.uint32)


@functools.partial(jax.jit, static_argnums=3)
def _stream(high: Any, low: Any, starts: Any, words: int) -> jax.Array:
    return runs.stream(high, low, starts, words)
