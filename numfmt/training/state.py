"""The scaling state of one tensor."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.formats import Format
from numfmt.formats.printing import has_values, shown
from numfmt.quant.division import divide
from numfmt.quant.qarray import static
from numfmt.quant.serialization import serializable
from numfmt.training import counters

_PRINTED = {
    "scale": ".4g",
    "latest_amax": ".4g",
    "saturation": ".2%",
    "underflow": ".2%",
    "non_finite": ".0f",
}


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScalingState:
    """A pytree from `recipe.init`. Leading axes may be stacked, scanned or vmapped.

    Attributes:
      history: the amaxes of earlier steps, newest first; zero until a step fills the place.
      amax: what delayed scaling maps to the largest element: the reduced history times
        `2**margin`.
      non_finite: how many steps had an infinite or NaN amax. They are kept out of `history`.
      element: the format that the tensor is cast to.
    """

    history: jax.Array
    amax: jax.Array
    non_finite: jax.Array
    _this_step: jax.Array
    _last_step: jax.Array
    element: Format = static()

    @property
    def scale(self) -> jax.Array:
        """The stored scale of the next delayed cast. It starts at 1."""
        return divide(self.amax, self.element.max)

    @property
    def latest_amax(self) -> jax.Array:
        """The largest magnitude in this step so far, or else in the last; infinite for NaN."""
        return self._latest[..., counters.AMAX]

    @property
    def saturation(self) -> jax.Array:
        """The share of values beyond the format's range, in this step so far or else the last."""
        return self._share(counters.SATURATED)

    @property
    def underflow(self) -> jax.Array:
        """The share of values that became zero, in this step so far or else the last."""
        return self._share(counters.FLUSHED)

    def __repr__(self) -> str:
        if not all(map(has_values, jax.tree.leaves(self) or [None])):
            return f"ScalingState({self.element.name}, history={shown(self.history)})"
        with jax.ensure_compile_time_eval():  # it may be printed while something else is traced
            figures = [
                f"{name}={shown(getattr(self, name), spec)}" for name, spec in _PRINTED.items()
            ]
        stack = f", stack={self.amax.shape}" * bool(self.amax.ndim)
        return f"ScalingState({self.element.name}{stack}, {', '.join(figures)})"

    @property
    def _latest(self) -> jax.Array:
        return jnp.where(
            self._this_step[..., counters.CASTS, None], self._this_step, self._last_step
        )

    def _share(self, field: int) -> jax.Array:
        return self._latest[..., field] / jnp.maximum(self._latest[..., counters.VALUES], 1)


def initial(element: Format, history: int) -> ScalingState:
    window, this_step, last_step = (
        jnp.zeros(size, jnp.float32) for size in (history, counters.SIZE, counters.SIZE)
    )
    amax = jnp.float32(element.max)
    return ScalingState(window, amax, jnp.int32(0), this_step, last_step, element)


def check_types(state: ScalingState) -> None:
    """Refuse a state that was cast, as by a `tree.map` over a model. Its counts would be wrong."""
    floats = state.history, state.amax, state._this_step, state._last_step
    for leaf in floats:
        if leaf.dtype != jnp.float32:
            raise TypeError(f"the scaling state was cast to {leaf.dtype}; cast only parameters")


def with_cast(state: ScalingState, cast: jax.Array) -> ScalingState:
    return dataclasses.replace(state, _this_step=counters.noted(state._this_step, cast))


def advanced(state: ScalingState, reduce: Callable[[jax.Array], jax.Array]) -> ScalingState:
    """End the step. One with no cast changes nothing."""
    if state.amax.ndim:
        return jax.vmap(lambda each: advanced(each, reduce))(state)
    seen, used = state._this_step[counters.AMAX], state._this_step[counters.CASTS] > 0
    enters = used & jnp.isfinite(seen)
    history = jnp.where(enters, jnp.append(seen, state.history[:-1]), state.history)
    amax = reduce(history)
    return ScalingState(
        history,
        jnp.where(enters & (amax > 0), usable_amax(amax, state.element), state.amax),
        state.non_finite + (used & ~enters).astype(jnp.int32),
        jnp.zeros_like(state._this_step),
        state._latest,
        state.element,
    )


def usable_amax(amax: jax.Array, element: Format) -> jax.Array:
    """Keeps both the scale and its reciprocal normal float32 numbers."""
    largest = min(element.max * 2.0**126, float(np.finfo(np.float32).max))
    return jnp.clip(amax, element.max * 2.0**-126, largest)
