"""Ragged products: each expert's results are those of a product of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from numfmt.training import ragged_dot, value_and_grad
from tests.support import normal, relative_error
from tests.training.test_dot import step

SIZES = np.array([70, 0, 9, 17])  # and four rows that belong to no group
X, W, DY = normal(100, 32) ** 3, normal(4, 32, 16, seed=1), normal(100, 16, seed=2) ** 3


@jax.jit
def ragged_step(x, w, dy, state):
    def loss(operands, state):
        y, state = ragged_dot(*operands, SIZES, state=state)
        return (y * dy).sum(), state, y

    (_, y), (dx, dw), state = value_and_grad(loss, has_aux=True)((x, w), state)
    return (y, dx, dw), state


@pytest.mark.parametrize(
    "recipe",
    [
        nf.CurrentScaling("row"),
        nf.NVFP4Scaling(stochastic=False),
        pytest.param(nf.CurrentScaling(backward=None), marks=pytest.mark.thorough),
        pytest.param(nf.BlockScaling(), marks=pytest.mark.thorough),
    ],
    ids=["row", "nvfp4", "forward only", "block"],
)
@pytest.mark.sampled(1)
def test_each_expert_gets_the_products_that_it_would_get_alone(recipe):
    (y, dx, dw), state = ragged_step(X, W, DY, recipe.init_dot())
    for expert in 0, 2, 3:
        rows = slice(SIZES[:expert].sum(), SIZES[: expert + 1].sum())
        # Rows of zeros change no scale, and give every expert one shape to compile.
        x, dy = (np.pad(each[rows], ((0, 70 - SIZES[expert]), (0, 0))) for each in (X, DY))
        alone, _ = step(x, W[expert], dy, recipe.init_dot())
        expected = alone[0][: SIZES[expert]], alone[1][: SIZES[expert]], alone[2]
        assert max(map(relative_error, (y[rows], dx[rows], dw[expert]), expected)) < 1e-6
    assert not (y[96:].any() or dx[96:].any() or dw[1].any())
    assert state.grad.latest_amax == abs(DY[:96]).max()


def test_forward_mode_is_that_of_the_dense_product():
    def product(w):
        return ragged_dot(X, w, SIZES, state=nf.CurrentScaling().init_dot())[0]

    tangent = jax.jit(lambda w: jax.jvp(product, (w,), (w,))[1])(W)
    assert relative_error(tangent, lax.ragged_dot(X, W, jnp.asarray(SIZES))) < 1e-6


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"not \(100, 32\), \(4, 32, 16\) and \(3,\)"):
        ragged_dot(X, W, SIZES[:3], state=nf.INT8Scaling().init_dot())
