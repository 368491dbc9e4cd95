# %% [markdown]
# # How far does a solver converge in each format and rounding mode?
#
# Gradient descent solves a linear system with every operation rounded. Its steps shrink as it
# converges. Rounding to nearest drops a step that is under half a last place, and the solver
# stalls. Stochastic rounding keeps such steps on average.

# %% tags=["parameters"]
SIZE, CONDITION, STEPS = 128, 100, 4000
FORMATS = ["bf16", "fp16", "posit16"]
ROUNDINGS: list = ["nearest_even", "toward_zero", "stochastic"]

# %%
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

rng = np.random.default_rng(0)
basis = np.linalg.qr(rng.standard_normal((SIZE, SIZE)))[0]
matrix = basis * np.geomspace(1 / CONDITION, 1, SIZE) @ basis.T
target = matrix @ rng.standard_normal(SIZE)


def iterates(a: jax.Array, b: jax.Array) -> jax.Array:
    """This is plain JAX, with no mention of a format."""

    def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        x = x + 0.25 * (b - a @ x)
        return x, x

    return jax.lax.scan(step, jnp.zeros_like(b), length=STEPS)[1]


def errors(name: str, rounding: Any) -> np.ndarray:
    """Each step's distance from the exact solution of the system as the format stores it."""
    a, b = (np.asarray(nf.round_to(each, name)) for each in (matrix, target))
    exact = np.linalg.solve(np.float64(a), np.float64(b))
    key = {"key": jax.random.key(0)} if rounding == "stochastic" else {}
    found = jax.jit(nf.emulate(iterates, name, rounding=rounding))(a, b, **key)
    return np.linalg.norm(np.asarray(found) - exact, axis=1) / np.linalg.norm(exact)


# %%
curves = {(name, rounding): errors(name, rounding) for name in FORMATS for rounding in ROUNDINGS}
floors = {case: float(np.median(curve[-STEPS // 10 :])) for case, curve in curves.items()}

# %%
figure, panels = plt.subplots(
    1, len(FORMATS), figsize=(10, 3.6), sharey=True, squeeze=False, layout="constrained"
)
for axes, name in zip(panels[0], FORMATS, strict=True):
    for rounding, style in zip(ROUNDINGS, ["-", "--", ":"], strict=False):
        axes.semilogy(curves[name, rounding], style, label=rounding.replace("_", " "))
    axes.set(title=name, xlabel="Step")
panels[0, 0].set_ylabel("Relative error")
panels[0, 0].legend(frameon=False)


# %%
def summary(rounding: str) -> str:
    return ", ".join(f"{floors[name, rounding]:.2%} in {name}" for name in FORMATS)


gains = [floors[name, "nearest_even"] / floors[name, "stochastic"] for name in FORMATS]
conclusion = (
    f"On a system of condition number {CONDITION}, gradient descent with rounding to nearest "
    f"stalls at an error of {summary('nearest_even')}. Stochastic rounding reaches "
    f"{summary('stochastic')}, which is {min(gains):.0f} to {max(gains):.0f} times as close."
)
print(conclusion)
