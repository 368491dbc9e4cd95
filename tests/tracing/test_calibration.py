import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from tests.support import normal, relative_error
from tests.tracing import models
from tests.tracing.models import MODELS, decoded, jitted

SCHEME = nf.get_scheme("int4", block=16)


def correlated(*shape, seed):
    return normal(*shape[:-1], 4, seed=seed) @ normal(4, shape[-1]) + 0.1 * normal(
        *shape, seed=seed + 9
    )


def gptq(w, x):
    """For `[in, out]`."""
    return np.asarray(nf.ptq.gptq(w.T, jnp.matmul(x.T, x), nf.get_scheme(SCHEME, scale="search"))).T


@pytest.mark.parametrize("name", ["equinox_network", "scanned_stack"])
def test_it_beats_plain_rounding_on_unseen_inputs(name):
    apply, params, x = MODELS[name]()
    *batches, x = (correlated(64, x[0].size, seed=i).reshape(64, *x.shape[1:]) for i in range(4))
    plain = nf.quantize_tree(params, SCHEME, like=(apply, x))
    small = nf.ptq.calibrate(apply, params, iter(batches), SCHEME, budget=60_000)
    exact, *others = (jitted(apply, decoded(each), x) for each in (params, plain, small))
    assert relative_error(others[1], exact) < 0.6 * relative_error(others[0], exact)


@pytest.mark.parametrize("how", ["ragged", "gathered"])
def test_each_expert_sees_its_own_tokens(how):
    apply, params, _ = models.mixture(how)
    x, w = normal(96, 32, seed=7), params["experts"]
    with pytest.warns(UserWarning, match="experts/3 is rounded plainly: it saw no inputs"):
        small = nf.ptq.calibrate(apply, params, [x], SCHEME, where=lambda name: name != "router")
    chosen = np.argmax((x @ params["router"])[:, :3], 1)
    for index in range(3):
        assert (
            np.mean(np.asarray(small["experts"][index]) == gptq(w[index], x[chosen == index]))
            > 0.95
        )
    np.testing.assert_array_equal(small["experts"][3], nf.quantize(w[3], SCHEME, 0))


def test_tokens_count_by_the_gradient_of_the_loss():
    w, x = normal(32, 16), normal(64, 32, seed=1)
    small = nf.ptq.calibrate(lambda w, x: x @ w, w, [x], SCHEME, loss=lambda y, _: y[:4].sum())
    errors = np.square(x @ (np.asarray(small) - w)).sum(1)
    assert errors[:4].mean() < 0.1 * errors[4:].mean()
    with pytest.raises(ValueError, match="params does not fit the budget"):
        nf.ptq.calibrate(lambda w, x: x @ w, w, [x], SCHEME, budget=1000)


def test_profile_against_numpy():
    def apply(params, x):
        return (x @ params["a"]) @ params["$b$"]

    params, x = {"a": normal(32, 32), "$b$": normal(32, 8, seed=1)}, normal(16, 32, seed=2)
    x[0, 0] = 1000
    rows = nf.profile(apply, ["int8"], params, x, gradients=True)
    left, right = (
        np.float64(nf.quantize(x, "int8")),
        np.float64(nf.quantize(params["a"], "int8", 0)),
    )
    first = rows[0]
    assert first.error == pytest.approx(relative_error(left @ right, x @ params["a"]), 1e-3)
    assert first.effect == pytest.approx(
        relative_error(left @ right @ params["$b$"], apply(params, x)), 1e-3
    )
    assert first.underflow == pytest.approx(((left == 0).sum() + (right == 0).sum()) / (512 + 1024))
    assert first.saturation == 0 and 1e-3 < first.gradient_error < 0.02 > first.gradient_effect > 0
    assert "$b$" in repr(rows) and rows.coverage.flops == 1
    assert [label.get_text() for label in rows.plot().axes[0].get_yticklabels()] == ["a", "$b$"]


def test_profile_finds_the_layer_of_a_scan_that_breaks():
    apply, params, x = models.scanned_stack()
    params["layers"]["up"] = params["layers"]["up"].at[1, 0].set(300)
    rows = nf.profile(apply, "int8", params, x * (np.arange(32) > 0), activations=False)
    assert len(rows) == 7 and max(rows, key=lambda row: row.underflow).name == "layers/up/1"
