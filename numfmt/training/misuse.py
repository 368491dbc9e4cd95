"""Catch a state that was forked or dropped, where JAX would sum or lose the gradients' amaxes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params, primitives

from numfmt.training import counters
from numfmt.training.recipes import DotState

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
    """Every use shows in the cotangent, but only those that were threaded show in the state."""
    threaded = new.lhs._this_step - old.lhs._this_step
    return (threaded != probe[..., 0])[..., counters.CASTS].any()


def checked(named: dict[str, jax.Array], backward: Any) -> list[jax.Array]:
    """The faults, or an error that names the state; under `jit`, when the step runs."""

    def complain(faults: np.ndarray) -> np.ndarray:
        if faults.any():
            raise ValueError(
                f"{list(named)[np.nonzero(faults)[-1][0]]} was used without being threaded: pass "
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
    return [*jnp.unstack(faults)]


def _combines_probes(jaxpr: Any, seen: set[int]) -> bool:
    """Whether anything shaped like a probe is summed or made up, rather than just passed on."""
    seen.add(id(jaxpr))
    for equation in jaxpr.eqns:
        shapes = [getattr(result.aval, "shape", ())[-2:] for result in equation.outvars]
        reduces = "axes" in equation.params  # over array axes or mesh axes
        if (counters.SIZE, 1) in shapes and (reduces or equation.primitive in _COMBINING):
            return True
        if any(
            _combines_probes(j, seen)
            for j in jaxprs_in_params(equation.params)
            if id(j) not in seen
        ):
            return True
    return False
