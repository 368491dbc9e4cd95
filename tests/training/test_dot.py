"""The three products, against float64 and against Flax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.linen import fp8_ops
from jax import lax

import numfmt as nf
from numfmt.training import dot_general, value_and_grad
from tests.support import normal, relative_error
from tests.training import reference
from tests.training.test_recipes import RECIPES

MATMUL = ((1,), (0,)), ((), ())


@functools.partial(jax.jit, static_argnames=("dimensions", "implementation"))
def step(x, w, dy, state, dimensions=MATMUL, implementation=None):
    def loss(operands, state):
        y, state = dot_general(*operands, dimensions, state=state, implementation=implementation)
        return (y * dy).sum(), state, y

    (_, y), (dx, dw), state = value_and_grad(loss, has_aux=True)((x, w), state)
    return (y, dx, dw), state


def rounded(x, scheme, axis):
    return np.float64(nf.fake_quantize(x, scheme, axis))


@pytest.mark.parametrize(
    ("name", "inputs", "weights", "gradients"),
    [
        ("row", "fp8", "fp8", nf.get_scheme("fp8", element="e5m2")),
        ("block", nf.get_scheme("fp8", block=128), "fp8-block", nf.get_scheme("fp8", block=128)),
        ("mxfp8", *[nf.get_scheme("mxfp8", scale="ceil")] * 3),
    ],
)
@pytest.mark.sampled(2)
def test_each_operand_is_scaled_along_the_axis_it_contracts(name, inputs, weights, gradients):
    x, w, dy = normal(130, 140), normal(140, 150, seed=1), normal(130, 150, seed=2)
    results, state = step(x, w, dy, RECIPES[name].init_dot())
    expected = (
        rounded(x, inputs, 1) @ rounded(w, weights, 0),
        rounded(dy, gradients, 1) @ rounded(w, weights, 1).T,
        rounded(x, inputs, 0).T @ rounded(dy, gradients, 0),
    )
    assert max(map(relative_error, results, expected)) < 1e-6
    assert state.grad.latest_amax == abs(dy).max()


def test_nvfp4_gradients_are_unbiased():
    x, w, dy = normal(40, 32), normal(32, 48, seed=1), normal(40, 48, seed=2)
    state, samples = RECIPES["nvfp4"].init_dot(), []
    for _ in range(400):
        (y, *grads), state = step(x, w, dy, state)
        samples.append(grads)
    weights = rounded(w, nf.get_scheme("nvfp4", block=(16, 16)), 0)
    transform = state.recipe.operands["weight_gradient", "gradients"].hadamard
    rotated_x, rotated_dy = (reference.rotated(each.T, transform).T for each in (x, dy))
    expected = dy @ weights.T, rounded(rotated_x, "nvfp4", 0).T @ rotated_dy
    assert relative_error(y, rounded(x, "nvfp4", 1) @ weights) < 1e-6
    for each, mean in zip(zip(*samples, strict=True), expected, strict=True):
        assert relative_error(np.mean(each, 0), mean) < 0.012 < relative_error(each[0], mean) / 8


@pytest.mark.parametrize("name", ["current", "mxfp8"])
@pytest.mark.parametrize(
    ("lhs", "rhs", "dimensions"),
    [
        ((5, 2, 3, 4), (4, 6, 2, 5), (((3, 0), (0, 3)), ((1,), (2,)))),
        ((7,), (7,), (((0,), (0,)), ((), ()))),
        ((0, 3), (3, 2), MATMUL),
    ],
)
@pytest.mark.sampled(3)
def test_any_dimension_numbers(lhs, rhs, dimensions, name):
    rng = np.random.default_rng(0)
    draw = functools.partial(rng.choice, np.float32([-2, -1, 0, 1, 2]))  # exact in every recipe
    x, w = draw(lhs), draw(rhs)
    y, pull_back = jax.vjp(lambda x, w: lax.dot_general(x, w, dimensions), x, w)
    dy = jnp.asarray(draw(y.shape))
    results, _ = step(x, w, dy, RECIPES[name].init_dot(), dimensions)
    for actual, expected in zip(results, (y, *pull_back(dy)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(2)
def test_residuals_are_stored_in_low_precision(name):
    """Nearly all the memory of a long scan is what each step keeps for the backward pass."""
    x, steps = jnp.ones((128, 128), jnp.bfloat16), 2000

    def loss(x, state):
        def layer(x, _):
            return dot_general(x, x.T, MATMUL, state=state, update=False)[0], None

        return lax.scan(layer, x, length=steps)[0].sum()

    compiled = jax.jit(jax.grad(loss)).lower(x, RECIPES[name].init_dot()).compile()
    kept = compiled.memory_analysis().temp_size_in_bytes / steps
    if name == "mxfp8":  # in a loop, XLA on a CPU holds each E8M0 scale as a float32
        kept -= 3 * 2 * x.size / 32
    assert 0.5 < kept / (2 * x.size) < (0.6 if name == "nvfp4" else 1.05)


def test_fifty_steps_agree_with_flax():
    layer = fp8_ops.Fp8DirectDotGeneralOp(amax_history_length=8)
    theirs = layer.init(jax.random.key(0), normal(2, 2), normal(2, 2), MATMUL)
    ours = nf.DelayedScaling(8).init_dot()

    @jax.jit
    def flax_step(x, w, dy, variables):
        y, pull_back = jax.vjp(lambda v, x, w: layer.apply(v, x, w, MATMUL), variables, x, w)
        variables, *grads = pull_back(dy)
        return (y, *grads), variables

    for index, sizes in enumerate(np.exp(normal(50, 3))):
        shapes = (32, 64), (64, 48), (32, 48)
        x, w, dy = (normal(*shape, seed=3 * index + i) * sizes[i] for i, shape in enumerate(shapes))
        scales = {"input": ours.lhs.scale, "kernel": ours.rhs.scale, "output_grad": ours.grad.scale}
        results, ours = step(x, w, dy, ours)
        expected, theirs = flax_step(x, w, dy, theirs)
        for name, scale in scales.items():
            (stored,) = theirs[fp8_ops.OVERWRITE_WITH_GRADIENT][f"{name}_scale"]
            np.testing.assert_allclose(scale, stored, rtol=3e-7)
        # Flax divides where Transformer Engine multiplies, which can flip a tie.
        assert max(map(relative_error, results, expected)) < 2e-3


@pytest.mark.usefixtures("no_race")
@pytest.mark.parametrize("name", ["delayed", "block"])
@pytest.mark.parametrize(
    "implementation",
    [
        pytest.param("interpret", marks=pytest.mark.kernel),
        pytest.param("pallas", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ],
)
@pytest.mark.sampled(1)
def test_the_kernels_agree_with_xla(name, implementation):
    shapes = (128, 256), (256, 128), (128, 128)
    operands = [jnp.asarray(normal(*s, seed=i) ** 3, jnp.bfloat16) for i, s in enumerate(shapes)]
    state = step(*operands, RECIPES[name].init_dot(), implementation="xla")[1]
    expected, expected_state = step(*operands, state, implementation="xla")
    results, state = step(*operands, state, implementation=implementation)
    assert max(map(relative_error, results, expected)) < 2**-7
    jax.tree.map(np.testing.assert_array_equal, state, expected_state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "highest"}, "recipe sets the precision"),
        ({"implementation": "pallas"}, "bfloat16"),
        ({"state": nf.DelayedScaling().init()}, "init_dot"),
    ],
)
def test_mistakes_are_named(options, cause):
    options = {"state": nf.DelayedScaling().init_dot()} | options
    with pytest.raises((TypeError, ValueError), match=cause):
        dot_general(normal(2, 2), normal(2, 2), MATMUL, **options)
