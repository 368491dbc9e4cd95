import jax
import jax.numpy as jnp
import numpy as np
import optax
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
