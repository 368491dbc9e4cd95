"""States that an earlier release saved still load, and resume as that release did."""

import jax
import pytest
from flax import serialization

import numfmt as nf
from numfmt.testing import assert_bit_identical
from tests.optim.released_runs import (
    FOLDER,
    MIGRATED,
    RECIPES,
    STEPS,
    UNCHANGED,
    X,
    initial,
    low_precision_loss,
    stepped,
)
from tests.support import relative_error


def read(name, target=None):
    data = (FOLDER / f"{name}.msgpack").read_bytes()
    if target is None:
        return serialization.msgpack_restore(data)
    return serialization.from_bytes(target, data)


def training_states():
    return {name: low_precision_loss(recipe).init(X.T, X) for name, recipe in RECIPES.items()}


@pytest.mark.parametrize(("file", "optimizers"), [("unchanged", UNCHANGED), ("migrated", MIGRATED)])
def test_optimizers_resume_from_flax(file, optimizers):
    target = jax.eval_shape(lambda: initial(optimizers))
    step = jax.jit(lambda states: stepped(optimizers, states, STEPS))
    updates, states = step(read(file, target))
    for name, update in updates.items():
        assert relative_error(update["w"], read("expected")[name]["w"]) < 1e-5
    assert jax.tree.structure(states) == jax.tree.structure(target)


@pytest.mark.parametrize("name", RECIPES)
def test_training_resumes_from_flax(name):
    state = read("training", training_states())[name]
    step = jax.jit(nf.training.value_and_grad(low_precision_loss(RECIPES[name])))
    value, grads, _ = step(X.T, state, X)
    expected_value, expected_grads = read("expected")[name].values()
    assert value == pytest.approx(expected_value, 1e-5)
    # NVFP4 draws other random bits than it did.
    assert relative_error(grads, expected_grads) < (0.4 if name == "nvfp4" else 1e-5)


def test_orbax_gives_the_states_that_flax_does():
    ocp = pytest.importorskip("orbax.checkpoint")
    targets = [initial(UNCHANGED), training_states()]
    with ocp.StandardCheckpointer() as checkpointer:
        optimizers, training = checkpointer.restore(FOLDER / "unchanged", targets)
        stored = checkpointer.restore(FOLDER / "migrated")
    assert_bit_identical(optimizers, read("unchanged", targets[0]))
    assert_bit_identical(training, read("training", targets[1]))
    migrated = [nf.optim.restore_state(initial(MIGRATED), s) for s in (stored, read("migrated"))]
    assert_bit_identical(*migrated)


def test_a_checkpoint_of_another_optimizer_is_refused():
    stored, targets = read("unchanged"), jax.eval_shape(lambda: initial(UNCHANGED))
    with pytest.raises(ValueError, match=r"_scale is stored as float32\[2, 1\], but the target"):
        nf.optim.restore_state(targets["adamw"], stored["int8"])
    with pytest.raises(ValueError, match="the stored state lacks inner/0/count"):
        nf.optim.restore_state(targets["adamw"], stored["positive_momentum"])
    with pytest.raises(ValueError, match="no place for the stored int8/count"):
        nf.optim.restore_state({"adamw": targets["adamw"]}, stored)
