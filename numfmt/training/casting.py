"""Casts of one tensor to low precision, each with the counts of what it did."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format, encode
from numfmt.formats.bits import INFINITY, MAGNITUDE, from_bits, to_bits
from numfmt.formats.packing import pad_axis
from numfmt.formats.rounding import Rounding
from numfmt.formats.widening import widen
from numfmt.native.launch import in_mesh_order, varying
from numfmt.quant import QArray, Scheme, platforms, qarray
from numfmt.quant.conversion import quantize_with
from numfmt.quant.division import divide
from numfmt.quant.report import error_report, limits
from numfmt.quant.sharding import is_sharded
from numfmt.training import counters
from numfmt.training.state import usable_amax
from pallas_kernels.block_scaled.hadamard import POINTS, rotated

Result = TypeVar("Result")
_FRACTION = np.uint32(2**23 - 1)  # of a float32


def amax_of(x: jax.Array) -> jax.Array:
    """Return the largest magnitude in `x`, or NaN if `x` holds one."""
    bits = to_bits(widen(x)) & MAGNITUDE
    return from_bits(_by_runs(bits, lax.reduce_max, lambda runs: (runs & MAGNITUDE).max(initial=0)))


def shared_amax(amax: jax.Array, state_amax: jax.Array) -> jax.Array:
    """Return the amax over the `shard_map` devices that share a state; 0 if it is not finite."""
    amax = jnp.where(jnp.isfinite(amax), amax, 0)
    axes = in_mesh_order(varying(amax) - varying(state_amax))
    return lax.pmax(amax, axes) if axes else amax


def current_amax(x: jax.Array, state_amax: jax.Array, element: Format) -> jax.Array:
    """Return the amax of `x` itself, or the one that gives a scale of 1 if `x` has none."""
    amax = shared_amax(amax_of(x), state_amax)
    return jnp.where(amax > 0, usable_amax(amax, element), element.max)


def fitted_at_first(x: jax.Array, state_amax: jax.Array, element: Format) -> jax.Array:
    """Return the delayed amax, or one that suits `x` while the state has its first scale of 1."""
    is_first = state_amax == element.max

    def branched() -> jax.Array:
        return lax.cond(is_first, lambda: fitted_amax(x, state_amax, element), lambda: state_amax)

    def selected() -> jax.Array:
        return jnp.where(is_first, fitted_amax(x, state_amax, element), state_amax)

    if not is_sharded(x) and not varying(x):
        return branched()
    # The amax is a collective here. XLA's CPU runtime does not order one in a branch against those
    # outside it, so the devices could each wait in a different one.
    return platforms.on_platforms(cpu=selected, default=branched)


def fitted_amax(x: jax.Array, state_amax: jax.Array, element: Format) -> jax.Array:
    """Return an amax that suits `x`, to use in place of a delayed one.

    For a float format it is the delayed amax times a power of two. A value that is in the normal
    range under both then rounds to the same number, as it does in Transformer Engine.
    """
    current = shared_amax(amax_of(x), state_amax)
    fitted = current
    if isinstance(element, FloatFormat):
        exponent = to_bits(current) & INFINITY
        fraction = to_bits(state_amax) & _FRACTION
        fitted = from_bits(exponent | fraction)
        fitted = jnp.where(fitted < current, 2 * fitted, fitted)
    return jnp.where(current > 0, usable_amax(fitted, element), state_amax)


def multiplier(amax: jax.Array, element: Format) -> jax.Array:
    """Return Transformer Engine's factor, which rounds unlike a division by the stored scale."""
    return divide(jnp.float32(element.max), amax)


