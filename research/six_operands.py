# %% [markdown]
# # Which of the six operands can 4-bit training least afford?
#
# A layer's step has three products, with two operands each. Here a small byte-level language model
# trains with one of those operands in MXFP4 and the other five in float32, for each in turn.

# %% tags=["parameters"]
STEPS, SEEDS, WIDTH, BATCH = 1000, 3, 128, 256
ROUNDINGS: list = ["nearest_even", "stochastic"]
OPERANDS = [
    ("output", "activations"),
    ("output", "weights"),
    ("input_gradient", "gradients"),
    ("input_gradient", "weights"),
    ("weight_gradient", "activations"),
    ("weight_gradient", "gradients"),
]

# %%
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import numfmt as nf

# The text is the source of Python's own library, which every reader has.
files = sorted(Path(inspect.getfile(inspect)).parent.glob("*.py"))
text = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
CONTEXT, LAYERS = 8, 3


def windows(key: jax.Array, count: int) -> jax.Array:
    starts = jax.random.randint(key, (count, 1), 0, len(text) - CONTEXT)
    return jnp.asarray(text)[starts + jnp.arange(CONTEXT + 1)]


def initial(key: jax.Array) -> dict[str, jax.Array]:
    shapes = {
        "embedding": (256, WIDTH // CONTEXT),
        "blocks/up": (LAYERS, WIDTH, 2 * WIDTH),
        "blocks/down": (LAYERS, 2 * WIDTH, WIDTH),
        "head": (WIDTH, 256),
    }
    pairs = zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True)
    return {name: jax.random.normal(key, shape) / shape[-2] ** 0.5 for (name, shape), key in pairs}


def loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    """Predict each window's last byte from the others."""

    def block(x: jax.Array, weights: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        up, down = weights
        return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down, None

    x = 16 * params["embedding"][tokens[:, :-1]].reshape(len(tokens), WIDTH)
    x, _ = jax.lax.scan(block, x, (params["blocks/up"], params["blocks/down"]))
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, -1]).mean()


def final_losses(recipe: nf.Recipe) -> np.ndarray:
    """Train with each seed. Return the losses on fresh windows, under the same forward pass."""
    low = nf.training.transform(loss, {"blocks/*": recipe})
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        params, state, moments = carry
        _, grads, state = nf.training.value_and_grad(low)(params, state, windows(key, BATCH))
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), state, moments), None

    @jax.jit
    def run(key: jax.Array) -> jax.Array:
        first, held_out, data = jax.random.split(key, 3)
        params = initial(first)
        start = params, low.init(params, windows(data, BATCH)), optimizer.init(params)
        (params, state, _), _ = jax.lax.scan(step, start, jax.random.split(data, STEPS))
        return low(params, state, windows(held_out, 64 * BATCH))[0]

    return np.array([run(jax.random.key(seed)) for seed in range(SEEDS)])


# %% [markdown]
# The first recipe casts nothing. Each of the others overrides one operand of one product. Scales
# are rounded up, so that nothing clips and stochastic rounding is unbiased.

# %%
exact = nf.Recipe(input_gradient={"weights": None}, weight_gradient={"activations": None})
mxfp4 = nf.get_scheme("mxfp4", scale="ceil")
baseline = final_losses(exact)
costs = {}
for rounding in ROUNDINGS:
    for product, role in OPERANDS:
        recipe = exact.replace(**{product: {role: nf.training.Cast(mxfp4, rounding=rounding)}})
        costs[rounding, product, role] = 100 * (final_losses(recipe) / baseline - 1)

# %%
figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
for offset, rounding in enumerate(ROUNDINGS):
    found = np.array([costs[rounding, *operand] for operand in OPERANDS])
    places = np.arange(len(OPERANDS)) + 0.4 * offset - 0.2
    axes.barh(places, found.mean(1), 0.4, label=rounding.replace("_even", ""))
    axes.plot(found, places, "k.", markersize=3)
labels = [f"{role} in the {product.replace('_', ' ')}" for product, role in OPERANDS]
axes.set_yticks(range(len(OPERANDS)), labels)
axes.invert_yaxis()
axes.set(xlabel="Loss over float32 (%); a dot for each seed", title="One operand in MXFP4")
axes.legend(frameon=False)

# %%
# Each operand is judged by the rounding that suits it better.
least = {
    label: min(costs[rounding, *operand].mean() for rounding in ROUNDINGS)
    for label, operand in zip(labels, OPERANDS, strict=True)
}
worst, second, *others = sorted(least, key=lambda label: least[label], reverse=True)
rest = max((least[label] for label in others), default=0)
noise = max(np.ptp(each) for each in costs.values())
conclusion = (
    f"With the better rounding for each operand, MXFP4 costs most for the {worst}: "
    f"{least[worst]:+.1f}% of loss after {STEPS:,} steps. Next come the {second}, at "
    f"{least[second]:+.1f}%. No other costs over {rest:+.1f}%. "
    f"These are means over {SEEDS} seeds, whose results differ by up to {noise:.1f} points."
)
print(conclusion)
