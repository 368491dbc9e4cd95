"""Which scales and random bits a product uses, and what its state then reports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from numfmt.training import carry_over, dot_general, transform, value_and_grad
from tests.support import normal, relative_error
from tests.training.test_dot import MATMUL, step
from tests.training.test_recipes import RECIPES

X, W, DY = normal(16, 32), normal(32, 16, seed=1), normal(16, 16, seed=2)


def loss(w, x):
    return jnp.square(x @ w).mean()


@pytest.mark.parametrize("name", list(RECIPES)[::-1])
@pytest.mark.sampled(1)
def test_each_expert_has_its_own_scales(name):
    sizes = np.float32([1, 1e-7, 1])
    w = normal(3, 32, 16) * sizes[:, None, None]
    x = normal(48, 32, seed=1) * np.repeat(sizes[[1, 0, 0]], 16)[:, None]
    dy = normal(48, 16, seed=2) * np.repeat(sizes[[0, 0, 1]] ** 2, 16)[:, None]

    def experts(operands):
        y = lax.ragged_dot(operands["x"], operands["w"], jnp.array([16, 16, 16]))
        return (y * dy).sum(), y

    low, operands = transform(experts, RECIPES[name], has_aux=True), {"x": x, "w": w}
    run, state = jax.jit(value_and_grad(low, has_aux=True)), low.init(operands)
    expected = jax.grad(experts, has_aux=True)(operands)
    for _ in range(2):  # the second step has a delayed scale
        (_, y), grads, state = run(operands, state)
        for found, dense in zip(*map(jax.tree.leaves, ((grads, y), expected)), strict=True):
            errors = map(relative_error, found.reshape(3, -1), dense.reshape(3, -1))
            assert max(errors) < (0.3 if name == "nvfp4" else 0.08)
    assert state["w"].rhs.latest_amax == abs(w).max()


@pytest.mark.parametrize(
    "recipe",
    [nf.DelayedScaling(2, forward="int8", backward="int8"), nf.DelayedScaling(2)],
    ids=["int8", "fp8"],
)
def test_the_first_delayed_step_has_gradients(recipe):
    w, dy = W / 20, DY * 1e-8
    results, _ = step(X, w, dy, recipe.init_dot())
    assert max(map(relative_error, results, (X @ w, dy @ w.T, X.T @ dy))) < 0.08
    assert relative_error(nf.dequantize(recipe.cast(w, recipe.init())[0]), w) < 0.04


def test_lanes_that_share_a_state_round_apart():
    def lanes(x, state):
        multiply = lambda x: dot_general(x, W, MATMUL, state=state)  # noqa: E731
        y, state = jax.vmap(jax.vmap(multiply, 0, (0, None)), 0, (0, None))(x)
        return (y * DY).sum(), state

    grads = jax.jit(value_and_grad(lanes))(np.tile(X, (2, 2, 1, 1)), RECIPES["nvfp4"].init_dot())[1]
    assert len(np.unique(grads.reshape(4, -1), axis=0)) == 4


def test_layers_whose_states_have_one_seed_round_apart():
    state = RECIPES["nvfp4"].init_dot()
    first, second = (step(X * size, W, DY, state)[0][1] for size in (1, 2))
    assert relative_error(first, second) > 0.1


def assert_reports(state, x, q):
    report = nf.error_report(x, q)
    assert report.clipped > 0 and report.flushed > 0 and state.latest_amax == abs(x).max()
    np.testing.assert_allclose([state.saturation, state.underflow], report[1:], rtol=1e-6)


def test_fake_quantization_counts_what_error_report_finds():
    recipe = nf.FakeQuantization("mxfp4", "mxfp4")
    low = transform(lambda w, x: (x @ w * DY).sum(), recipe)
    transformed = jax.jit(value_and_grad(low))(W, low.init(W, X), X)[2]["params"]
    for state in transformed, step(X, W, DY, recipe.init_dot())[1]:
        assert_reports(state.lhs, X, nf.quantize(X, "mxfp4"))
        assert_reports(state.rhs, W, nf.quantize(W, "mxfp4", 0))
        assert state.grad.latest_amax == abs(DY).max()
    assert_reports(recipe.cast(X, recipe.init())[1], X, nf.quantize(X, "mxfp4"))


def test_fake_quantization_counts_each_layer_of_a_scan():
    def stack(ws, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0].sum()

    ws, low = normal(2, 32, 32), transform(stack, nf.FakeQuantization("mxfp4"))
    states = jax.jit(value_and_grad(low))(ws, low.init(ws, X), X)[2]["params"]
    for index, w in enumerate(ws):
        layer = jax.tree.map(lambda leaf: leaf[index], states)  # noqa: B023
        assert_reports(layer.rhs, w, nf.quantize(w, "mxfp4", 0))
    assert states.lhs.latest_amax[0] == abs(X).max()


def test_the_state_of_another_recipe_is_refused_until_it_is_carried_over():
    old = transform(loss, nf.DelayedScaling(4))
    new = transform(loss, nf.DelayedScaling(2, margin=1, forward="e5m2"))
    state, run = old.init(W, X), jax.jit(value_and_grad(old))
    for size in 8, 2, 1:
        state = run(W, state, size * X)[2]
    with pytest.raises(ValueError, match=r"made for DelayedScaling\(history=4.*history=2"):
        new(W, state, X)
    with pytest.raises(ValueError, match=r"made for DelayedScaling.*here is BlockScaling"):
        nf.BlockScaling().advance(state)
    carried, amax = carry_over(state, new.init(W, X)), abs(X).max()
    assert carried["params"].lhs.history.tolist() == [amax, 2 * amax]
    assert carried["params"].lhs.scale == 4 * amax / np.float32(57344)
    assert relative_error(new(W, carried, X)[0], loss(W, X)) < 0.1
    with pytest.raises(ValueError, match="no scaling state has the same path"):
        carry_over({"other": state["params"]}, carried)


@pytest.mark.parametrize(
    "use",
    [
        lambda recipe, state: recipe.cast(X, state.lhs),
        lambda recipe, state: nf.training.advance(state),
        lambda recipe, state: dot_general(X, W, MATMUL, state=state),
        lambda recipe, state: value_and_grad(lambda w, state: (w.sum(), state))(W, state),
        lambda recipe, state: transform(loss, recipe)(W, {"params": state}, X),
        lambda recipe, state: carry_over(state, recipe.init_dot()),
    ],
)
@pytest.mark.parametrize(
    "recipe", [nf.DelayedScaling(2), nf.FakeQuantization()], ids=["delayed", "fake"]
)
def test_a_state_that_was_cast_is_refused(recipe, use):
    state = jax.tree.map(
        lambda a: a.astype(jnp.bfloat16) if a.dtype == jnp.float32 else a, recipe.init_dot()
    )
    with pytest.raises(TypeError, match="cast to bfloat16"):
        use(recipe, state)
