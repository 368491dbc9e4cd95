"""The runs whose states are in `released/`. Commit 8cd842d wrote them by running this module.

The states are those after `STEPS` steps, saved with Flax and with Orbax. `expected.msgpack` holds
what that commit computed in the next step.
"""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import serialization

import numfmt as nf

FOLDER = Path(__file__).with_name("released")
STEPS = 5
GRADIENTS = np.random.default_rng(0).standard_normal((STEPS + 1, 256, 2), np.float32)
GRADIENTS[..., 1] *= 1e-3
PARAMS = {"w": GRADIENTS[0]}
X = GRADIENTS[:4, :16, 0]

# These keep the structure that they were saved with.
UNCHANGED = {
    "adamw": lambda: nf.optim.quantize_state(optax.adamw(1.0)),
    "int8": lambda: nf.optim.quantize_state(optax.adam(1.0), "int8"),
    "positive_momentum": lambda: nf.optim.quantize_state(
        optax.chain(optax.stateless(lambda g, _: jax.tree.map(abs, g)), optax.trace(0.9))
    ),
}
# These had arrays rounded that are now left as they are.
MIGRATED = {
    "centered": lambda: nf.optim.quantize_state(optax.rmsprop(1.0, centered=True)),
    "accumulating": lambda: nf.optim.quantize_state(optax.MultiSteps(optax.adam(1.0), 3)),
}
RECIPES = {
    "delayed": nf.DelayedScaling(history=4),
    "nvfp4": nf.NVFP4Scaling(),
    "fake": nf.FakeQuantization("mxfp4"),
}


def initial(optimizers):
    return {name: make().init(PARAMS) for name, make in optimizers.items()}


def stepped(optimizers, states, index):
    """The updates and the new states, each by name."""
    gradient = {"w": GRADIENTS[index]}
    results = {n: make().update(gradient, states[n], PARAMS) for n, make in optimizers.items()}
    return tuple({name: pair[side] for name, pair in results.items()} for side in (0, 1))


def low_precision_loss(recipe):
    return nf.training.transform(lambda w, x: (jax.nn.tanh(x @ w) ** 2).mean(), recipe)


def write():
    import orbax.checkpoint as ocp

    trees, expected = {}, {}
    for name, optimizers in {"unchanged": UNCHANGED, "migrated": MIGRATED}.items():
        states = initial(optimizers)
        for index in range(STEPS):
            states = stepped(optimizers, states, index)[1]
        trees[name] = states
        expected |= stepped(optimizers, states, STEPS)[0]
    trees["training"] = {}
    for name, recipe in RECIPES.items():
        low = low_precision_loss(recipe)
        step = jax.jit(nf.training.value_and_grad(low))
        trees["training"][name] = step(X.T, low.init(X.T, X), X)[2]
        expected[name] = step(X.T, trees["training"][name], X)[:2]
    for name, tree in trees.items():
        (FOLDER / f"{name}.msgpack").write_bytes(serialization.to_bytes(tree))
    (FOLDER / "expected.msgpack").write_bytes(serialization.to_bytes(expected))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "unchanged", [trees["unchanged"], trees["training"]])
        checkpointer.save(FOLDER / "migrated", trees["migrated"])


if __name__ == "__main__":
    write()
