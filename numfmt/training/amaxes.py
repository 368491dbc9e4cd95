"""The amax that sets the scale of a whole tensor, under current and under delayed scaling."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numfmt.formats import FloatFormat, Format
from numfmt.formats.bits import INFINITY, from_bits, to_bits
from numfmt.formats.registry import E4M3, E5M2
from numfmt.native.launch import in_mesh_order, varying, varying_along
from numfmt.quant import platforms
from numfmt.training.casts import Cast
from numfmt.training.state import usable_amax

_FRACTION = np.uint32(2**23 - 1)  # of a float32


class Context(NamedTuple):
    """What a cast knows about its tensor, beside the values.

    Attributes:
      amax: the state's delayed amax. `shard_map` devices that share it also share a current one.
      is_gradient: whether the tensor is a gradient.
      in_batch: whether other matrices, such as other experts, share the state.
      foreign: whether the state's window holds the amaxes of some other tensor.
      over_tiles: for one tile of a group's rows, the function that takes amaxes to the largest of
        each among the group's tiles.
    """

    amax: jax.Array
    is_gradient: bool = False
    in_batch: bool = False
    foreign: bool = False
    over_tiles: Callable[[jax.Array], jax.Array] = lambda amaxes: amaxes


def shared(amax: jax.Array, context: Context) -> jax.Array:
    """Return the amax over all the parts of a tensor. A part that is not finite counts as 0."""
    amax = context.over_tiles(jnp.where(jnp.isfinite(amax), amax, 0))
    # Devices may hold different matrices of a batch, so there they must not agree on one amax.
    axes = () if context.in_batch else in_mesh_order(varying(amax) - varying(context.amax))
    return lax.pmax(amax, axes) if axes else amax


def for_cast(measure: Callable[[], jax.Array], cast: Cast, context: Context) -> jax.Array:
    """Return the value that a cast maps to its largest. `measure` finds this part's own amax."""
    assert cast.scheme is not None
    element = cast.scheme.element
    if cast.delayed:
        return _delayed(lambda: shared(measure(), context), cast, context)
    amax = shared(measure(), context)
    if cast.scheme.two_level:
        return amax
    return jnp.where(amax > 0, usable_amax(amax, element), element.max)


def _delayed(current: Callable[[], jax.Array], cast: Cast, context: Context) -> jax.Array:
    """Return the delayed amax, or one that suits the tensor where the window cannot."""
    assert cast.scheme is not None
    element = cast.scheme.element

    def fitted() -> jax.Array:
        return _fitted(current(), context.amax, element)

    if context.foreign:
        return fitted()
    # FP8's range holds activations and weights at the first scale, which is 1. Gradients are often
    # far below it, and under that scale an integer format flushes all that is below 0.5.
    starts_at_one = element in (E4M3, E5M2) and not (cast.scheme.two_level or context.is_gradient)
    is_first = context.amax == element.max
    if context.in_batch:  # One matrix may be far below the rest.
        own = fitted()
        lowered = jnp.minimum(varying_along(varying(own), context.amax), own)
        return lowered if starts_at_one else jnp.where(is_first, own, lowered)
    if starts_at_one:
        return context.amax
    # The amax may be a collective. XLA's CPU runtime does not order one in a branch against those
    # outside it, so the devices could each wait in a different one.
    return platforms.on_platforms(
        cpu=lambda: jnp.where(is_first, fitted(), context.amax),
        default=lambda: lax.cond(is_first, fitted, lambda: context.amax),
    )


def _fitted(current: jax.Array, delayed: jax.Array, element: Format) -> jax.Array:
    """Return an amax that suits a tensor whose own is `current`, in place of the delayed one.

    For a float format it is the delayed amax times a power of two. A value that is in the normal
    range under both then rounds to the same number, as it does in Transformer Engine.
    """
    fitted = current
    if isinstance(element, FloatFormat):
        exponent = to_bits(current) & INFINITY
        fraction = to_bits(delayed) & _FRACTION
        fitted = from_bits(exponent | fraction)
        fitted = jnp.where(fitted < current, 2 * fitted, fitted)
    return jnp.where(current > 0, usable_amax(fitted, element), delayed)
