"""Catch a state that was forked or dropped, where JAX would sum or lose the gradients' amaxes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params, primitives

from numfmt.training import counters
from numfmt.training.dot_state import DotState

_COMBINING = {
    primitives.add_jaxvals_p,
    lax.add_p,
    lax.broadcast_in_dim_p,
    lax.cumsum_p,
    lax.dot_general_p,
    lax.mul_p,
    lax.scatter_add_p,
}


@jax.jit
def is_broken(probe: jax.Array, old: DotState, new: DotState) -> jax.Array:
    """Tell whether a state missed one of its uses.

    Every use shows in the probe's cotangent, but only those that were threaded show in the state.
    """
    threaded = new.lhs._this_step - old.lhs._this_step
    return (threaded != probe[..., 0])[..., counters.CASTS].any()


def checked(named: dict[str, jax.Array], backward: Jaxpr | None) -> list[jax.Array]:
    """Raise an error that names a broken state; under `jit`, when the step runs.

    `named` holds the result of `is_broken` for each state, and `backward` is the backward pass, if
    it is known. The flags come back, so that the caller can make its result depend on the check.
    """

    def complain(faults: np.ndarray) -> np.ndarray:
        if faults.any():
            first = np.nonzero(faults)[-1][0]
            raise ValueError(
                f"{list(named)[first]} was used without being threaded: pass "
                "the state that each dot_general returns to its next use, and return the last"
            )
        return faults

    def call(faults: jax.Array) -> jax.Array:
        return jax.pure_callback(complain, faults, faults, vmap_method="expand_dims") | faults

    faults = jnp.stack(list(named.values()))
    if not isinstance(faults, jax.core.Tracer):
        complain(np.asarray(faults))
    elif backward is None or _combines_probes(backward, set()):
        # A callback keeps a program out of the compilation cache, so only a suspect one gets it.
        faults = lax.cond(faults.any(), call, lambda faults: faults, faults)
    return list(jnp.unstack(faults))


def _combines_probes(jaxpr: Jaxpr, seen: set[int]) -> bool:
    """Tell whether anything shaped like a probe is summed or made up, and not just passed on."""
    seen.add(id(jaxpr))
    for equation in jaxpr.eqns:
        shapes = [getattr(result.aval, "shape", ())[-2:] for result in equation.outvars]
        reduces = "axes" in equation.params  # over array axes or mesh axes
        if (counters.SIZE, 1) in shapes and (reduces or equation.primitive in _COMBINING):
            return True
        for inner in jaxprs_in_params(equation.params):
            if id(inner) not in seen and _combines_probes(inner, seen):
                return True
    return False
