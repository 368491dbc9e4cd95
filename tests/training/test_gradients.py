"""The state through JAX's transformations, and its misuse."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from numfmt.training import advance, dot_general, value_and_grad

RECIPE = nf.DelayedScaling(history=2)
W = jnp.ones(1)
XS, DYS = jnp.float32([[2], [3]]), jnp.float32([5, 4])  # two uses


def use(w, state, x, dy, **options):
    """A loss in which the dot sees the amax `x`, and its gradient the amax `dy`."""
    y, state = dot_general(x, w, (((0,), (0,)), ((), ())), state=state, **options)
    return y * dy, state


def looped(w, state, use=use):
    first, state = use(w, state, XS[0], DYS[0])
    second, state = use(w, state, XS[1], DYS[1])
    return first + second, state


def scanned(w, state, use=use):
    state, losses = lax.scan(lambda state, pair: use(w, state, *pair)[::-1], state, (XS, DYS))
    return losses.sum(), state


def vmapped(w, state):
    losses, state = jax.vmap(use, (None, None, 0, 0), (0, None))(w, state, XS, DYS)
    return losses.sum(), state


def branched(w, state, x, dy):
    return lax.cond(dy > 0, lambda: use(w, state, x, dy), lambda: use(w, state, 9 * x, dy))


def assert_noted_the_maximum(state):
    assert state.lhs.history.tolist() == [3, 0] and state.grad.history.tolist() == [5, 0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "loss",
    [
        looped,
        scanned,
        vmapped,
        jax.checkpoint(vmapped),
        lambda w, state: scanned(w, state, jax.checkpoint(use)),
        lambda w, state: looped(w, state, branched),
    ],
)
@pytest.mark.sampled(6)
def test_a_layer_used_twice_notes_the_maximum(loss, transform):
    value, grad, state = transform(value_and_grad(loss))(W, RECIPE.init_dot())
    assert value == 22 and grad == 22
    assert_noted_the_maximum(state)
    assert jax.tree.structure(state) == jax.tree.structure(RECIPE.init_dot())


@pytest.mark.parametrize("loss", [looped, scanned, vmapped])
@pytest.mark.compiler
def test_a_sound_step_has_no_host_callback(loss):
    assert "callback" not in str(jax.make_jaxpr(value_and_grad(loss))(W, RECIPE.init_dot()))


def test_microbatches_make_one_entry():
    def microbatch(state, pair):
        _, grad, state = value_and_grad(use, advance=False)(W, state, *pair)
        return state, grad

    state, grads = lax.scan(microbatch, RECIPE.init_dot(), (XS, DYS))
    assert grads.sum() == 22
    assert_noted_the_maximum(advance(state))


@pytest.mark.compiler
def test_gradients_for_each_example_share_one_state():
    each = jax.vmap(value_and_grad(use), (None, None, 0, 0), (0, 0, None))
    _, grads, state = each(W, RECIPE.init_dot(), XS, DYS)
    assert grads.tolist() == [[10], [12]]
    assert_noted_the_maximum(state)


@pytest.mark.parametrize("over", ["scan", "vmap"])
def test_stacked_layers_keep_their_own_states(over):
    def loss(ws, states):
        if over == "vmap":
            losses, states = jax.vmap(use)(ws, states, XS, DYS)
        else:
            losses, states = lax.map(lambda layer: use(*layer), (ws, states, XS, DYS))
        return losses.sum(), states

    states = jax.vmap(lambda _: RECIPE.init_dot())(DYS)
    states = jax.jit(value_and_grad(loss))(jnp.ones((2, 1)), states)[2]
    assert states.grad.history.tolist() == [[5, 0], [4, 0]]
    np.testing.assert_allclose(states.lhs.scale * 448, [2, 3], rtol=1e-6)


def test_a_forward_call_updates_or_freezes():
    state = RECIPE.init_dot()
    chex.assert_trees_all_equal(use(W, state, XS[0], 1, update=False)[1], state)
    updated = advance(use(W, state, XS[0], 1)[1])
    assert updated.lhs.history[0] == 2 and updated.grad.scale == 1
    assert jax.grad(lambda w: use(w, state, XS[0], 1, update=False)[0])(W) == 2


def forked(w, state):
    first, _ = use(w, state, XS[0], DYS[0])
    second, state = use(w, state, XS[1], DYS[1])
    return first + second, state


def closed_over(w, state):
    losses, states = lax.map(lambda pair: use(w, state, *pair), (XS, DYS))
    return losses.sum(), jax.tree.map(lambda leaf: leaf[-1], states)


def cut_off(w, state):
    return looped(w, lax.stop_gradient(state))


def dropped(w, state):
    return use(w, state, XS[0], DYS[0])[0], state


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("loss", [forked, dropped, closed_over, cut_off])
def test_a_state_that_is_not_threaded_is_an_error(loss, transform):
    def named(w, states):
        value, state = loss(w, states["mlp"])
        return value, states | {"mlp": state}

    states = {"attention": RECIPE.init_dot(), "mlp": RECIPE.init_dot()}
    with pytest.raises(Exception, match=r"state\['mlp'\] was used without being threaded"):
        jax.block_until_ready(transform(value_and_grad(named))(W, states))


def test_plain_grad_is_refused_only_where_it_would_lose_an_amax():
    with pytest.raises(ValueError, match="would lose the gradient's amax"):
        jax.grad(lambda w: looped(w, RECIPE.init_dot())[0])(W)
    grad = jax.grad(lambda w: looped(w, nf.CurrentScaling().init_dot())[0])(W)
    np.testing.assert_allclose(grad, 22, rtol=1e-6)


def test_a_state_that_comes_back_stacked_is_refused():
    def loss(w, state):
        losses, states = jax.vmap(use, (None, None, 0, 0))(w, state, XS, DYS)
        return losses.sum(), states

    with pytest.raises(ValueError, match="out_axes"):
        value_and_grad(loss)(W, RECIPE.init_dot())
