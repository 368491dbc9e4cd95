"""The two passes of `passes` on the native kernels, with the same bits.

Each pass reads the matrix once for both copies.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import FloatFormat, IntFormat, pack
from numfmt.formats.packing import packed_length, pad_axis
from numfmt.native import library
from numfmt.quant import native
from numfmt.quant.report import limits
from numfmt.training import passes
from numfmt.training.passes import Copy

_SPAN = 128  # as in csrc/bands.h
_NOTHING = jax.ShapeDtypeStruct((0,), jnp.uint8)


def why_not(copies: tuple[Copy, ...]) -> str | None:
    """Say why the kernels do not make these copies, built or not, or return None if they do."""
    for copy in copies:
        if copy.rounding not in native.ROUNDINGS:
            return "the kernels round to nearest even, or stochastically"
        if not isinstance(copy.element, FloatFormat | IntFormat) or not native.takes(copy.element):
            return f"the kernels do not encode {copy.element.name}"
        if copy.block not in (16, 32, 64) and copy.block % _SPAN:
            return f"the kernels take blocks of 16, 32, 64, a multiple of {_SPAN} or a whole axis"
        if _SPAN % copy.points:
            return f"the kernels take Hadamard transforms of up to {_SPAN} points"
    return None


def maxima(x: jax.Array, copies: tuple[Copy, ...]) -> tuple[jax.Array, ...]:
    """Compute `passes.maxima`, for copies that `why_not` accepts."""
    _check(copies)
    if not x.size:
        return passes.maxima(x, copies)
    results = [_NOTHING, _NOTHING]
    for copy in copies:
        shape = list(x.shape)
        shape[copy.axis] = -(-_stored_shape(x, copy)[1] // min(copy.block or _SPAN, _SPAN))
        results[copy.axis] = jax.ShapeDtypeStruct(shape, jnp.uint32)
    by_span = library.call("cast_maxima", results, [x], _geometries(copies))
    return tuple(passes.as_maximum(_by_block(by_span[copy.axis], copy)) for copy in copies)


def encoded(
    x: jax.Array,
    copies: tuple[Copy, ...],
    factors: Sequence[jax.Array],
    seeds: Sequence[jax.Array | None],
    origin: jax.Array | None = None,
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """Compute `passes.encoded`, for copies that `why_not` accepts."""
    _check(copies)
    if not x.size:
        return passes.encoded(x, copies, factors, seeds, origin)
    # The kernel takes everything in the order of the axes.
    results = [_NOTHING, _NOTHING]
    matrices: list[jax.Array | None] = [None, None]
    counters = [jnp.zeros(4, jnp.uint32)] * 2
    roundings = [_rounding(copies[0])] * 2
    for copy, factor, seed in zip(copies, factors, seeds, strict=True):
        rows, length = _stored_shape(x, copy)
        width = packed_length(length, 4 if copy.element.bits == 4 else 8)
        results[copy.axis] = jax.ShapeDtypeStruct((rows, width), jnp.uint8)
        matrix = jnp.atleast_2d(jnp.asarray(factor, jnp.float32))
        matrices[copy.axis] = jnp.abs(matrix) if copy.divides else matrix  # as `divide` does
        roundings[copy.axis] = _rounding(copy)
        if copy.rounding == "stochastic":
            assert seed is not None
            first, step = passes.first_counter((rows, length), copy, origin)
            counters[copy.axis] = jnp.hstack([seed, first, step])

    *codes, statistics = library.call(
        "cast_codes",
        [*results, jax.ShapeDtypeStruct((2, 3), jnp.float32)],
        [x, *matrices, jnp.stack(counters)],
        [*_geometries(copies), *roundings[0], *roundings[1]],
    )
    data = tuple(_packed(codes[copy.axis], copy.element.bits) for copy in copies)
    return data, jnp.stack([statistics[copy.axis] for copy in copies])


def _check(copies: tuple[Copy, ...]) -> None:
    if sorted(copy.axis for copy in copies) not in ([0], [1], [0, 1]):
        raise ValueError("a pass makes one copy, or one along each axis of a matrix")
    if obstacle := why_not(copies):
        raise ValueError(obstacle)


def _stored_shape(x: jax.Array, copy: Copy) -> tuple[int, int]:
    return x.shape[1 - copy.axis], -(-x.shape[copy.axis] // copy.points) * copy.points


def _by_block(by_span: jax.Array, copy: Copy) -> jax.Array:
    """Turn the kernel's maxima, which lie as the matrix does, into `[rows, blocks]`."""
    spans = -(-copy.block // _SPAN) or by_span.shape[copy.axis]
    padded = pad_axis(by_span, spans, copy.axis)
    if copy.axis == 1:
        return padded.reshape(len(padded), -1, spans).max(2)
    return padded.reshape(-1, spans, padded.shape[1]).max(1).T


def _packed(codes: jax.Array, bits: int) -> jax.Array:
    return codes if bits in (4, 8) else pack(codes, bits)


def _geometries(copies: tuple[Copy, ...]) -> list[int | float]:
    by_axis = {copy.axis: copy for copy in copies}
    return [*_geometry(by_axis.get(0)), *_geometry(by_axis.get(1))]


def _geometry(copy: Copy | None) -> list[int | float]:
    """List a `Geometry` of csrc/bands.h."""
    if copy is None:
        return [False, 0, 1, False, 1.0, *[0] * (_SPAN // 32)]
    signs = np.frombuffer((copy.signs % 2**_SPAN).to_bytes(_SPAN // 8, "little"), "<i4")
    return [True, copy.block, copy.points, copy.rounds_rotation, copy.points**-0.5, *signs.tolist()]


def _rounding(copy: Copy) -> list[int | float]:
    """List a `Rounding` of csrc/cast_codes.cc."""
    element = copy.element
    switches = copy.rounding == "stochastic", copy.divides, copy.marks_infinity
    nan = 0
    has_negative_zero = False
    if isinstance(element, FloatFormat):
        nan = native.nan_codes(element)[0]
        has_negative_zero = element.specials != "fnuz"
    return [*native.element_settings(element), *switches, nan, has_negative_zero, *limits(element)]
