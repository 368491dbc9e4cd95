"""Casting one matrix for the products that take it, with the counts of what each cast did.

One pass over the matrix finds its blocks' amaxes, from which the scales follow. A second pass
writes the codes. Each pass serves both of the matrix's copies.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats.bits import from_bits, to_bits
from numfmt.formats.hadamard import hadamard
from numfmt.formats.packing import pad_axis
from numfmt.formats.registry import E4M3
from numfmt.quant import QArray, Scheme, dequantize, qarray
from numfmt.quant.blocks import scale_shape, spread
from numfmt.quant.conversion import quantize_with
from numfmt.quant.division import divide
from numfmt.quant.report import error_report
from numfmt.quant.scales import levels
from numfmt.quant.storage import spare_codes
from numfmt.training import amaxes, backends, counters, four_over_six, passes, scales
from numfmt.training.amaxes import Context
from numfmt.training.backends import XLA, Backends
from numfmt.training.casts import Cast, follows_from_maxima
from numfmt.training.passes import Copy
from numfmt.training.scales import Scales

Matrix = QArray | jax.Array  # an operand, which is dense if its cast has no scheme
# Whole rows, not rotated. A pass that only measures them does not read the other fields.
_PLAIN_ROWS = Copy(axis=1, element=E4M3, block=0, rounding="nearest_even", divides=False)


class Use(NamedTuple):
    """A product takes a matrix under `cast`, and contracts its axis `axis`."""

    cast: Cast
    axis: int


class Result(NamedTuple):
    """One copy of a matrix, in the matrix's own orientation, and the counts of its cast."""

    copy: Matrix
    counts: jax.Array


def cast_matrix(
    x: jax.Array,
    uses: Sequence[Use],
    context: Context,
    keys: Sequence[jax.Array | None],
    choice: Backends,
) -> list[Result]:
    """Cast `x` for each use. A use that rounds stochastically has a key.

    A Hadamard transform pads the contracted axis with zeros, to a multiple of its size.
    """
    in_passes = [i for i, use in enumerate(uses) if x.size and follows_from_maxima(use.cast.scheme)]
    results = {}
    if in_passes:
        chosen_uses = [uses[i] for i in in_passes]
        chosen_keys = [keys[i] for i in in_passes]
        copies = _in_two_passes(x, chosen_uses, context, chosen_keys, choice)
        results = dict(zip(in_passes, copies, strict=True))
    return [results.get(i) or _by_quantize(x, use, context, keys[i]) for i, use in enumerate(uses)]


def cast_tensor(
    x: jax.Array, cast: Cast, state_amax: jax.Array, key: jax.Array | None
) -> tuple[QArray, jax.Array]:
    """Cast a tensor of any rank along its last axis. Return it with its counts."""
    scheme = cast.scheme
    assert scheme is not None
    values = jnp.atleast_1d(x)
    if cast == Cast(scheme, rounding=cast.rounding) and scheme.block != "tensor":
        amax = amaxes.shared(passes.amax_of(x), Context(state_amax)) if scheme.two_level else None
        q = quantize_with(x, scheme, -1, cast.rounding, key, amax)
        return q, counted(x, q)
    if isinstance(scheme.block, tuple) and x.ndim > 2:
        raise ValueError(f"{cast} takes one matrix, not an array of {x.shape}; vmap over the rest")
    *leading, length = values.shape
    rows = values.reshape(math.prod(leading), length)
    ((copy, counts),) = cast_matrix(rows, [Use(cast, 1)], Context(state_amax), [key], XLA)
    assert isinstance(copy, QArray)
    q = copy

    def unflattened(leaf: jax.Array | None, shape: Sequence[int]) -> jax.Array | None:
        return None if leaf is None else leaf.reshape(*shape, leaf.shape[-1])

    scale_rows = scale_shape(scheme.block, values.shape)[:-1]
    second_level = q.tensor_scale
    if second_level is not None and second_level.ndim:
        second_level = second_level.reshape(leading)
    q = dataclasses.replace(
        q,
        data=q.data.reshape(*leading, q.data.shape[-1]),
        _scale=unflattened(q._scale, scale_rows),
        _zero_point=unflattened(q._zero_point, scale_rows),
        tensor_scale=second_level,
    )
    return qarray.as_scalar(q, x.ndim == 0), counts


