"""Forward mode and second derivatives, against those of the dense function."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import numfmt as nf
from numfmt.training import dot_general, transform, value_and_grad
from tests.support import normal, relative_error
from tests.training.test_dot import MATMUL

X, W, V = normal(16, 32), normal(32, 32, seed=1) / 8, normal(32, 32, seed=2)


def loss(w, x):
    return jnp.square(jnp.tanh(x @ w)).sum()


def low_loss(recipe, loss=loss):
    low = transform(loss, recipe)
    state = low.init(W, X)
    return lambda w, x: low(w, state, x)[0]


def penalty(loss):
    return lambda w, x: jnp.square(jax.grad(loss, 1)(w, x)).sum()


def directional(function):
    return lambda w, x: jax.jvp(lambda w: function(w, x), (w,), (V,))[1]


DERIVATIVES = {
    "penalty": lambda loss: jax.grad(penalty(loss)),
    "forward over reverse": lambda loss: directional(jax.grad(loss)),
    "reverse over forward": lambda loss: jax.grad(directional(loss)),
    "forward over forward": lambda loss: directional(directional(loss)),
    "forward": lambda loss: lambda w, x: jax.jacfwd(lambda row: loss(w, row[None]))(x[0]),
}


def error(derivative, low, dense=loss, w=W):
    found, expected = (jax.jit(DERIVATIVES[derivative](f))(w, X) for f in (low, dense))
    return relative_error(found, expected)


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_each_derivative_is_near_the_dense_one(derivative):
    wide = nf.CurrentScaling(forward="e5m9", backward="e5m9")
    assert error(derivative, low_loss(wide)) < 0.005


@pytest.mark.parametrize(
    ("recipe", "bound"),
    [
        (nf.MXFP8Scaling(), 0.1),
        (nf.NVFP4Scaling(), 0.4),
        (nf.FakeQuantization("int8", "int8"), 0.03),
    ],
    ids=["mxfp8", "nvfp4", "fake"],
)
@pytest.mark.sampled(1)
def test_a_penalty_has_a_gradient_under_other_recipes(recipe, bound):
    assert error("penalty", low_loss(recipe)) < bound


def test_a_hessian_vector_product_through_scan_remat_and_a_batch():
    def deep(w, x):
        layer = jax.checkpoint(lambda x, _: (jnp.tanh(x @ jnp.stack([w, w / 2])), None))
        return jnp.square(lax.scan(layer, x.reshape(2, 8, 32), length=2)[0]).sum()

    recipe = nf.CurrentScaling(forward="e5m9", backward="e5m9")
    assert error("forward over reverse", low_loss(recipe, deep), deep) < 0.005


PACKED = nf.quantize(W, "int8", 0)


@pytest.mark.parametrize(
    "product",
    [
        lambda x: nf.fake_quantize(x, "int8") @ W,
        lambda x: nf.matmul(x, PACKED),
        lambda x: nf.transform(lambda w, x: x @ w, activations="int8")(PACKED, x),
    ],
    ids=["fake_quantize", "matmul", "activations"],
)
def test_a_scan_keeps_the_second_derivatives_of_other_operations(product):
    def scanned(gains, x):
        def layer(x, _):
            return jnp.tanh(product(x * nf.round_to(gains, "fp16"))), None

        return jnp.square(lax.scan(layer, x, length=2)[0]).sum()

    def dense(gains, x):
        for _ in range(2):
            x = jnp.tanh((x * gains) @ W)
        return jnp.square(x).sum()

    assert error("penalty", scanned, dense, V[:16]) < 0.05


def test_a_penalty_under_delayed_scaling_threads_its_state():
    def penalized(w, state):
        def critic(x):
            y, after = dot_general(x, w, MATMUL, state=state)
            return jnp.square(jnp.tanh(y)).sum(), after

        gradient, state = jax.grad(critic, has_aux=True)(X)
        return 1e-4 * jnp.square(gradient).sum(), state  # so the two gradients differ in size

    step, state = jax.jit(value_and_grad(penalized)), nf.DelayedScaling(2).init_dot()
    for _ in range(2):
        _, grads, state = step(W, state)
        assert relative_error(grads, 1e-4 * jax.grad(penalty(loss))(W, X)) < 0.15
    assert state.lhs.history.tolist() == [abs(X).max()] * 2 and state.grad.history.max() < 0.01


def test_forward_mode_needs_no_frozen_state():
    assert error("forward", low_loss(nf.DelayedScaling(2))) < 0.1


@pytest.mark.parametrize("activations", [None, "int8"])
def test_packed_weights_and_adapters_have_second_derivatives(activations):
    small = nf.quantize_tree(W, "int8", like=(loss, X))
    adapters = nf.init_lora(small, 2, jax.random.key(0), like=(loss, X))
    a, b = adapters["params"].a, jnp.asarray(normal(1, 32, 2)) / 10

    def packed(b, x):
        changed = jax.tree.unflatten(jax.tree.structure(adapters), [a, b])
        return nf.transform(loss, activations=activations)(nf.with_lora(small, changed), x)

    def dense(b, x):
        return loss(nf.dequantize(small) + (a * b).sum(-1), x)

    found, expected = (jax.jit(jax.grad(penalty(f), (0, 1)))(b, X) for f in (packed, dense))
    assert max(map(relative_error, found, expected)) < 0.03


def test_an_equinox_model_with_functions_for_leaves():
    def mean_square(model, x):
        return jnp.square(jax.vmap(model)(x)).mean()

    model = eqx.nn.MLP(32, 4, 16, 1, jnp.tanh, key=jax.random.key(0))
    low = transform(mean_square, nf.MXFP8Scaling())
    grads = eqx.filter_jit(value_and_grad(low))(model, low.init(model, X), X)[1]
    errors = jax.tree.map(relative_error, grads, eqx.filter_grad(mean_square)(model, X))
    assert max(jax.tree.leaves(errors)) < 0.1
