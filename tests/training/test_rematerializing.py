"""`jax.checkpoint` saves a low-precision product exactly where it would save a dot."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import checkpoint_policies as policies

import numfmt as nf
from numfmt.training import dot_general, transform, value_and_grad
from tests.support import normal
from tests.training.test_dot import MATMUL

X, W = normal(8, 32), normal(32, 16, seed=1)
RECIPE = nf.CurrentScaling()


def products_in(step, *arguments):
    text = jax.jit(step).lower(*arguments).compile().as_text()
    return text.count('custom_call_target="numfmt_scaled_matmul"') + text.count(" dot(")


@pytest.mark.parametrize(
    ("policy", "batched", "implementation", "expected"),
    [
        (policies.dots_saveable, True, "xla", 2),
        pytest.param(
            policies.dots_with_no_batch_dims_saveable, False, None, 2, marks=pytest.mark.compiler
        ),
        (policies.dots_with_no_batch_dims_saveable, True, "xla", 3),
        (policies.nothing_saveable, False, None, 3),
    ],
)
def test_a_policy_decides_as_for_a_dot(policy, batched, implementation, expected):
    x, w = (jnp.stack([each, 2 * each]) if batched else each for each in (X, W))
    dimensions = (((2,), (1,)), ((0,), (0,))) if batched else MATMUL

    @functools.partial(jax.checkpoint, policy=policy)
    def loss(w, state):
        y, state = dot_general(x, w, dimensions, state=state, implementation=implementation)
        return jnp.sin(y).sum(), state

    # The output and the weight's gradient take one product each.
    assert products_in(value_and_grad(loss), w, RECIPE.init_dot()) == expected


def test_a_transformed_function_keeps_its_policy():
    loss = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policies.dots_saveable)
    low = transform(loss, RECIPE)
    assert products_in(value_and_grad(low), W, low.init(W, X), X) == 2