def restored(copy: Matrix, use: Use, length: int, dtype: jnp.dtype) -> jax.Array:
    """Return the values that a copy stands for, without its transform and its padding."""
    transform = use.cast.hadamard
    values = copy
    if isinstance(values, QArray):
        values = dequantize(values, jnp.float32 if transform else dtype)
    if transform is None:
        return values
    assert transform.signs is not None
    signs = [-1.0 if transform.signs >> i & 1 else 1.0 for i in range(transform.points)]
    values = hadamard(values, transform.points, use.axis)
    values = lax.slice_in_dim(values, 0, length, axis=use.axis)
    repeated = np.resize(np.array(signs, np.float32), length)
    return (values * np.expand_dims(repeated, 1 - use.axis)).astype(dtype)


def amax_of(x: jax.Array, choice: Backends) -> jax.Array:
    """Return the largest magnitude in the matrix `x`, or NaN if it holds one."""
    if not x.size:
        return passes.amax_of(x)
    (by_row,) = backends.maxima(x, (_PLAIN_ROWS,), choice)
    return _largest(by_row)


def counted(x: jax.Array, q: QArray) -> jax.Array:
    """Return the counts of the cast of `x` to `q`, as `error_report` finds them."""
    x = lax.stop_gradient(x)
    report = error_report(x, q)
    size = float(x.size)
    return counters.of_cast(passes.amax_of(x), x.size, report.clipped * size, report.flushed * size)


def counted_unrounded(x: jax.Array) -> jax.Array:
    """Return the counts of a tensor that stays in full precision."""
    return counters.of_cast(passes.amax_of(lax.stop_gradient(x)), x.size, 0, 0)


def copy_for(use: Use) -> Copy:
    """Describe a use to the two passes."""
    cast = use.cast
    copy = _PLAIN_ROWS._replace(axis=use.axis)
    if cast.hadamard:
        assert cast.hadamard.signs is not None
        rounds = cast.transformer_engine or cast.four_over_six is not None
        copy = copy._replace(
            points=cast.hadamard.points, signs=cast.hadamard.signs, rounds_rotation=rounds
        )
    if cast.scheme is None or not follows_from_maxima(cast.scheme):
        return copy
    block = cast.scheme.block
    length = block[1] if isinstance(block, tuple) else block
    return copy._replace(
        element=cast.scheme.element,
        block=0 if isinstance(length, str) else length,
        rounding=cast.rounding,
        divides=scales.divides(cast),
        marks_infinity=scales.marks_infinity(cast),
    )


def assembled(
    data: jax.Array,
    scale: jax.Array,
    second_level: jax.Array | None,
    use: Use,
    shape: tuple[int, ...],
) -> QArray:
    """Make the copy of a matrix of this shape from its packed codes and its scales."""
    scheme = use.cast.scheme
    assert scheme is not None
    bits = scheme.element.bits
    spare = spare_codes(padded_length(shape, use), bits) if bits < 8 else 0
    q = QArray(data, scale, None, second_level, None, scheme, (-1,), (spare, 0))
    return q if use.axis == 1 else q.T


def _in_two_passes(
    x: jax.Array,
    uses: Sequence[Use],
    context: Context,
    keys: Sequence[jax.Array | None],
    choice: Backends,
) -> list[Result]:
    all_scales = scales_for(x, uses, context, choice)
    factors = [
        _by_stored_row(each.factors, use, x.shape)
        for each, use in zip(all_scales, uses, strict=True)
    ]
    seeds = [None if key is None else jax.random.bits(key, (2,), jnp.uint32) for key in keys]
    if len({use.cast for use in uses}) > 1:  # The FP8 kernel has one factor for both copies.
        choice = choice._replace(gpu=None)
    codes, seen = backends.encoded(x, tuple(map(copy_for, uses)), factors, seeds, choice)
    results = []
    for data, chosen, use, row in zip(codes, all_scales, uses, seen, strict=True):
        copy = assembled(data, chosen.stored, chosen.second_level, use, x.shape)
        amax, saturated, flushed = row
        results.append(Result(copy, counters.of_cast(amax, x.size, saturated, flushed)))
    return results


def scales_for(
    x: jax.Array, uses: Sequence[Use], context: Context, choice: Backends
) -> list[Scales]:
    """Choose the scales of each use of `x`."""
    if len(uses) == 2 and uses[0].cast == uses[1].cast and _is_same_transposed(uses[0].cast):
        by_rows = Use(uses[0].cast, 1)
        (chosen,) = scales_for(x, [by_rows], context, choice)
        transposed = Scales(chosen.stored.T, chosen.second_level, chosen.factors.T)
        return [chosen if use.axis == 1 else transposed for use in uses]
    copies = tuple(map(copy_for, uses))
    if all(scales.marks_infinity(use.cast) for use in uses):
        # A delayed scale seldom needs the maxima, so they are found only where it asks for them.
        return [_tensor_scales(x, use, context, choice) for use in uses]
    maxima = backends.maxima(x, copies, choice)
    return [_block_scales(x, *each, context) for each in zip(maxima, uses, strict=True)]


