"""The XLA forms of `x @ w` for a lossless `w`, with `x` of `[rows, K]`. All sum in float32."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from numfmt.formats.bits import from_bits
from numfmt.lossless import Compressed, decoding
from numfmt.lossless.array import contracts_columns
from numfmt.lossless.layouts import lanes_and_runs, matrix_shape
from numfmt.lossless.runs import RUN
from numfmt.ops import xla

_TILE_WEIGHTS = 2**20


def product(x: jax.Array, w: Compressed, cpu: bool) -> jax.Array:
    """Multiply in the fastest form for this many rows."""
    if not xla.is_fused(x, cpu) or w.layout == "raw" or not contracts_columns(w):
        return tiled_product(x, w, cpu, x.dtype)
    total = xla.summed(_partials, x.astype(jnp.float32), w)
    return total * from_bits(((w._base + 15) << 23).astype(jnp.uint32)) + _side_product(x, w)


def _partials(x: jax.Array, w: Compressed) -> jax.Array:
    """Compute `[rows, runs, N]` sums, without the base exponent or the side list."""
    rows = _padded(x, w).reshape(len(x), *lanes_and_runs(x.shape[1]), RUN)
    terms = []
    for index, codes in enumerate(decoding.run_codes(w)):
        # A sign, a 4-bit exponent and 7 mantissa bits make a float16, which hardware widens.
        sign_and_mantissa = (decoding.plain_at(w, index).view(jnp.int32) >> 21) & 0x83F8
        half = sign_and_mantissa | (codes.view(jnp.int32) << 10)
        values = half.astype(jnp.uint16).view(jnp.float16).astype(jnp.float32)
        terms.append(rows[..., index, None] * values[None])
    return functools.reduce(jnp.add, terms).reshape(len(x), -1, w._plain.shape[1])


def tiled_product(
    x: jax.Array, w: Compressed, cpu: bool, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Decode some stored rows, multiply, and repeat.

    This is linear in `x`, so JAX can transpose it.
    """
    rows, columns = matrix_shape(w._shape)
    if w.layout == "raw":
        dense = w._plain.view(jnp.bfloat16)
        return xla.dense_product(x, dense.T if contracts_columns(w) else dense, cpu)
    outputs = rows if contracts_columns(w) else columns
    count = -(-rows // max(_TILE_WEIGHTS // columns, 64))
    # Decoding and patching a tile take a buffer each.
    count = count if cpu else min(rows, 2 * -(-outputs // xla.accelerator_width(x, outputs)))
    height = -(-rows // count)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a gradient would keep every tile
    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * height, rows - height)  # the last tile may overlap
        bits = decoding.coded_bits(w, start, height)
        tile = from_bits(bits << 16) if cpu else _patched(bits.astype(jnp.uint16), w, start)
        if contracts_columns(w):
            return lax.dynamic_update_slice_in_dim(
                y, xla.dense_product(_padded(x, w), tile, cpu).astype(y.dtype), start, 1
            )
        fresh = start + jnp.arange(height)[None] >= index * height
        part = jnp.where(fresh, lax.dynamic_slice_in_dim(x, start, height, 1), 0)
        return y + xla.dense_product(part, tile[:columns].T, cpu)

    complete = not cpu and contracts_columns(w)  # each tile's sums are then final
    y = xla.zeros_like_product(x, w, outputs, dtype if complete else jnp.float32)
    y = lax.fori_loop(0, count, step, y)
    return y + _side_product(x, w) if cpu else y


def _patched(bits: jax.Array, w: Compressed, start: jax.Array) -> jax.Array:
    """Write its share of the side list into a tile.

    A product with the list would grow with the rows.
    """
    assert w._positions is not None
    row, column = jnp.divmod(w._positions, matrix_shape(w._shape)[1])
    row = jnp.where(row < start, bits.shape[1], row - start)
    return bits.at[column, row].set(w._values, mode="drop").view(jnp.bfloat16)


def _padded(x: jax.Array, w: Compressed) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, 4 * len(w._plain) - x.shape[1])])


def _side_product(x: jax.Array, w: Compressed) -> jax.Array:
    """Multiply by the values in the side list alone."""
    assert w._positions is not None and w._values is not None
    rows, columns = matrix_shape(w._shape)
    row, column = jnp.divmod(w._positions, columns)
    inputs, outputs = (column, row) if contracts_columns(w) else (row, column)
    width = rows if contracts_columns(w) else columns
    outputs = jnp.where(row < rows, outputs, width)  # the list's padding is dropped
    values = from_bits(w._values.astype(jnp.uint32) << 16)
    terms = x.T.astype(jnp.float32).at[inputs].get(mode="clip") * values[:, None]
    return jnp.zeros((width, len(x)), jnp.float32).at[outputs].add(terms, mode="drop").T
