"""`compress`. It runs on the host, as the sizes of its results depend on the data."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.lossless.array import UNUSED, Compressed, lanes_and_runs, matrix_shape
from numfmt.lossless.entropy import by_field, code_counts
from numfmt.quant.platforms import likely_device
from pallas_kernels.lossless import runs
from pallas_kernels.lossless.runs import RUN

_FAST_MEMORY = "A100", "H100", "H200", "H800", "B200"
MOST_VALUES = 2**31 - 2
_RUNS_AT_ONCE = 2**14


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
      layout: `"fixed"` (12 bits), `"tiered"` (under 11), or `"auto"` for fixed where memory is
        fast and tiered elsewhere.
      capacity: the side list's length. By default it is rounded up to one of a few sizes.

    Examples:
      >>> w = jax.random.normal(jax.random.key(0), (256, 512), jnp.bfloat16)
      >>> round(compress(w).bits_per_weight, 2)
      12.02
    """
    bits = _checked_bits(w, layout)
    if layout == "auto":
        fast = any(name in likely_device(w).device_kind for name in _FAST_MEMORY)
        layout = "fixed" if fast else "tiered"
    matrix = bits.reshape(matrix_shape(bits.shape))
    raw: Any = np.int32(0), matrix, *[None] * 5, "raw", bits.shape
    forms = [Compressed(*raw)]
    if bits.size:
        forms += _coded(matrix, bits.shape, layout, capacity)
    return jax.device_put(min(forms, key=lambda form: form.nbytes), may_alias=False)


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


def _coded(matrix: np.ndarray, shape: tuple, layout: str, capacity: int | None) -> list[Compressed]:
    rows, columns = matrix.shape
    lanes, lane_runs = lanes_and_runs(columns)
    if lanes * lane_runs * RUN > 2 * columns:  # padding alone would outweigh the saving
        return []
    counts, fmt = code_counts(matrix.view(jnp.bfloat16))
    exponents = by_field(counts, fmt).sum((0, 2))  # type: ignore[arg-type]
    base = int(np.convolve(exponents[1:255], np.ones(15, np.int64), "valid").argmax())
    matrix = np.pad(matrix, [(0, 0), (0, lanes * lane_runs * RUN - columns)])
    codes = (matrix >> 7).astype(np.uint8) - np.uint8(base)
    codes[codes > 15] = 0

    def form(name: Any, codes: np.ndarray, *exponent_leaves: Any) -> Compressed | None:
        listed = (codes == 0) & (matrix & 0x7FFF != 0)
        if np.count_nonzero(listed) > listed.size // 8:
            return None
        plain = np.where(listed, 0, matrix >> 8 & 0x80 | matrix & 0x7F).astype(np.uint8)
        positions = np.flatnonzero(listed[:, :columns]).astype(np.int32)
        spare = 0, _capacity(len(positions), rows * columns, name, capacity) - len(positions)
        side = np.pad(positions, spare, constant_values=UNUSED), np.pad(matrix[listed], spare)
        leaves: Any = np.int32(base), _words(plain), *exponent_leaves, *side
        return Compressed(*leaves, name, shape)  # type: ignore[call-arg]

    forms = [form("fixed", codes, _words(codes[:, ::2] | codes[:, 1::2] << 4), None, None)]
    if layout == "tiered" and forms[0] is not None:
        by_rank = np.append(1 + np.argsort(-exponents[base + 1 : base + 16], kind="stable"), 0)
        codes[:, columns:] = by_rank[0]
        forms.append(form("tiered", codes, *_tiers(codes, by_rank, lanes)))
    return [each for each in forms if each is not None]


def _words(row_bytes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.ascontiguousarray(row_bytes).view(np.uint32).T)


def _capacity(needed: int, size: int, layout: str, given: int | None) -> int:
    if given is not None and given < max(needed, 1):
        raise ValueError(f"this tensor needs a capacity of at least {max(needed, 1)}, not {given}")
    if layout == "tiered":  # its streams differ in length anyway
        bucket = max(1, size // 16384)
        return given or -(-max(needed, 1) // bucket) * bucket
    least = max(1, size // 2048)  # most trained matrices need less
    return given or least << (max(needed - 1, 0) // least).bit_length()


def _tiers(codes: np.ndarray, by_rank: np.ndarray, lanes: int) -> tuple[Any, Any, Any]:
    """The table, lengths and stream. Zeroes in place those codes that overflow their run."""
    escapes, last = np.divmod(np.argsort(by_rank), 3)
    widths, patterns = (
        (2 * escapes + 2).astype(np.uint8),
        ((4**escapes - 1) * 4 + last).astype(np.uint64),
    )
    all_runs = codes.reshape(-1, RUN)
    windows, steps = np.empty(len(all_runs), np.uint64), np.empty(len(all_runs), np.uint32)
    for start in range(0, len(all_runs), _RUNS_AT_ONCE):
        part = slice(start, start + _RUNS_AT_ONCE)
        ends = widths[all_runs[part]].cumsum(1, dtype=np.uint8)
        fits = ends <= 64
        placed = (patterns[all_runs[part]] << (64 - ends)).sum(1, where=fits)
        used = ends.max(1, where=fits, initial=0)
        windows[part] = placed | ~np.uint64(0) >> used.astype(np.uint64)
        steps[part] = np.minimum(ends[:, -1], 64) // 2
        all_runs[part] *= fits

    bucket = max(1, codes.size // 8192)  # a 256th of a bit a weight
    words = -(-(int(steps.sum()) // 16 + 3) // bucket) * bucket
    halves = (windows >> np.uint64(32)).astype(np.uint32), windows.astype(np.uint32)
    # Its length is fixed by the shape, so that tensors of one shape share a compilation.
    stream = _stream(*halves, steps.cumsum(dtype=np.uint32) - steps, 2 * len(steps) + 3 + bucket)
    table = (by_rank.reshape(2, 8) << np.arange(0, 32, 4)).sum(1).astype(np.uint32)
    lengths = steps.reshape(len(codes), lanes, -1).sum(2).astype(np.uint16)
    return table, lengths, np.asarray(stream)[:words]


@functools.partial(jax.jit, static_argnums=3)
def _stream(high: Any, low: Any, starts: Any, words: int) -> jax.Array:
    return runs.stream(high, low, starts, words)
