"""Recipes as values: roles, overrides, transforms and presets, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import numfmt as nf
from numfmt.training import Cast, Delayed, Hadamard, carry_over, dot_general
from tests.support import normal, relative_error
from tests.training import reference
from tests.training.test_dot import MATMUL, rounded, step

X, W, DY = normal(40, 48), normal(48, 24, seed=1), normal(40, 24, seed=2)
CEIL = nf.get_scheme("mxfp4", scale="ceil")


def assert_products(recipe, *expected):
    results, state = step(X, W, DY, recipe.init_dot())
    assert max(map(relative_error, results, expected)) < 1e-6
    return state


def test_each_of_the_six_operands_has_a_cast_of_its_own():
    own = nf.Scheme(nf.FloatFormat(3, 2, specials="finite"), block=8, scale_format="bf16")
    recipe = nf.Recipe(
        activations="int4",
        weights=own,
        gradients=jnp.bfloat16,
        input_gradient={"weights": "nf4"},
        weight_gradient={"activations": None, "gradients": "fp16"},
    )
    state = assert_products(
        recipe,
        rounded(X, "int4", 1) @ rounded(W, own, 0),
        np.float64(DY.astype(jnp.bfloat16)) @ rounded(W, "nf4", 1).T,
        X.T @ np.float64(DY.astype(np.float16)),
    )
    assert state.rhs.underflow == nf.error_report(W, nf.quantize(W, own, 0)).flushed
    assert state.grad.latest_amax == abs(DY).max() and state.grad.scale == 1


def test_without_a_gradient_cast_the_backward_pass_takes_what_the_forward_pass_saw():
    x, w = rounded(X, "fp8", 1), rounded(W, "fp8", 0)
    recipe = nf.Recipe(activations="fp8", weights="fp8", gradients=None)
    assert recipe == nf.CurrentScaling("row", backward=None)
    assert_products(recipe, x @ w, DY @ w.T, x.T @ DY)

    def product(w):
        return dot_general(X, w, MATMUL, state=recipe.init_dot())[0]

    assert relative_error(jax.jvp(product, (W,), (W,))[1], x @ W) < 1e-6


def test_a_hadamard_transform_on_one_operand_rotates_the_other_too():
    transform = Hadamard(32, signs=0x9E3779B9)
    recipe = nf.Recipe(
        activations=Cast("int8", hadamard=transform),
        weights="int8",
        gradients=Cast("int8", hadamard=transform),
        input_gradient={"weights": "forward"},
    )

    def cast(rows):
        return rounded(reference.rotated(rows, transform), "int8", 1)

    matrix = reference.rotated(np.eye(64), transform)
    seen = (cast(W.T) @ matrix.T)[:, :48].T
    expected = (
        cast(X) @ cast(W.T).T,
        cast(DY) @ reference.rotated(seen, transform).T,
        cast(X.T) @ cast(DY.T).T,
    )
    state = assert_products(recipe, *expected)
    assert state.lhs.latest_amax == abs(X).max()


@pytest.mark.parametrize("recipe", [nf.INT8Scaling(), nf.MXFP4Scaling()], ids=["int8", "mxfp4"])
def test_stochastic_presets_are_unbiased(recipe):
    dy = DY**3  # with outliers, which a scale might clip
    state, samples = recipe.init_dot(), []
    for _ in range(400):
        (_, *grads), state = step(X, W, dy, state)
        samples.append(grads)
    expected = dy @ W.T, X.T @ dy
    if recipe == nf.INT8Scaling():
        expected = dy @ rounded(W, "int8", 1).T, rounded(X, "int8", 0).T @ dy
    for each, mean in zip(zip(*samples, strict=True), expected, strict=True):
        # Independent, unbiased errors fall with the root of their number, to a twentieth.
        assert relative_error(np.mean(each, 0), mean) < relative_error(each[0], mean) / 17


def test_stochastic_operands_of_the_forward_pass_round_apart():
    noisy = Cast(CEIL, rounding="stochastic")
    state = nf.Recipe(activations=noisy, weights=noisy).init_dot()
    x = normal(32, 32)
    multiply = jax.jit(lambda state: dot_general(x, x.T, MATMUL, state=state))
    samples = []
    for _ in range(400):
        y, state = multiply(state)
        samples.append(np.diag(y))
    # With the same bits on both sides, each square would gain its rounding's variance.
    assert np.mean(np.mean(samples, 0) / np.diag(x @ x.T)) == pytest.approx(1, abs=0.004)


def test_each_role_has_a_window_of_its_own():
    recipe = nf.Recipe(
        activations=Cast("nvfp4", scaling=Delayed(3, margin=1)),
        weights="fp8",
        gradients=Cast("fp8-tensor", scaling=Delayed(2), hadamard=Hadamard(8, signs=0)),
    )
    state = recipe.init_dot()
    for _ in range(2):
        results, state = step(X, W, DY, state)
        assert max(map(relative_error, results, (X @ W, DY @ W.T, X.T @ DY))) < 0.13
    assert [len(each.history) for each in (state.lhs, state.rhs, state.grad)] == [3, 1, 2]
    rotated = [reference.rotated(dy, Hadamard(8, signs=0)) for dy in (DY, DY.T)]
    assert state.grad.amax == pytest.approx(max(abs(each).max() for each in rotated))
    q, _ = recipe.cast(X / 100, state.lhs)
    assert q.tensor_scale == pytest.approx(2 * abs(X).max() / (6 * 448))

    saved = serialization.from_bytes(recipe.init_dot(), serialization.to_bytes(state))
    carried = carry_over(saved, nf.DelayedScaling(4).init_dot())
    assert carried.lhs.history.tolist() == [abs(X).max()] * 2 + [0, 0]
    assert carried.rhs.amax == abs(W).max()


def test_presets_equal_the_recipes_that_spell_them_out():
    int8 = nf.Recipe(
        activations="int8", weights="int8", gradients=Cast("int8", rounding="stochastic")
    )
    assert {int8, nf.INT8Scaling(), dataclasses.replace(nf.INT8Scaling(3), seed=0)} == {int8}
    assert repr(int8) == (
        "Recipe(activations=int8, weights=int8, gradients=Cast(int8, rounding='stochastic'))"
    )
    assert nf.MXFP4Scaling().replace(gradients=None) == nf.MXFP4Scaling(backward=None)
    changed = nf.NVFP4Scaling().replace(gradients="mxfp8")
    assert changed.operands["weight_gradient", "gradients"] == Cast("mxfp8")
    assert nf.DelayedScaling(backward="bf16").gradients == nf.get_scheme("bf16")
    assert nf.Recipe(weights="int4") != nf.FakeQuantization("int4")
    assert dataclasses.replace(nf.FakeQuantization(), scheme="nf4") == nf.FakeQuantization("nf4")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": "int44x"}, "^weights: unknown scheme"),
        ({"weights": 3}, "^weights: "),
        ({"gradients": Cast("mxfp4", scaling="delayed")}, "^gradients: delayed scaling needs one"),
        ({"gradients": Cast("fp8", rounding="random")}, "^gradients: unknown rounding"),
        ({"gradients": Cast("fp8", scaling="late")}, "^gradients: scaling is"),
        ({"gradients": Cast(None, rounding="stochastic")}, "^gradients: .* has no scheme"),
        ({"activations": Cast("fp8", hadamard=24)}, "^activations: .* power of two"),
        ({"activations": Cast("fp8", hadamard=Hadamard(2, 4))}, "^activations: .* mask of 2"),
        ({"activations": "e8m0"}, "^activations: .* no negative values"),
        ({"weights": Cast("nvfp4", power_of_two=True)}, "^weights: power_of_two needs"),
        ({"weights": Cast("mxfp4", four_over_six=True)}, "^weights: four_over_six needs nvfp4"),
        ({"weights": Cast("fp8", row_scaled=True)}, "^weights: row_scaled needs"),
        ({"weights": Cast("nf4", transformer_engine=True)}, "^weights: Transformer Engine has no"),
        ({"output": {"gradients": "fp8"}}, "output product has activations and weights"),
        ({"output": {"weights": "forward"}}, "^weights in the output product: there is no earlier"),
        (
            {"weights": Cast("fp8", hadamard=16), "gradients": Cast("fp8", hadamard=32)},
            "^gradients and weights meet in the input_gradient product",
        ),
        (
            {
                "weights": Cast("fp8-tensor", scaling=Delayed(2)),
                "input_gradient": {"weights": Cast("fp8-tensor", scaling=Delayed(3))},
            },
            "^weights have one window",
        ),
    ],
)
def test_a_bad_combination_names_the_role(fields, message):
    with pytest.raises(ValueError, match=message):
        nf.Recipe(**fields)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    "recipe",
    [
        nf.INT8Scaling(),
        pytest.param(nf.NVFP4Scaling(), marks=pytest.mark.compiler),
        *(
            pytest.param(each(), marks=pytest.mark.thorough)
            for each in (nf.DelayedScaling, nf.BlockScaling, nf.MXFP8Scaling, nf.MXFP4Scaling)
        ),
    ],
    ids=lambda recipe: type(recipe).__name__,
)
def test_the_native_kernels_agree_with_xla(recipe):
    expected, expected_state = step(X, W, DY, recipe.init_dot(), implementation="xla")
    results, state = step(X, W, DY, recipe.init_dot())
    assert max(map(relative_error, results, expected)) < 3e-7
    jax.tree.map(np.testing.assert_array_equal, state, expected_state)
    assert "numfmt_scaled_matmul" in step.lower(X, W, DY, recipe.init_dot()).as_text()


def test_native_kernels_that_were_named_must_serve_every_operand():
    state = nf.INT8Scaling().replace(input_gradient={"weights": "nf4"}).init_dot()
    with pytest.raises(ValueError, match="do not cast the weights of the input_gradient product"):
        dot_general(X, W, MATMUL, state=state, implementation="native")
