"""What quantizing did to a tensor."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numfmt.formats import FloatFormat, Format, PositFormat, TableFormat
from numfmt.formats.bits import MAGNITUDE, to_bits
from numfmt.formats.hadamard import hadamard
from numfmt.formats.posits import posits_around
from numfmt.formats.printing import shown
from numfmt.formats.widening import as_real, to_device, widen
from numfmt.quant.conversion import dequantize, quantize
from numfmt.quant.decoding import in_place, stored_grid, stored_offset
from numfmt.quant.elements import in_steps
from numfmt.quant.qarray import QArray, with_rotation
from numfmt.quant.scheme import SchemeLike
from numfmt.quant.storage import merged, stored_codes


class ErrorReport(NamedTuple):
    """Scalars that describe a tensor's quantization error.

    Attributes:
      sqnr_db: signal power over error power, in decibels; infinite if nothing changed.
      clipped: the share of values more than half a step outside their block's range.
      flushed: the share of values that were not zero and became zero.
    """

    sqnr_db: jax.Array
    clipped: jax.Array
    flushed: jax.Array

    def __repr__(self) -> str:
        shares = f"clipped={shown(self.clipped, '.2%')}, flushed={shown(self.flushed, '.2%')}"
        return f"ErrorReport(sqnr_db={shown(self.sqnr_db, '.2f')}, {shares})"


def error_report(w: ArrayLike, q: QArray | SchemeLike) -> ErrorReport:
    """Compare `w` with its quantized form `q`, or with `quantize(w, q)` if `q` is a scheme.

    Args:
      w: the original values.
      q: a `QArray` of their shape, or a scheme.

    Returns:
      The SQNR, and the shares clipped and flushed.

    Raises:
      ValueError: if the shapes differ.

    Examples:
      >>> float(error_report(jnp.array([0.1, 1.0, 2.0, 6.0]), "mxfp4").flushed)
      0.25
    """
    w = to_device(as_real(w))
    q = q if isinstance(q, QArray) else quantize(w, q)
    if w.shape != q.shape:
        raise ValueError(f"the original has shape {w.shape}, but the quantized tensor {q.shape}")
    if q.channel_scale is not None:  # clipping and flushing happen before it is applied
        scaled = q
        q = dataclasses.replace(q, channel_scale=None)
        shape = stored_codes(q).shape
        only_factors = dataclasses.replace(scaled, permutation=None, rotation=1)
        factors = in_place(only_factors, jnp.ones(shape, jnp.float32))
        report = error_report(widen(w) / factors, q)
        return report._replace(sqnr_db=sqnr_db(widen(w), dequantize(scaled)))
    if q.rotation > 1:  # clipping and flushing happen to the rotated values
        q = merged(q)
        w = hadamard(widen(w).reshape(q.shape), q.rotation, q.axis)
        q = with_rotation(q, 1)
    return _report(w, q)


@jax.jit
def _report(w: jax.Array, q: QArray) -> ErrorReport:
    w = widen(w)
    values = dequantize(q)
    position = w  # This becomes each value in the units of its element, before rounding.
    if q.scheme.scale_format is not None:
        shape = stored_codes(q).shape
        step, zero = (in_place(q, jnp.broadcast_to(x, shape)) for x in stored_grid(q, shape))
        if q.scheme.offsets:
            position += in_place(q, jnp.broadcast_to(stored_offset(q, shape), shape))
        position = in_steps(jnp.where(step < 0, -position, position), jnp.abs(step), q.scheme)
        position += zero.astype(jnp.float32)
    low, high = limits(q.scheme.element)

    def share(mask: jax.Array) -> jax.Array:
        return mask.sum(dtype=jnp.float32) / max(mask.size, 1)

    return ErrorReport(
        sqnr_db=sqnr_db(w, values),
        clipped=share((position < low) | (position > high)),
        flushed=share(((to_bits(w) & MAGNITUDE) != 0) & ((to_bits(values) & MAGNITUDE) == 0)),
    )


def sqnr_db(w: jax.Array, values: jax.Array) -> jax.Array:
    """Compute the power of `w` over that of its error in `values`, in decibels."""
    unit = 1 / jnp.clip(jnp.abs(w).max(initial=0), 2.0**-120, 2.0**120)  # keeps squares in range
    signal = jnp.square(w * unit).sum()
    noise = jnp.square(w * unit - values * unit).sum()
    return jnp.where(noise == 0, jnp.inf, 10 * jnp.log10(signal / noise))


def limits(fmt: Format) -> tuple[float, float]:
    """Return the points half a step beyond each end of the range."""
    if isinstance(fmt, TableFormat):
        below, above = np.diff(fmt.values)[[0, -1]]
    elif isinstance(fmt, FloatFormat):
        exponent = max(np.floor(np.log2(fmt.max)), fmt.min_exponent)
        below = above = 2 ** (exponent - fmt.mantissa_bits)
    elif isinstance(fmt, PositFormat) and fmt.bits > 2:
        below = above = fmt.max - posits_around(0.75 * fmt.max, fmt)[0]
    else:
        below = above = fmt.smallest
    return float(fmt.min - below / 2), float(fmt.max + above / 2)
