"""A jaxpr's sums and products of many values, formed in an accumulator."""

from typing import Any

import jax

from numfmt.emulation.arithmetic import Arithmetic

_IN_ORDER = {"reduce_sum": "add", "cumsum": "add", "reduce_prod": "mul", "cumprod": "mul"}


def accumulated(
    eqn: Any, values: list[jax.Array], using: Arithmetic, seed: jax.Array | None
) -> jax.Array:
    """Compute a reduction of float32 operands. Return the accumulator's last value, as float32.

    Raises:
      ValueError: if the accumulator cannot form this reduction, with the reason.
    """
    raise NotImplementedError
