import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import numfmt as nf
from numfmt.quant.qarray import leaf_bytes
from tests.support import normal, relative_error


def updates_of(optimizer, gradients):
    def step(state, gradient):
        update, state = optimizer.update(gradient, state, jnp.zeros_like(gradient))
        return state, update

    return lax.scan(step, optimizer.init(gradients[0]), gradients)


def test_eight_bit_adam_follows_float32_over_a_wide_range_of_gradients():
    sizes = np.float32(10) ** np.linspace(-4, 0, 256, dtype=np.float32)
    gradients = (normal(300, 256, 4) + 0.5) * sizes[:, None]
    gradients[100:] *= 0.1  # a slow average must still fall
    adam = optax.adam(1.0, b2=0.99)
    (state, found), (plain, expected) = (
        updates_of(o, gradients) for o in (nf.optim.quantize_state(adam), adam)
    )
    assert abs(np.median(found[200:].sum(0) / expected[200:].sum(0)) - 1) < 0.05
    assert relative_error(found[:100].sum(0), expected[:100].sum(0)) < 0.25
    assert leaf_bytes(state) < 0.26 * leaf_bytes(plain)


def test_a_tiny_second_moment_does_not_blow_up_its_update():
    gradients = normal(50, 512) * np.where(np.arange(512) % 2, 1, 3e-7).astype(np.float32)
    _, found = updates_of(nf.optim.quantize_state(optax.adam(1.0, eps=1e-20)), gradients)
    assert np.abs(found).max() < 3


def last_updates(optimizer, gradients):
    """The updates of the last 50 steps."""

    @jax.jit
    def steps(state, gradients):
        return lax.scan(lambda state, g: optimizer.update(g, state)[::-1], state, gradients)

    state = optimizer.init(gradients[0])
    for start in range(0, len(gradients), 50):
        state, updates = steps(state, gradients[start : start + 50])
    return updates


def step_sizes(optimizer, gradients, *scheme):
    """For each weight, the size of its last steps over that of optax's."""
    quantized = nf.optim.quantize_state(optimizer, *scheme)
    found, expected = (last_updates(o, gradients) for o in (quantized, optimizer))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.linalg.norm(found, axis=0) / np.linalg.norm(expected, axis=0)


def test_adams_steps_stay_near_optaxs_on_noisy_gradients():
    gradients = normal(4000, 1024) * np.geomspace(1e-2, 1, 1024, dtype=np.float32)
    low, high = np.percentile(step_sizes(optax.adam(1.0), gradients), [5, 95])
    assert 0.8 < low < high < 1.25


def test_a_second_moment_grows_under_a_scheme_that_would_clip_it():
    gradients = np.ones((1500, 256), np.float32)
    assert abs(np.median(step_sizes(optax.adam(1.0), gradients, "mxfp8")) - 1) < 0.1


@pytest.mark.parametrize(
    "optimizer",
    [optax.rmsprop(1.0), optax.sgd(1.0, 0.9), optax.lion(1.0), optax.adamax(1.0)],
    ids=["rmsprop", "momentum", "lion", "adamax"],
)
def test_other_averages_survive_rounding(optimizer):
    gradients = normal(200, 256) + 0.3
    (state, found), (plain, expected) = (
        updates_of(o, gradients) for o in (nf.optim.quantize_state(optimizer), optimizer)
    )
    assert relative_error(found.sum(0), expected.sum(0)) < 0.15
    assert leaf_bytes(state) < 0.27 * leaf_bytes(plain)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.rmsprop(1e-3, centered=True),
        optax.MultiSteps(optax.sgd(1.0), 8),
        optax.adagrad(1.0),
        optax.amsgrad(1.0),
        optax.adabelief(1.0),
        optax.ema(0.999),
    ],
    ids=["centered", "accumulating", "adagrad", "amsgrad", "adabelief", "ema"],
)
def test_state_that_may_not_survive_rounding_stays_as_it_is(optimizer):
    gradients = 1 + 0.01 * normal(40, 256)
    state, found = updates_of(nf.optim.quantize_state(optimizer), gradients)
    np.testing.assert_array_equal(found, updates_of(optimizer, gradients)[1])
    assert set(nf.optim.state_formats(state).values()) <= {"float32", "int32"}


@pytest.mark.parametrize(("scheme", "spikes"), [((), [3e24, 1e15, 1e8]), (("int8",), [3e24])])
def test_the_neighbours_of_a_spike_train_on(scheme, spikes):
    gradients = normal(150, len(spikes), 256) + 0.3
    gradients[20, :, 0] = spikes
    sizes = step_sizes(optax.adam(1.0), gradients, *scheme)[:, 1:]
    assert (abs(np.median(sizes, 1) - 1) < 0.2).all() and sizes.min() > 0.25 and sizes.max() < 4


def test_a_nan_gradient_still_shows_in_later_updates():
    gradients = normal(3, 256)
    gradients[0, 7] = np.nan
    assert np.isnan(updates_of(nf.optim.quantize_state(optax.adam(1.0)), gradients)[1][:, 7]).all()


@pytest.mark.parametrize(("scheme", "dtype"), [((), jnp.float16), (("int8",), jnp.bfloat16)])
def test_a_state_that_was_cast_is_refused(scheme, dtype):
    optimizer, w = nf.optim.quantize_state(optax.adam(1.0), *scheme), jnp.ones(256)
    state = jax.tree.map(
        lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, optimizer.init(w)
    )
    with pytest.raises(TypeError, match=f"was cast from .* to {dtype.dtype}"):
        optimizer.update(w, state)


def test_flaxs_optimizer_takes_it():
    def trained(transformation):
        model = nnx.Linear(16, 16, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
        gradient = nnx.grad(lambda model: jnp.square(model(normal(32, 16))).mean())
        step = nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))
        for _ in range(4):
            step(model, optimizer)
        return model.kernel[...]

    adam = optax.adam(0.05)
    assert 0 < relative_error(trained(nf.optim.quantize_state(adam)), trained(adam)) < 0.03


def test_a_copy_of_the_parameters_stays_exact():
    w = jnp.asarray(normal(512))
    state = nf.optim.quantize_state(optax.contrib.schedule_free_adamw(1e-3)).init(w)
    np.testing.assert_array_equal(state.inner.z, w)
    assert leaf_bytes(state) < 1.3 * w.nbytes


def test_small_updates_move_bfloat16_parameters_on_average():
    params = {"half": jnp.ones(4096, jnp.bfloat16), "full": jnp.ones(2), "none": None}
    updates = {"half": jnp.full(4096, 1e-4), "full": jnp.full(2, 1e-4), "none": None}

    def step(params, key):
        return nf.optim.apply_updates(params, updates, key), None

    found, _ = lax.scan(step, params, jax.random.split(jax.random.key(0), 200))
    assert abs(np.float64(found["half"]).mean() - 1.02) < 1e-3 > abs(found["full"][0] - 1.02)
