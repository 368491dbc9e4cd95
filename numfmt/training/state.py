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
from numfmt.training.casts import needs_no_scale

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
    """The scaling state of one tensor, which `recipe.init` makes.

    It is a pytree, and its leading axes may be stacked, scanned or vmapped.

    Attributes:
      history: the amaxes of earlier steps, newest first; zero until a step fills the place.
      amax: what delayed scaling maps to the largest element: the reduced history times
        `2**margin`.
      non_finite: how many steps had an infinite or NaN amax. They are kept out of `history`.
      element: the format that the tensor is cast to.

    Examples:
      >>> import numfmt as nf
      >>> recipe = nf.DelayedScaling()
      >>> q, state = recipe.cast(jnp.array([1e-9, 1.0, 2.0, 900.0]), recipe.init())
      >>> float(state.latest_amax), float(state.saturation), float(state.underflow)
      (900.0, 0.25, 0.25)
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
        if self.amax.ndim:
            figures.insert(0, f"stack={self.amax.shape}")
        return f"ScalingState({self.element.name}, {', '.join(figures)})"

    @property
    def _latest(self) -> jax.Array:
        """The counts of this step if it has had a cast, and otherwise those of the last step."""
        casts = self._this_step[..., counters.CASTS, None]
        return jnp.where(casts, self._this_step, self._last_step)

    def _share(self, field: int) -> jax.Array:
        return self._latest[..., field] / jnp.maximum(self._latest[..., counters.VALUES], 1)


def initial(element: Format, history: int) -> ScalingState:
    """Return a state that has seen nothing, with a window of `history` steps and a scale of 1."""
    return ScalingState(
        history=jnp.zeros(history, jnp.float32),
        amax=jnp.float32(element.max),
        non_finite=jnp.int32(0),
        _this_step=jnp.zeros(counters.SIZE, jnp.float32),
        _last_step=jnp.zeros(counters.SIZE, jnp.float32),
        element=element,
    )


def check_types(state: ScalingState) -> None:
    """Refuse a state that was cast, as by a `tree.map` over a model. Its counts would be wrong."""
    floats = state.history, state.amax, state._this_step, state._last_step
    for leaf in floats:
        if leaf.dtype != jnp.float32:
            raise TypeError(f"the scaling state was cast to {leaf.dtype}; cast only parameters")


def with_cast(state: ScalingState, cast: jax.Array) -> ScalingState:
    """Return `state` with the counts of one more cast in this step."""
    return dataclasses.replace(state, _this_step=counters.noted(state._this_step, cast))


def advanced(state: ScalingState, reduce: Callable[[jax.Array], jax.Array]) -> ScalingState:
    """End the step: its amax enters the window, from which `reduce` finds the next amax.

    A step that had no cast changes nothing.
    """
    if state.amax.ndim:
        return jax.vmap(lambda each: advanced(each, reduce))(state)
    step_amax = state._this_step[counters.AMAX]
    was_cast = state._this_step[counters.CASTS] > 0
    enters = was_cast & jnp.isfinite(step_amax)
    history = jnp.where(enters, jnp.append(step_amax, state.history[:-1]), state.history)
    amax = reduce(history)
    return ScalingState(
        history=history,
        amax=jnp.where(enters, next_or_same(amax, state.amax, state.element), state.amax),
        non_finite=state.non_finite + (was_cast & ~enters).astype(jnp.int32),
        _this_step=jnp.zeros_like(state._this_step),
        _last_step=state._latest,
        element=state.element,
    )


def next_or_same(reduced: jax.Array, amax: jax.Array, element: Format) -> jax.Array:
    """Return the amax that a reduced window gives, or the present one if it gives none."""
    if needs_no_scale(element):
        return amax
    return jnp.where(reduced > 0, usable_amax(reduced, element), amax)


def usable_amax(amax: jax.Array, element: Format) -> jax.Array:
    """Clip `amax` so that both the scale and its reciprocal are normal float32 numbers."""
    largest = min(element.max * 2.0**126, float(np.finfo(np.float32).max))
    return jnp.clip(amax, element.max * 2.0**-126, largest)
