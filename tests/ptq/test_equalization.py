import numpy as np

import numfmt as nf
from numfmt.ptq.cholesky import residual_variances
from numfmt.ptq.equalization import equalizing_scales
from tests.support import normal, relative_error


def test_it_counts_what_feedback_cannot_predict():
    x = normal(600, 64, seed=1) * np.exp(normal(64, seed=2))
    x[:, :8] += 30 * normal(600, 1, seed=3)  # large, but each tells the others
    x[:, 9] = 0
    w, seen = normal(48, 64) * np.exp(normal(64, seed=4) / 2), nf.ptq.Statistics.init(64).update(x)
    relative = np.float64(seen.hessian / seen.hessian.diagonal().mean())
    expected = 1 / np.linalg.inv(relative + 0.01 * np.eye(64)).diagonal()
    np.testing.assert_allclose(residual_variances(seen.hessian, 0.01), expected, rtol=1e-3)

    def error(scales):
        q = nf.ptq.gptq(w * scales, seen.divided(scales).hessian, "int4", damping=1e-4)
        return relative_error(x / scales @ nf.dequantize(q).T, x @ w.T)

    by_residual, by_power = (
        error(equalizing_scales(w, seen.hessian, 600, nf.get_scheme("int4"), each, np.arange(64)))
        for each in (None, nf.get_scheme("nvfp4"))
    )
    assert by_residual < 0.9 * min(by_power, error(np.ones(64, "f")))


def test_huge_weights_land_on_the_grid_of_a_power_of_two_scale():
    w, hessian, scheme = normal(256, 64) / 5, np.eye(64, dtype="f"), nf.get_scheme("mxfp4")
    huge = np.arange(8), np.arange(8) * 8
    w[huge] = np.linspace(9, 16, 8)
    scheme = nf.get_scheme(scheme, scale="search")
    plain, scaled = (
        np.abs(nf.dequantize(nf.quantize(w * scales, scheme)) / scales / w - 1)[huge].max()
        for scales in (1, equalizing_scales(w, hessian, 600, scheme, None, np.arange(64))[None])
    )
    assert plain > 0.1 and scaled < 0.03