def _tensor_scales(x: jax.Array, use: Use, context: Context, choice: Backends) -> Scales:
    def measure() -> jax.Array:
        if not use.cast.hadamard:
            return amax_of(x, choice)
        return _largest(backends.maxima(x, (copy_for(use),), choice)[0])

    return scales.for_tensor(amaxes.for_cast(measure, use.cast, context), use.cast)


def _block_scales(x: jax.Array, by_row: jax.Array, use: Use, context: Context) -> Scales:
    """Choose one use's scales, given the maxima of the blocks of each of its stored rows."""
    cast = use.cast
    scheme = cast.scheme
    assert scheme is not None
    maxima = _in_scale_shape(by_row, scheme)
    is_finite = jnp.isfinite(maxima)
    finite = jnp.where(is_finite, maxima, 0)
    # In a group's tiles, the stored rows of this copy are parts of longer ones.
    over_tiles = context.over_tiles if use.axis == 0 else lambda amaxes: amaxes

    amax = None
    if scheme.block == "tensor":
        whole = amaxes.for_cast(lambda: _largest(finite), cast, context)
        if scales.marks_infinity(cast):
            return scales.for_tensor(whole, cast)
        maxima = jnp.where(is_finite, whole, maxima)
        amax = whole if scheme.two_level else None
    elif cast.row_scaled:
        amax = over_tiles(finite.max(-1))
    elif scheme.two_level:
        amax = amaxes.for_cast(lambda: _largest(finite), cast, context)
    if scheme.block == "channel":
        maxima = over_tiles(maxima)

    if cast.four_over_six:
        assert amax is not None
        return four_over_six.chosen(passes.stored_rows(x, copy_for(use)), maxima, cast, amax)
    return scales.for_blocks(maxima, cast, amax)


def _by_quantize(x: jax.Array, use: Use, context: Context, key: jax.Array | None) -> Result:
    """Cast as `quantize` does, to a scheme whose scales need more than each block's amax."""
    cast = use.cast
    scheme = cast.scheme
    if scheme is None and cast.hadamard is None:
        return Result(x, counted_unrounded(x))
    rows = passes.stored_rows(x, copy_for(use))
    if scheme is None:
        return Result(rows if use.axis == 1 else rows.T, counted_unrounded(rows))
    given = None
    if scheme.two_level or cast.delayed:
        amax = amaxes.for_cast(lambda: _largest_finite(rows), cast, context)
        given = divide(amax, levels(scheme))
        if scheme.two_level:
            given = scales.second_level_of(amax, scheme)
    q = quantize_with(rows, scheme, -1, cast.rounding, key, None, given, implementation="xla")
    return Result(q if use.axis == 1 else q.T, counted(rows, q))


def _is_same_transposed(cast: Cast) -> bool:
    """Say whether a cast gives a matrix the same scales along either axis."""
    assert cast.scheme is not None
    return cast.scheme.transposable and cast.hadamard is None


def _in_scale_shape(by_row: jax.Array, scheme: Scheme) -> jax.Array:
    """Combine the maxima of the rows that share their scales."""
    if scheme.block == "tensor":
        return _largest(by_row).reshape(1, 1)
    if not isinstance(scheme.block, tuple):
        return by_row
    height = scheme.block[0]
    bits = pad_axis(to_bits(by_row), height, 0)
    return from_bits(bits.reshape(-1, height, bits.shape[1]).max(1))


def _by_stored_row(factors: jax.Array, use: Use, shape: tuple[int, ...]) -> jax.Array:
    """Repeat the factors of 2D blocks for each of their rows."""
    assert use.cast.scheme is not None
    block = use.cast.scheme.block
    if not isinstance(block, tuple):
        return factors
    return spread(factors, (block[0], 1), (shape[1 - use.axis], factors.shape[1]))


def padded_length(shape: tuple[int, ...], use: Use) -> int:
    """Return the length of a copy's contracted axis, which its transform may pad."""
    points = use.cast.hadamard.points if use.cast.hadamard else 1
    return -(-shape[use.axis] // points) * points


def _largest(magnitudes: jax.Array) -> jax.Array:
    """Take the maximum of the bits, among which NaN sorts highest."""
    return from_bits(to_bits(magnitudes).max())


def _largest_finite(x: jax.Array) -> jax.Array:
    return passes.amax_of(jnp.where(jnp.isfinite(x), x, 0))
