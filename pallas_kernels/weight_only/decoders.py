"""From a tile in shared memory to the tensor cores' left operand, for each layout.

Every weight comes out exact, with three exceptions. An INT4 weight is rounded to bf16. So are an
NF4 entry, its scale and their product. The MXFP4 scale bytes 0 and 255 read as zero and infinity.
"""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from pallas_kernels.threads import THREADS
from pallas_kernels.weight_only.config import CHUNK_INPUTS, TILE_OUTPUTS
from pallas_kernels.weight_only.fragments import Plain, Ptx, Term, load_by_row, load_by_thread
from pallas_kernels.weight_only.layout import NF4_ENTRIES, PLANE_WORDS, Layout

_BOTH = 0x1_0001  # times a half word, puts it in both halves
_BF16_128 = 0x4300  # its last place is 1, so `n | _BF16_128` is 128 + n
_BF16_2_TO_120, _BF16_2_TO_126 = 0x7B80, 0x7E80


def _bf16_of_codes(count: int, dtype: Any) -> np.ndarray:
    return np.arange(count, dtype=np.uint8).view(dtype).astype(ml_dtypes.bfloat16)


def _byte_tables(eight: np.ndarray) -> list[list[int]]:
    """The low bytes of eight bf16 in two registers, and the high bytes in two more."""
    return np.ascontiguousarray(eight.view(np.uint8).reshape(8, 2).T).view(np.uint32).tolist()


_E2M1_TABLES = _byte_tables(_bf16_of_codes(8, ml_dtypes.float4_e2m1fn))
# Bytes of the second half are complemented where their high bit is set; see `_nf4_by_table`.
_NF4_BYTES = NF4_ENTRIES.view(np.int8).reshape(2, 16)
_NF4_TABLES = [_byte_tables(_NF4_BYTES[0]), _byte_tables(_NF4_BYTES[1] ^ _NF4_BYTES[1] >> 7)]
# Mosaic has no constant memory, so a kernel copies this to shared memory.
_E4M3_TABLE = _bf16_of_codes(256, ml_dtypes.float8_e4m3fn).view(np.uint16).astype(np.uint32)


def table_of(layout: Any) -> jax.Array | None:
    """What the decoder looks up in shared memory."""
    if layout.kind == "nf4":
        return jnp.resize(jnp.array(_NF4_TABLES, jnp.uint32), (THREADS,))
    looks_up = isinstance(layout, Layout) and layout.lookup and layout.kind != "mxfp4"
    return jnp.asarray(_E4M3_TABLE) if looks_up else None


def decode(
    layout: Layout, tile: Any, chunk: int, table: Any, mma: bool, interpret: bool
) -> jax.Array:
    """One chunk of a tile, as bf16 `[64, 64]`, short of `layout.factor`.

    With `mma`, only Ampere's instructions are used, and E4M3's NaN reads as 480.
    """
    ops = Plain if interpret else Ptx
    starts = ((chunk * layout.planes + plane) * PLANE_WORDS for plane in range(layout.planes))
    planes = (load_by_thread(tile, start) for start in starts)
    values = [value for words in planes for value in _elements(layout, words, table, mma, ops)]
    return ops.assemble(values, _terms(layout, tile, chunk, table, ops))


def _elements(layout: Layout, words: jax.Array, table: Any, mma: bool, ops: Any) -> list[jax.Array]:
    if layout.kind == "nf4":
        return _nf4_by_table(words, table, ops)
    if layout.kind == "int4":
        return [_field(words >> shift, 0xF, _BF16_128) for shift in (0, 4, 8, 12)]
    if layout.kind == "int8":  # the low seven bits plus 128, less 128 or 256 by the sign
        return [
            ops.pairwise("sub", _field(x, 0x7F, _BF16_128), _field(x, 0x80, _BF16_128))
            for x in (words, words >> 8)
        ]
    if layout.kind == "fp8" and layout.lookup:
        found = [ops.look_up(table, words >> shift & 0xFF) for shift in (0, 8, 16, 24)]
        return [ops.permute(low, high, 0x5410) for low, high in (found[:2], found[2:])]
    if layout.kind == "fp8" and mma:  # with its sign extended, a byte shifts into a bf16's fields
        tiny = [_field(ops.permute(words, 0, order) << 4, 0x87F0) for order in (0x9180, 0xB3A2)]
        return [ops.pairwise("mul", pair, _BF16_2_TO_120 * _BOTH) for pair in tiny]
    if layout.kind == "fp8":
        return [ops.widen_e4m3(words, half) for half in (0, 1)]
    if layout.lookup:
        return _e2m1_by_table(words, ops)
    tiny = [_field(words << shift, 0x81C0) for shift in (0, 3, 6)]
    tiny.append(
        _field(words << 1, 0x8000) | _field(words >> 5, 0x0100) | _field(words >> 4, 0x00C0)
    )
    if layout.has_shifted_scales:
        return tiny
    return [ops.pairwise("mul", pair, _BF16_2_TO_126 * _BOTH) for pair in tiny]


