"""Where delayed scaling does not pay: a gradient whose size changes faster than its window."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numfmt.quant import dequantize
from numfmt.training import CurrentScaling, DelayedScaling, Recipe

_BEFORE, _AFTER = 32, 128  # steps
_AGE = np.arange(-_BEFORE, _AFTER)
# The size of the gradient at each step.
SHOCKS = {
    "spike of 100x": np.where(_AGE == 0, 100.0, 1),
    "spike of 10^9x": np.where(_AGE == 0, 1e9, 1),
    "shift up 4x": np.where(_AGE >= 0, 4.0, 1),
    "shift down 10^9x": np.where(_AGE >= 0, 1e-9, 1),
    "growth of 1.5x a step": 1.5 ** _AGE.clip(0, 32),
}
SETTINGS: dict[str, Recipe] = {
    "current": CurrentScaling(),
    "history 1": DelayedScaling(1),
    "history 16": DelayedScaling(16),
    "history 1024": DelayedScaling(1024),
    "history 16, margin 2": DelayedScaling(16, margin=2),
}
HARM = 0.08  # relative error; rounding to E5M2 alone gives 0.053


def cast_errors(recipe: Recipe, sizes: np.ndarray) -> np.ndarray:
    """The relative error of an E5M2 cast of Gaussian values, at each step from the shock on."""

    def step(state: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        noise, size = inputs
        q, state = recipe.cast(noise * size, state)
        error = jnp.linalg.norm(dequantize(q) / size - noise) / jnp.linalg.norm(noise)
        return recipe.advance(state), error

    noise = jax.random.normal(jax.random.key(0), (len(sizes), 4096))
    errors = jax.lax.scan(step, recipe.init("e5m2"), (noise, jnp.asarray(sizes, jnp.float32)))[1]
    return np.asarray(errors)[_BEFORE:]


def harm_table() -> list[dict[str, Any]]:
    rows = []
    for shock, sizes in SHOCKS.items():
        for setting, recipe in SETTINGS.items():
            errors = cast_errors(recipe, sizes)
            harm = {"harmed_steps": int((errors > HARM).sum()), "worst_error": float(errors.max())}
            rows.append({"shock": shock, "scaling": setting, "steps": len(errors), **harm})
    return rows
