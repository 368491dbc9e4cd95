"""The XLA forms of `x @ w`, for `x` of `[rows, K]`. All accumulate in float32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from numfmt.formats import TableFormat
from numfmt.formats.packing import pad_axis
from numfmt.native.launch import varying_like
from numfmt.ops.layouts import words
from numfmt.ops.layouts.unpacked import MatrixLayout
from numfmt.ops.layouts.words import RUN, Words
from numfmt.quant.sharding import device_count, is_sharded

_TILE_WEIGHTS = 2**20  # 4 MiB once decoded, which stays in cache
_MANY_ROWS = 64
_SHARDED_TILES = 8


def product(x: jax.Array, w: Words, cpu: bool) -> jax.Array:
    """Multiply in the fastest form for this many rows."""
    run = _run_length(w)
    if not run or not is_fused(x, cpu):
        return tiled_product(x, w, len(w.column_scale), cpu, x.dtype)
    x = pad_axis(x.astype(jnp.float32), RUN)
    element = w.scheme.element
    if isinstance(element, TableFormat) and element.bits == 4 and w.offset is None:
        partials = functools.partial(_looked_up_partials, fmt=element)
    else:
        partials = functools.partial(_unrolled_partials, run=run)
    return summed(partials, x, w) * w.column_scale[None]


def is_fused(x: jax.Array, cpu: bool) -> bool:
    """Say whether decoding joins the sum.

    For a GPU, XLA would store the terms: twice the matrix.
    """
    return cpu and len(x) <= 4


def summed(partials: Callable[..., jax.Array], x: jax.Array, w: Any) -> jax.Array:
    """Sum the middle axis of `partials(x, w)`, which is `[rows, runs, N]`."""

    def one_row(row: jax.Array) -> jax.Array:
        # A sum that fuses with the decoding is ten times slower than this product.
        operands = lax.optimization_barrier((row[None], w))
        terms = lax.optimization_barrier(partials(*operands)[0])
        return (jnp.ones((1, len(terms)), jnp.float32) @ terms)[0]

    return one_row(x[0])[None] if len(x) == 1 else lax.map(one_row, x)


def tiled_product(
    x: jax.Array, w: MatrixLayout, outputs: int, cpu: bool, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Decode some columns, multiply, and repeat. This is linear in `x`, so JAX can transpose it."""
    x = x.astype(jnp.float32) if cpu else x
    rows, inputs = x.shape
    unit = max(w.granule, 16)
    if is_sharded(w):
        return _sharded_product(x, w, outputs, cpu).astype(dtype)
    if not cpu:
        width = accelerator_width(x, outputs)
    elif rows < _MANY_ROWS:
        width = min(max(_TILE_WEIGHTS // inputs, 64), max(outputs // 4, 64))
    else:
        width = max(4 * _TILE_WEIGHTS // inputs, 256)
    count = -(-outputs // width)
    width = min(outputs, -(-outputs // (unit * count)) * unit)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a gradient would keep every tile
    def columns(x: jax.Array, start: jax.Array | int) -> jax.Array:
        if isinstance(w, Words):
            return _whole_product(x, w.columns(start, width), width, cpu).astype(dtype)
        return _whole_product(x, w.unpacked(start, width), width, cpu).astype(dtype)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * width, padded - width)  # the last tile may overlap
        return lax.dynamic_update_slice_in_dim(y, columns(x, start), start, 1)

    if width == outputs:
        return columns(x, 0)
    padded = outputs + -outputs % w.granule
    y = lax.fori_loop(0, count, step, zeros_like_product(x, w, padded, dtype))
    return y[:, :outputs]


def accelerator_width(x: jax.Array, outputs: int) -> int:
    """Count the columns whose weights and sums take a twelfth of the dense bf16 matrix.

    Their codes take at most as much again. A small matrix is bound by launches, and stays whole.
    """
    rows, inputs = x.shape
    column_bytes = inputs * (2 if x.dtype == jnp.bfloat16 and rows > 1 else 4) + 4 * rows
    small = outputs * inputs < _TILE_WEIGHTS
    return outputs if small else max(outputs * inputs // (6 * column_bytes), 1)


def _whole_product(x: jax.Array, w: MatrixLayout, outputs: int, cpu: bool) -> jax.Array:
    """Decode the whole matrix, and multiply."""
    # For one row on a GPU, XLA fuses the decoding into the sum only if that runs along rows.
    if isinstance(w, Words) and (cpu or len(x) > 1):
        return dense_product(pad_axis(x, RUN), _decoded(w), cpu) * w.column_scale[None]
    w = w.unpacked(0, outputs)
    return dense_product(x, w.values().T, cpu) * w.column_scale[None]


def _sharded_product(x: jax.Array, w: MatrixLayout, outputs: int, cpu: bool) -> jax.Array:
    """Multiply in tiles that take columns from every device. A plain slice would gather them."""
    whole = jax.checkpoint(_whole_product, prevent_cse=False, static_argnums=(2, 3))
    parts = _SHARDED_TILES * device_count(w)
    if not isinstance(w, Words) or outputs % parts or outputs * x.shape[1] < _TILE_WEIGHTS:
        return whole(x, w, outputs, cpu)

    def by_device_and_tile(a: jax.Array) -> jax.Array:
        return a.reshape(*a.shape[:-1], parts // _SHARDED_TILES, _SHARDED_TILES, outputs // parts)

    def step(index: jax.Array, y: jax.Array) -> jax.Array:
        def taken(leaf: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(by_device_and_tile(leaf), index, 1, -2).reshape(
                *leaf.shape[:-1], -1
            )

        part = whole(x, jax.tree.map(taken, w), outputs // _SHARDED_TILES, cpu)
        return lax.dynamic_update_slice_in_dim(y, part.reshape(*y.shape[:2], 1, -1), index, 2)

    y = lax.fori_loop(
        0, _SHARDED_TILES, step, by_device_and_tile(zeros_like_product(x, w, outputs))
    )
    return y.reshape(len(x), outputs)


def zeros_like_product(
    x: jax.Array, w: Any, outputs: int, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Make a loop's start, which under `shard_map` must vary between devices as its steps do."""
    return varying_like((x, w), jnp.zeros((len(x), outputs), dtype))


def dense_product(x: jax.Array, w: jax.Array, cpu: bool) -> jax.Array:
    """Multiply dense matrices in float32, or bf16 activations on an accelerator's bf16 units."""
    if x.dtype == jnp.bfloat16 and not cpu:
        return jnp.dot(x, w.astype(jnp.bfloat16), preferred_element_type=jnp.float32)
    return jnp.dot(x.astype(jnp.float32), w.astype(jnp.float32), precision=lax.Precision.HIGHEST)


def _decoded(w: Words) -> jax.Array:
    """Decode to float32 `[padded K, N]`, without the column scales."""
    values, factor = words.elements(words.all_codes(w), w.scheme.element)
    run = _shared_run(w)
    values = values.reshape(-1, run, values.shape[-1]) * factor
    zero, scale, offset = words.block_terms(w, len(values), run)
    if zero is not None:
        values -= zero if isinstance(zero, int) else zero[:, None]
    if scale is not None:
        values *= scale[:, None]
    if offset is not None:
        values -= offset[:, None]
    return values.reshape(-1, values.shape[-1])


def _shared_run(w: Words) -> int:
    """Find the longest run of inputs, up to `RUN`, that never crosses a block."""
    blocked = any(len(terms) > 1 for terms in jax.tree.leaves((w.scale, w.zero)))
    return math.gcd(w.block, RUN) if blocked else RUN


def _run_length(w: Words) -> int:
    """Return `_shared_run`, or 0 if such a run is not made of whole words."""
    run = _shared_run(w)
    return run if run >= 8 and run * words.plane_widths(w.scheme.element.bits)[-1] >= 32 else 0


def _unrolled_partials(x: jax.Array, w: Words, run: int) -> jax.Array:
    """Compute `[rows, K / run, N]` sums in one elementwise expression that stores no weight."""
    x = x.reshape(len(x), -1, run)
    zero, scale, offset = words.block_terms(w, x.shape[1], run)
    middle = round(sum(w.scheme.range) / 2) if offset is not None else 0
    if middle:  # Centred on zero, the codes leave no two large sums to cancel.
        zero = middle
    products = []
    for index in range(run):
        values, factor = words.elements(words.codes_at(w, run, index), w.scheme.element)
        products.append(x[:, :, index, None] * (values if zero is None else values - zero)[None])
    partials = functools.reduce(jnp.add, products) * factor
    if scale is None:
        return partials
    partials *= scale[None]
    if offset is None:
        return partials
    return partials + x.sum(2, keepdims=True) * (middle * scale - offset)[None]


def _looked_up_partials(x: jax.Array, w: Words, fmt: TableFormat) -> jax.Array:
    """Compute `[1, K / 8, N]` sums.

    A table has no cheap decoding, so this looks up two products at a time.
    """
    (plane,) = w.planes
    products = x.reshape(-1, 4, 2, 1) * jnp.asarray(fmt.by_code, jnp.float32).reshape(1, 1, 1, 16)
    sums = products[:, :, 1, :, None] + products[:, :, 0, None, :]
    sums = lax.optimization_barrier(sums.reshape(-1, 4, 256))

    @jax.vmap
    def look_up(table: jax.Array, byte: jax.Array) -> jax.Array:
        return table.at[byte].get(mode="promise_in_bounds", wrap_negative_indices=False)

    pairs = [look_up(sums[:, i], ((plane >> (8 * i)) & 255).astype(jnp.int32)) for i in range(4)]
    partials = functools.reduce(jnp.add, pairs)
    scale = words.block_terms(w, len(plane), 8).scale
    return (partials if scale is None else partials * scale)[None]
