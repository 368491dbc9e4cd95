# %% [markdown]
# # When does delayed scaling pay, and when does it fail?
#
# A delayed scale is known before its tensor is, so a cast need not wait for a pass over the tensor,
# or for a maximum over devices. The price is a guess. Here it casts Gaussian gradients to E5M2.

# %% tags=["parameters"]
STEPS, VALUES = 400, 4096

# %%
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import numfmt as nf

recipes = {
    "current": nf.CurrentScaling(),
    "history 1": nf.DelayedScaling(1),
    "history 16": nf.DelayedScaling(16),
    "history 16, margin 2": nf.DelayedScaling(16, margin=2),
    "history 1024": nf.DelayedScaling(1024),
}
rng = np.random.default_rng(0)
noise = rng.standard_normal((STEPS, VALUES), np.float32)


@functools.partial(jax.jit, static_argnums=0)
def errors(recipe: nf.training.Recipe, sizes: jax.Array) -> jax.Array:
    """Each step's relative error, for a gradient of these sizes."""

    def step(state: nf.training.ScalingState, gradient: jax.Array) -> tuple:
        q, state = recipe.cast(gradient, state)
        error = jnp.linalg.norm(nf.dequantize(q) - gradient) / jnp.linalg.norm(gradient)
        return recipe.advance(state), error

    return jax.lax.scan(step, recipe.init("e5m2"), sizes[:, None] * noise)[1]


# %% [markdown]
# First the gradient's size jitters from step to step. Then it is steady, but for one huge step.

# %%
jitters, wander, shock = np.arange(0, 5.1, 0.25), rng.standard_normal(STEPS), STEPS // 4
jittered = {
    name: np.array([errors(recipe, 2 ** (each * wander))[shock:].mean() for each in jitters])
    for name, recipe in recipes.items()
}
age = np.arange(STEPS) - shock
spiked = {name: errors(recipe, np.where(age == 0, 1e9, 1)) for name, recipe in recipes.items()}

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, style in zip(recipes, ["-", "-.", "--", ":", (0, (6, 4))], strict=True):
    left.plot(jitters, jittered[name], linestyle=style, label=name)
    right.plot(age, spiked[name], linestyle=style)
left.set(xlabel="Jitter (standard deviation of log2 size)", ylabel="Mean relative error")
left.set(title="A size that jitters", ylim=0)
right.set(xlabel="Steps since the spike", ylabel="Relative error", xlim=(-5, 30), ylim=0)
right.set_title("One step that is 10^9 times as large")
figure.legend(loc="outside lower center", ncols=5, frameon=False)


# %%
def tolerated(name: str) -> str:
    """The largest jitter at which the error is within a tenth of current scaling's."""
    return f"{2 ** jitters[jittered[name] < 1.1 * jittered['current']].max():.1f}x"


def harmed(name: str) -> int:
    return int((spiked[name] > 1.5 * spiked["current"])[shock:].sum())


conclusion = (
    f"On a steady gradient, a delayed cast is off by {jittered['history 16'][0]:.4f}, against "
    f"{jittered['current'][0]:.4f} for current scaling. It stays within a tenth of that up to a "
    f"jitter of {tolerated('history 1')} with a history of 1, {tolerated('history 16')} with 16, "
    f"and {tolerated('history 16, margin 2')} with a margin of 2 as well. A window also remembers "
    f"a spike, and flushes what follows: a history of 16 spoils {harmed('history 16')} steps, and "
    f"one of 1024 spoils {harmed('history 1024')} of the {STEPS - shock} that were left."
)
print(conclusion)