def cast_tensor(x: jax.Array, amax: jax.Array, element: Format) -> tuple[QArray, jax.Array]:
    """Cast with one scale that maps `amax` to the largest element. Infinity becomes NaN."""
    if not (isinstance(element, FloatFormat) and element.has_nan):  # so its scale must carry one
        scale = divide(amax, element.max)
        q = quantize_with(x, Scheme(element, block="tensor"), -1, "nearest_even", None, None, scale)
        return q, counted(x, q)
    values = jnp.atleast_1d(widen(x))
    magnitude = to_bits(values) & MAGNITUDE
    scaled = values * multiplier(amax, element)
    saturated = jnp.abs(scaled) > limits(element)[1]
    flushed = (jnp.abs(scaled) <= element.smallest / 2) & (magnitude > 0)
    totals = _count_both(saturated, flushed)
    codes = encode(jnp.where(magnitude < INFINITY, scaled, jnp.nan), element)
    q = with_one_scale(codes, amax, element)
    return qarray.as_scalar(q, x.ndim == 0), counters.of_cast(amax_of(values), x.size, *totals)


def _count_both(first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Count the true values of two masks in one pass, each in one half of a 32-bit word."""

    def totals(runs: jax.Array) -> list[jax.Array]:
        return [(half & 0xFFFF).astype(jnp.float32).sum() for half in (runs >> 16, runs)]

    # A run is too short for its sum to carry from the low half into the high.
    words = first.astype(jnp.uint32) << 16 | second.astype(jnp.uint32)
    return _by_runs(words, lax.reduce_sum, totals)


def with_one_scale(codes: jax.Array, amax: jax.Array, element: Format) -> QArray:
    """Make a `QArray` of codes that were scaled so that `amax` is the largest element."""
    scale = divide(amax, element.max).reshape((1,) * codes.ndim)
    name = "fp8-tensor" if element.bits == 8 else "custom"
    return qarray.assemble(
        codes, scale, None, None, Scheme(element, block="tensor", name=name), (-1,)
    )


def cast_blocks(
    x: jax.Array, scheme: Scheme, axis: int, state_amax: jax.Array, key: jax.Array | None = None
) -> tuple[QArray, jax.Array]:
    """Cast in blocks, with scales from `x` itself. With a key the rounding is stochastic."""
    amax = shared_amax(amax_of(x), state_amax) if scheme.two_level else None
    rounding: Rounding = "nearest_even" if key is None else "stochastic"
    q = quantize_with(x, scheme, axis, rounding, key, amax, implementation="xla")  # so it can fuse
    return q, counted(x, q)


def counted(x: jax.Array, q: QArray) -> jax.Array:
    """Return the counts of the cast of `x` to `q`, as `error_report` finds them."""
    x = lax.stop_gradient(x)
    report = error_report(x, q)
    size = float(x.size)
    return counters.of_cast(amax_of(x), x.size, report.clipped * size, report.flushed * size)


def counted_unrounded(x: jax.Array) -> jax.Array:
    """Return the counts of a tensor that stays in full precision."""
    return counters.of_cast(amax_of(lax.stop_gradient(x)), x.size, 0, 0)


def hadamard(x: jax.Array, seed: int) -> jax.Array:
    """Rotate each 16 rows of `[..., M, N]`, which spreads outliers and keeps `x.mT @ y`."""
    x = pad_axis(widen(x), POINTS, -2)
    groups = x.reshape(*x.shape[:-2], x.shape[-2] // POINTS, POINTS, x.shape[-1])
    return rotated(groups, hadamard_signs(seed)).reshape(x.shape)


def hadamard_signs(seed: int) -> int:
    """Return the transform's random signs, as a bit that is set for each row that is negated."""
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], POINTS)
    return sum(1 << row for row in range(POINTS) if signs[row] < 0)


def _by_runs(
    x: jax.Array, within: Callable[..., jax.Array], across: Callable[[jax.Array], Result]
) -> Result:
    """Reduce `x` with `across`.

    On a CPU, XLA fuses a reduction of at most 32 neighbours. So there, `within` first reduces each
    run of that length.
    """

    def staged(x: jax.Array) -> Result:
        run = math.gcd(x.shape[-1], 32)
        runs = x.reshape(*x.shape[:-1], x.shape[-1] // run, run)
        return across(lax.optimization_barrier(within(runs, (x.ndim,))))

    if x.ndim == 0 or is_sharded(x):  # reshaping a sharded axis could force a gather
        return across(x)
    return platforms.on_platforms(x, cpu=staged, default=across)
