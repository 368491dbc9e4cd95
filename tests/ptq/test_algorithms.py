import jax
import ml_dtypes
import numpy as np
import pytest

import numfmt as nf
from numfmt.ptq import Statistics
from numfmt.quant.scheme import NAMED_SCHEMES
from tests.support import normal, relative_error

W = normal(24, 80)
# Correlated channels, a few of them large.
X = normal(400, 80, seed=1) @ (np.eye(80) + normal(80, 80, seed=2) / 6).astype(np.float32)
X[:, [3, 41, 70]] *= 12
H = X.T @ X


def output_error(w, scales=1):
    w = nf.dequantize(w) if isinstance(w, nf.QArray) else w
    return relative_error((X / scales) @ w.T, X @ W.T)


def column_by_column(w, hessian, block, order):
    """The paper's algorithm in float64, for symmetric INT4, with an explicit inverse."""
    w, hessian = np.float64(w)[:, order], np.float64(hessian)[order][:, order]
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(len(hessian)))
    for j in range(w.shape[1]):
        if j % block == 0:
            step = np.abs(w[:, j : j + block]).max(1) / 7
        rounded = np.clip(np.rint(w[:, j] / step), -8, 7) * step
        w[:, j:] -= np.outer((w[:, j] - rounded) / inverse[j, j], inverse[j, j:])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return w[:, np.argsort(order)]


@pytest.mark.parametrize(
    ("block", "act_order"), [(32, False), (16, True), ("channel", False), ("channel", True)]
)
def test_gptq_agrees_with_float64(block, act_order):
    size, order = 80 if block == "channel" else block, np.arange(80)
    if act_order:
        groups = H.diagonal().reshape(-1, size)
        order = np.lexsort([-groups.reshape(-1), -groups.sum(1).repeat(size)])
    scheme = nf.Scheme("int4", block=block)
    q = nf.ptq.gptq(W, H, scheme, act_order=act_order)
    assert q.permutation is None
    np.testing.assert_allclose(nf.dequantize(q), column_by_column(W, H, size, order), atol=1e-4)


@pytest.mark.parametrize("name", NAMED_SCHEMES)
@pytest.mark.sampled(6)
def test_gptq_beats_plain_rounding_in_every_scheme(name):
    q, plain = nf.ptq.gptq(W, H, name), nf.quantize(W, name)
    assert jax.tree.structure(q) == jax.tree.structure(plain) and q.nbytes == plain.nbytes
    assert output_error(q) < 0.9 * output_error(plain)


@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4", "fp8"])
def test_a_scale_search_lowers_the_output_error(name):
    searched = nf.ptq.gptq(W, H, nf.get_scheme(name, scale="search"))
    assert output_error(searched) < 0.99 * output_error(nf.ptq.gptq(W, H, name))


@pytest.mark.parametrize("name", ["int4", "nvfp4", "fp8"])
def test_gptq_with_no_correlation_is_plain_rounding(name):
    w = W[:2, :4]
    plain = nf.fake_quantize(w, name)
    dead = nf.ptq.gptq(w, np.diag([1.0, 1, 0, 1]), name)
    np.testing.assert_array_equal(nf.dequantize(dead), plain)
    for hessian in np.zeros((4, 4)), np.full((4, 4), np.nan):
        with pytest.warns(UserWarning, match="fell back to plain rounding"):
            np.testing.assert_array_equal(nf.dequantize(nf.ptq.gptq(w, hessian, name)), plain)


def test_gptq_under_jit_and_vmap_reports_a_fallback():
    both = jax.jit(jax.vmap(lambda h: nf.dequantize(nf.ptq.gptq(W, h, "int8"))))
    with pytest.warns(UserWarning, match="fell back"):
        good, fallen = jax.block_until_ready(both(np.stack([H, 0 * H])))
        jax.effects_barrier()
    np.testing.assert_array_equal(fallen, nf.fake_quantize(W, "int8"))
    assert output_error(good) < 0.9 * output_error(fallen)


