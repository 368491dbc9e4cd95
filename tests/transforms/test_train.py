import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from numfmt.testing import assert_bit_identical
from tests.support import normal, relative_error
from tests.tracing import models
from tests.tracing.models import MODELS, decoded

DELAYED = nf.DelayedScaling(4)


def loss_of(apply):
    return lambda params, x: jnp.square(apply(params, x)).mean()


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.compiler
def test_the_same_bits_as_a_hand_threaded_state():
    apply, params, x = models.scanned_stack()

    def by_hand(params, state, x):
        @jax.checkpoint
        def layer(carry, each):
            (x, shared), (w, up, down) = carry, each
            dimensions = (([1], [0]), ([], []))
            y, up = nf.training.dot_general(x, w["up"], dimensions, state=up)
            y, down = nf.training.dot_general(jnp.tanh(y), w["down"].T, dimensions, state=down)
            y, shared = nf.training.dot_general(y, params["shared"], dimensions, state=shared)
            return (x + y, shared), (up, down)

        layers = params["layers"], state["layers/up"], state["layers/down"]
        (y, shared), (up, down) = lax.scan(layer, (x, state["shared"]), layers)
        return jnp.square(y).mean(), {"layers/up": up, "layers/down": down, "shared": shared}

    low = nf.training.transform(loss_of(apply), DELAYED)
    state = low.init(params, x)
    assert (state["layers/up"].lhs.amax.shape, state["shared"].lhs.amax.shape) == ((3,), ())
    ours, theirs = (jax.jit(nf.training.value_and_grad(f)) for f in (low, by_hand))
    for _ in range(2):
        assert_bit_identical(result := ours(params, state, x), theirs(params, state, x))
        state = result[2]


@pytest.mark.parametrize("name", ["linen_attention", "control_flow", "ragged_experts"])
@pytest.mark.sampled(2)
def test_a_wide_format_gives_the_plain_gradients(name):
    apply, params, x = MODELS[name]()
    low = nf.training.transform(loss_of(apply), nf.CurrentScaling(forward="e5m9", backward="e5m9"))
    value, grads, state = jax.jit(nf.training.value_and_grad(low))(params, low.init(params, x), x)
    expected = jax.jit(jax.value_and_grad(loss_of(apply)))(params, x)
    assert 0 < relative_error(flat(grads), flat(expected[1])) < 0.01
    assert float(value) == pytest.approx(float(expected[0]), 0.01)
    assert all(each.lhs.latest_amax > 0 for each in state.values())


def test_a_weight_on_the_left_is_still_the_weight():
    apply, model, x = models.equinox_network()
    low = nf.training.transform(loss_of(apply), {"1/layers/1/*": DELAYED})
    ((name, state),) = low(model, low.init(model, x), x)[1].items()
    assert (
        name == "1/layers/1/weight"
        and state.rhs.latest_amax == abs(model[1].layers[1].weight).max()
    )


def test_rules():
    apply, params, x = models.linen_attention()

    def names(rules):
        return [*nf.training.transform(loss_of(apply), rules).init(params, x)]

    assert len(names(DELAYED)) == 6 and len(names({"*Conv*": None, "*": DELAYED})) == 4
    assert names({"*/dot_1": DELAYED}) == ["Model/MultiHeadDotProductAttention_0/dot_1"]
    with pytest.raises(ValueError, match=r"'head\*' matches no product; these are: params/Conv_0"):
        names({"head*": None, "*": DELAYED})
    low = nf.training.transform(loss_of(apply), DELAYED)
    rows, reached = nf.products(apply, params, x), low.coverage(params, x)
    assert reached.flops == sum(r.flops for r in rows if r.parameter) / sum(r.flops for r in rows)
    with pytest.raises(ValueError, match="the state lacks params/Conv"):
        low(params, {}, x)


def test_what_was_trained_is_what_is_exported():
    apply, params, x = models.nnx_attention()
    low = nf.training.transform(loss_of(apply), nf.FakeQuantization("int4"))
    value, grads, _ = jax.jit(nf.training.value_and_grad(low))(params, low.init(params, x), x)
    small = low.export(params, x)
    assert_bit_identical(small, nf.quantize_tree(params, "int4", like=(apply, x)))
    expected = jax.jit(jax.value_and_grad(loss_of(apply)))(decoded(small), x)
    assert value == expected[0] and relative_error(flat(grads), flat(expected[1])) < 1e-6


def test_fake_quantization_by_hand():
    x, w, state = normal(4, 32), normal(32, 8), nf.FakeQuantization("nf4", "int8").init_dot()
    y, _ = nf.training.dot_general(x, w, (([1], [0]), ([], [])), state=state)
    assert (
        relative_error(y, np.float64(nf.quantize(x, "int8")) @ np.asarray(nf.quantize(w, "nf4", 0)))
        < 1e-6
    )


@pytest.mark.parametrize(
    "recipe",
    [
        nf.DelayedScaling(2, forward="int8", backward="e3m2"),
        nf.CurrentScaling(forward=nf.TableFormat(np.linspace(-1, 1, 64)), backward="int8"),
        nf.MXFP8Scaling(forward="int8", backward="e2m4"),
    ],
    ids=lambda recipe: type(recipe).__name__,
)
def test_formats_of_ones_own(recipe):
    loss, w, x = loss_of(lambda w, x: x @ w), normal(32, 8), normal(16, 32, seed=1)
    low = nf.training.transform(loss, recipe)
    step = jax.jit(nf.training.value_and_grad(low))
    state = low.init(w, x)
    for _ in range(3):
        _, grads, state = step(w, state, x)
    assert 1e-3 < relative_error(grads, jax.grad(loss)(w, x)) < 0.1
    assert np.isnan(step(w, state, x * np.inf)[0])


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_first_and_last_layers_of_a_scan_can_be_exempt(reverse):
    def layer(x, w):
        return jnp.tanh(x @ w), x.sum()

    def scanned(params, x):
        y, sums = jax.lax.scan(layer, x, params, reverse=reverse)
        return y.sum() + sums @ jnp.arange(4.0)

    ws, x = normal(4, 16, 16) / 4, normal(8, 16, seed=1)
    recipe = nf.CurrentScaling(forward="e2m1")

    def by_hand(ws, state):
        total, h = 0, x
        for index in range(4)[:: -1 if reverse else 1]:
            total += index * h.sum()
            if index == 1:
                h, state = nf.training.dot_general(h, ws[1], (((1,), (0,)), ((), ())), state=state)
            else:
                h = h @ ws[index]
            h = jnp.tanh(h)
        return total + h.sum(), state

    low = nf.training.transform(scanned, nf.training.Exempt(recipe, first=1, last=2))
    run = jax.jit(nf.training.value_and_grad(low))
    value, grads, state = run(ws, low.init(ws, x), x)
    expected = jax.jit(nf.training.value_and_grad(by_hand))(ws, recipe.init_dot())
    assert relative_error(value, expected[0]) < 1e-5 and relative_error(grads, expected[1]) < 1e-5
    assert state["params"].rhs.latest_amax.tolist() == [0, abs(ws[1]).max(), 0, 0]
    assert "callback" not in run.lower(ws, state, x).as_text()

    with pytest.raises(ValueError, match="has 4 layers, so exempting the first 2 and the last 2"):
        nf.training.transform(scanned, nf.training.Exempt(recipe, first=2, last=2)).init(ws, x)
    unrolled = nf.training.transform(lambda w, x: (x @ w).sum(), nf.training.Exempt(recipe, last=1))
    with pytest.raises(ValueError, match="exempts layers, but decides no scan's"):
        unrolled.init(ws[0], x)
