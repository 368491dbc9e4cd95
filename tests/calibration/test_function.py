"""`calibrate` on functions as people write them."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import numfmt as nf
from numfmt.calibration import (
    GPTQ,
    Distillation,
    Equalization,
    ErrorCorrection,
    Fold,
    OwnSamples,
    TokenWeights,
)
from numfmt.testing import assert_bit_identical
from tests.support import normal, relative_error
from tests.tracing import models
from tests.tracing.models import MODELS, decoded, jitted

SCHEME = nf.get_scheme("int4", block=16)


def correlated(*shape, seed):
    few = normal(*shape[:-1], 4, seed=seed) @ normal(4, shape[-1])
    return few + 0.1 * normal(*shape, seed=seed + 9)


def gptq(w, x):
    """For `[in, out]`."""
    return np.asarray(nf.ptq.gptq(w.T, jnp.matmul(x.T, x), nf.get_scheme(SCHEME, scale="search"))).T


def mlp(params, x):
    return jnp.tanh((x * params["gain"][None]) @ params["a"]) @ params["b"]


def mlp_problem(outliers=1):
    params = models.tree(a=(32, 32), b=(32, 16)) | {"gain": jnp.ones(32).at[::8].set(outliers)}
    params["a"] = params["a"].at[::8].divide(outliers)
    *batches, unseen = (normal(128, 32, seed=seed) for seed in range(5))
    return params, batches, unseen


def error_of(small, params, x, **options):
    return relative_error(jax.jit(nf.transform(mlp, **options))(small, x), mlp(params, x))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("equinox_network", "gptq"),
        ("scanned_stack", "gptq"),
        ("scanned_stack", "standard"),
        pytest.param("linen_attention", "standard", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.sampled(2)
def test_it_beats_plain_rounding_on_unseen_inputs(name, method):
    apply, params, x = MODELS[name]()
    *batches, x = (correlated(64, x[0].size, seed=i).reshape(64, *x.shape[1:]) for i in range(4))
    plain = nf.quantize_tree(params, SCHEME, like=(apply, x))
    small = nf.ptq.calibrate(apply, params, iter(batches), SCHEME, method, budget=60_000)
    exact, *others = (jitted(apply, decoded(each), x) for each in (params, plain, small))
    assert relative_error(others[1], exact) < 0.6 * relative_error(others[0], exact)
    served = nf.transform(apply)
    assert relative_error(jitted(served, served.prepare(small, x), x), others[1]) < 1e-3


@pytest.mark.parametrize("how", ["ragged", "gathered"])
def test_each_expert_sees_its_own_tokens(how):
    apply, params, _ = models.mixture(how)
    x, w = normal(96, 32, seed=7), params["experts"]
    with pytest.warns(UserWarning, match="experts/3: the Hessian is zero"):
        small = nf.ptq.calibrate(apply, params, [x], SCHEME, "gptq", where=lambda n: n != "router")
    chosen = np.argmax((x @ params["router"])[:, :3], 1)
    for index in range(3):
        expected = gptq(w[index], x[chosen == index])
        assert np.mean(np.asarray(small["experts"][index]) == expected) > 0.95
    plain = nf.quantize(w[3], nf.get_scheme(SCHEME, scale="search"), 0)
    np.testing.assert_array_equal(small["experts"][3], plain)


def test_tokens_count_by_the_gradient_of_the_loss():
    w, x = normal(32, 16), normal(64, 32, seed=1)
    options = {"method": "gptq", "loss": lambda y, _: y[:4].sum()}
    small = nf.ptq.calibrate(lambda w, x: x @ w, w, [x], SCHEME, **options)
    errors = np.square(x @ (np.asarray(small) - w)).sum(1)
    assert errors[:4].mean() < 0.1 * errors[4:].mean()


def test_errors_that_an_examples_rows_share_count_for_more():
    def pooled(w, x):
        return (x @ w).mean(1)

    w, x = normal(32, 16), normal(5, 16, 64, 32, seed=1) + 0.3 * normal(32, seed=2)
    errors = []
    for method in [GPTQ()], [TokenWeights(), GPTQ()]:
        small = nf.ptq.calibrate(pooled, w, x[:4], SCHEME, method)
        errors.append(relative_error(pooled(nf.dequantize(small), x[4]), pooled(w, x[4])))
    assert errors[1] < 0.8 * errors[0]


def test_every_run_of_a_while_loop_counts():
    def apply(w, x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.tanh(c[1] @ w)), (0, x))[
            1
        ]

    w, x = jnp.asarray(normal(32, 32) / 4), correlated(64, 32, seed=1)
    rows = [x, jnp.tanh(x @ w), jnp.tanh(jnp.tanh(x @ w) @ w)]
    small = nf.ptq.calibrate(apply, w, [x], SCHEME, "gptq")
    assert np.mean(np.asarray(small) == gptq(w, jnp.concatenate(rows))) > 0.95
    with pytest.warns(UserWarning, match="count alike, as the function has no gradient"):
        assert nf.ptq.calibrate(apply, w, [x], SCHEME, effort="quick").shape == w.shape


def test_a_correction_makes_up_for_the_layer_before():
    class SecondIsFine(nf.calibration.Pass):
        def apply(self, layers):
            return layers._replace(scheme=nf.get_scheme("int8")) if len(layers.w) == 16 else layers

    def apply(params, x):
        return x @ params["a"] @ params["b"]

    params, batches = models.tree(a=(8, 32), b=(32, 16)), normal(4, 64, 8)
    errors = []
    for method in [GPTQ(None)], [ErrorCorrection(), GPTQ(None)]:
        small = nf.ptq.calibrate(apply, params, batches, "int3", [SecondIsFine(), *method])
        errors.append(relative_error(apply(decoded(small), batches[0]), apply(params, batches[0])))
    assert errors[1] < 0.2 * errors[0]


def test_scales_stay_in_the_weight_unless_a_fold_is_named(tmp_path):
    params, batches, x = mlp_problem(outliers=30)
    plain = nf.ptq.calibrate(mlp, params, batches, SCHEME, [GPTQ()])
    method = [Equalization(), GPTQ()]
    kept = nf.ptq.calibrate(mlp, params, batches, SCHEME, method)
    folded = nf.ptq.calibrate(mlp, params, batches, SCHEME, method, folds={"a": Fold("gain")})
    assert kept["a"].channel_scale.shape == (32,) and kept["gain"] is params["gain"]
    assert (
        folded["a"].channel_scale is None and relative_error(folded["gain"], params["gain"]) > 0.1
    )
    for small in kept, folded:
        assert error_of(small, params, x) < 0.6 * error_of(plain, params, x)
    nf.checkpoints.save(tmp_path / "kept.safetensors", kept)
    assert_bit_identical(nf.checkpoints.load(tmp_path / "kept.safetensors")["a"], kept["a"])
    with pytest.raises(ValueError, match="a scale of b into a changes the function"):
        nf.ptq.calibrate(mlp, params, batches, SCHEME, method, folds={"b": Fold("a")})


def test_it_calibrates_for_rounded_activations():
    params, batches, x = mlp_problem(outliers=100)
    plain = nf.quantize_tree(params, "int8", like=(mlp, x))
    small = nf.ptq.calibrate(mlp, params, batches, "int8", activations="int8")
    errors = (error_of(each, params, x, activations="int8") for each in (small, plain))
    assert next(errors) < 0.2 * next(errors)


def test_bits_go_to_the_layer_that_matters():
    def apply(params, x):
        return x @ params["loud"] + 0.01 * (jnp.tanh(x) @ params["quiet"])

    params = models.tree(loud=(64, 32), quiet=(64, 32))
    small = nf.ptq.calibrate(apply, params, normal(2, 64, 64), bits=5, method=[GPTQ()])
    assert 4.4 < 8 * sum(q.nbytes for q in small.values()) / (2 * 64 * 32) <= 5
    assert small["loud"].bits_per_weight > small["quiet"].bits_per_weight + 3


def test_it_keeps_none_of_the_callers_arrays_alive():
    params, batches, _ = mlp_problem()
    nf.ptq.calibrate(mlp, params, batches, SCHEME, "gptq")
    references = [weakref.ref(params["a"]), weakref.ref(batches[1])]
    del params, batches
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_distillation_tunes_any_function():
    params, batches, x = mlp_problem()
    scheme = nf.get_scheme("int2", block=16)
    plain = nf.quantize_tree(params, scheme, like=(mlp, x))
    tuned = nf.ptq.calibrate(mlp, params, batches, scheme, [Distillation(20, learning_rate=0.02)])
    assert (tuned["a"].codes == plain["a"].codes).all()
    assert error_of(tuned, params, x) < 0.95 * error_of(plain, params, x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": None}, "give one scheme"),
        ({"bits": 4}, "two or more"),
        ({"scheme": None, "bits": 1}, "bits=1 is under the"),
        ({"budget": 1000}, "a does not fit the budget"),
        ({"method": "smoothquant"}, "needs activations"),
        ({"method": [OwnSamples()]}, "only a language model"),
        ({"effort": "quick"}, "give only one"),
        ({"folds": {"c": Fold("gain")}}, "fold for c, which is no weight"),
        ({"folds": {"a": Fold("norm")}}, "names norm, which is no parameter"),
        ({"batches": []}, "at least one batch"),
        (
            {"batches": [np.full((4, 32), np.nan, np.float32)]},
            "NaN or infinity is in, or reaches, a",
        ),
    ],
)
def test_a_mistake_is_named(options, cause):
    params, batches, _ = mlp_problem()
    given = {"batches": batches, "scheme": SCHEME, "method": "gptq"} | options
    with pytest.raises(ValueError, match=cause):
        nf.ptq.calibrate(mlp, params, **given)
