"""The CPU kernel that rounds a block in turn on several grids, to find each row's best."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import FloatFormat, Format, IntFormat, TableFormat
from numfmt.native import library
from numfmt.ptq.cholesky import Factor

_MOST_BITS, _LONGEST_TABLE = 8, 16


class Grids(NamedTuple):
    """Each is `(element - zero) * step - offset`. The fields broadcast to `[trials, rows]`."""

    step: jax.Array
    zero: jax.Array | int
    offset: jax.Array | int


def takes(element: Format) -> bool:
    """Whether the kernel can round to this format."""
    if isinstance(element, TableFormat):
        return len(element.values) <= _LONGEST_TABLE
    if isinstance(element, FloatFormat):
        is_usual = element.signed and element.subnormals and not element.flush_to_zero
        is_narrow = max(element.max, 1 / element.smallest) < 2.0**64
        return is_usual and is_narrow and element.mantissa_bits > 0 and element.bits <= _MOST_BITS
    return isinstance(element, IntFormat) and element.bits <= _MOST_BITS


def best_trial(
    w: jax.Array, shift: jax.Array, own: Factor, grids: Grids, element: Format
) -> tuple[jax.Array, jax.Array]:
    """Finds the grid of least output error for each row.

    Args:
      w: the block, as `[columns, rows]`.
      shift: what the blocks before add to it.
      own: the block's part of the factor, with its feedback transposed.
      grids: those to try.
      element: a format that the kernel `takes`.

    Returns:
      The number of each row's grid; and the values, after feedback, that were rounded to it.
    """
    table = np.array(element.values, np.float32) if isinstance(element, TableFormat) else None
    # Integers are the subnormals of a float whose least normal value is past their range.
    mantissa_bits = min_exponent = _MOST_BITS
    if isinstance(element, FloatFormat):
        mantissa_bits, min_exponent = element.mantissa_bits, element.min_exponent
    shifter = 1.5 * 2.0 ** (23 - mantissa_bits)
    settings = float(element.min), float(element.max), 2.0**min_exponent, shifter
    fields = [jnp.broadcast_to(jnp.asarray(each, jnp.float32), grids.step.shape) for each in grids]
    results = (
        jax.ShapeDtypeStruct(w.shape[1:], jnp.int32),
        jax.ShapeDtypeStruct(w.shape, jnp.float32),
    )
    operands = w, shift, own.feedback, own.costs, *fields, table
    return library.call("rounding_trials", results, operands, settings)