def _e2m1_by_table(words: jax.Array, ops: Any) -> list[jax.Array]:
    magnitudes, pairs = _field(words, 0x7777), []
    for selectors, signs in (magnitudes, words), (magnitudes >> 16, words << 4):
        low, high = (ops.permute(*table, selectors) for table in _E2M1_TABLES)
        high |= _field(signs, 0x8080)
        pairs += [ops.permute(low, high, order) for order in (0x5140, 0x7362)]
    return pairs


def _nf4_by_table(words: jax.Array, table: Any, ops: Any) -> list[jax.Array]:
    """A permutation reads eight entries, so each half of the table is read, and the two joined.

    The half that a code is not in gives copies of a high bit: zeros, or what undoes a complement.
    """
    # One word of each two must be in a register, and ptxas would move a constant there each time.
    loaded = [ops.look_up(table, words >> 31 >> 1 | 2 * index) for index in range(4)]
    tables = [(loaded[i], _NF4_TABLES[i // 2][i % 2][1]) for i in range(4)]
    flipped, pairs = words ^ np.uint32(0x8888 * _BOTH), []
    for first, second in (words, flipped), (words >> 16, flipped >> 16):
        low, high = (
            ops.permute(*tables[i], first) ^ ops.permute(*tables[i + 2], second) for i in (0, 1)
        )
        pairs += [ops.permute(low, high, order) for order in (0x5140, 0x7362)]
    return pairs


def _terms(layout: Layout, tile: Any, chunk: int, table: Any, ops: Any) -> list[Term]:
    if layout.group is None:
        return []
    groups = [(chunk * CHUNK_INPUTS + 16 * block) // layout.group for block in range(4)]

    def load(word: int) -> jax.Array:
        return load_by_row(tile, layout.code_words + word * TILE_OUTPUTS)

    if layout.kind == "nf4":
        return [Term("mul", [(_to_bf16(load(chunk), jnp.float32), 0)] * 4)]
    if layout.kind == "int4":
        scales = words = {group: load(group) for group in dict.fromkeys(groups)}
        if layout.float16_scales:
            scales = {
                g: _to_bf16(word.astype(jnp.uint16), jnp.float16) for g, word in words.items()
            }
        zeros = Term("sub", [(words[group], 1) for group in groups])
        return [zeros, Term("mul", [(scales[group], 0) for group in groups])]

    four = load(groups[0] // 4)
    if table is not None:
        return [Term("mul", [(ops.look_up(table, four >> 8 * i & 0xFF), 0) for i in range(4)])]
    if layout.has_shifted_scales:
        even_odd = [_field(x, 0x0FF0, 0x7000) for x in (four << 4, four >> 4)]
    else:
        even_odd = [_field(x, 0x7F80) for x in (four << 7, four >> 1)]
    return [Term("mul", [(even_odd[group % 2], group % 4 // 2) for group in groups])]


def _field(words: jax.Array, mask: int, fixed: int = 0) -> jax.Array:
    masked = words & np.uint32(mask * _BOTH)
    return masked | np.uint32(fixed * _BOTH) if fixed else masked


def _to_bf16(bits: jax.Array, dtype: Any) -> jax.Array:
    scale = lax.bitcast_convert_type(bits, dtype).astype(jnp.float32)
    return lax.bitcast_convert_type(scale.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)