def test_gptq_survives_a_singular_hessian_and_keeps_nan_in_its_block():
    w = W.copy()
    w[1, 20] = np.nan
    values = nf.dequantize(nf.ptq.gptq(w, X[:5].T @ X[:5], "nvfp4", damping=0.0))
    np.testing.assert_array_equal(np.isnan(values), np.isnan(nf.fake_quantize(w, "nvfp4")))
    with pytest.raises(ValueError, match=r"\[out, in\]"):
        nf.ptq.gptq(W.T, H, "int4")


def test_statistics_accumulate():
    weights = np.abs(normal(400))
    step = jax.jit(Statistics.update)
    totals = Statistics.init(80)
    for x, own in zip(X.reshape(2, 10, 20, 80), weights.reshape(2, 10, 20), strict=True):
        totals = step(totals, x, own)
    assert relative_error(totals.hessian, (np.float64(X).T * weights) @ X) < 1e-5
    assert relative_error(totals.magnitude, weights @ np.abs(X)) < 1e-5
    np.testing.assert_array_equal(totals.amax, np.abs(X).max(0))


@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4", "fp8-block", "int8", "nf4", "bf16"])
def test_awq(name):
    q, scales = nf.ptq.awq(W, Statistics.init(80).update(X), name)
    gain = 1 if name in ("fp8-block", "bf16") else 0.85
    assert output_error(q, scales) <= gain * output_error(nf.quantize(W, name))


def test_awq_ignores_signs_and_dead_channels():
    x, w = np.float32([[-1, 2], [-3, 2]]), W[:4, :2]
    found = [
        nf.ptq.awq_scales(w, Statistics.init(2).update(a), "int4")
        for a in (x, -x, x * [0, 1], 0 * x)
    ]
    np.testing.assert_array_equal(*found[:2])
    assert np.isfinite(found).all() and np.min(found) > 0


def test_salient_channels_stay_in_bf16_and_are_counted():
    mixed = nf.ptq.keep_salient(W, Statistics.init(80).update(X), "int4", share=3 / 80)
    assert mixed.columns.tolist() == [3, 41, 70]
    values, plain = np.asarray(mixed.dequantize()), nf.quantize(W, "int4")
    np.testing.assert_array_equal(values[:, 41], W[:, 41].astype(ml_dtypes.bfloat16))
    assert mixed.nbytes == plain.nbytes + 3 * (4 + 2 * 24)
    assert output_error(values) < 0.6 * output_error(plain)
    assert relative_error(jax.jit(type(mixed).__call__)(mixed, X), X @ values.T) < 1e-4


def test_smoothquant():
    statistics = Statistics.init(80).update(X)

    def error(scales):
        x, w = (nf.fake_quantize(each, "int8") for each in (X / scales, W * scales))
        return relative_error(x @ w.T, X @ W.T)

    fixed = np.asarray(nf.ptq.smoothquant_scales(W, statistics, 0.7))
    formula = np.abs(X).max(0) ** 0.7 / np.abs(W).max(0) ** 0.3
    np.testing.assert_allclose(fixed / fixed[0], formula / formula[0], rtol=1e-5)
    searched = np.asarray(nf.ptq.smoothquant_scales(W, statistics, None, sample=X))
    assert error(searched) <= error(fixed) < 0.9 * error(1)
    scheme = nf.get_scheme("int8", block="tensor")
    assert nf.ptq.static_scale(statistics, scheme) == pytest.approx(np.abs(X).max() / 127)


@pytest.mark.parametrize("padding", [50, np.nan])
def test_a_row_of_weight_zero_is_absent(padding):
    x, mask = normal(2, 6, 8), np.arange(12).reshape(2, 6) % 3 > 0
    found = nf.ptq.Statistics.init(8).update(np.where(mask[..., None], x, padding * x), mask)
    rows = np.float64(x[mask])
    for statistic, expected in zip(
        found, [rows.T @ rows, abs(rows).sum(0), abs(rows).max(0)], strict=True
    ):
        np.testing.assert_allclose(statistic, expected, atol=1e-5)
