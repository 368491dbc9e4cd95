import numpy as np
import pytest

import numfmt as nf
from numfmt.ptq.cholesky import shrinkage
from numfmt.ptq.correction import Regression, corrected
from tests.support import normal, relative_error


def correlated(rows, width, seed=1):
    return normal(rows, width, seed=seed) @ (np.eye(width, dtype="f") + normal(width, width) / 4)


def gram(x):
    return x.T @ x


def entry_by_entry(w, inputs, outputs):
    """OBQ in float64 on the whole Kronecker product, for INT4 with a scale for each row."""
    columns = np.argsort(-inputs.diagonal())
    rows = np.argsort(-outputs.diagonal() * np.square(w).mean(1))
    damped = [
        np.float64(h)[order][:, order] + 0.01 * h.diagonal().mean() * np.eye(len(h))
        for h, order in ((outputs, rows), (inputs, columns))
    ]
    inverse, flat = np.linalg.inv(np.kron(*damped)), np.float64(w)[rows][:, columns].ravel()
    steps = (np.abs(w).max(1) / 7)[rows].repeat(len(inputs))
    for j, step in enumerate(steps):
        rounded = np.clip(np.rint(flat[j] / step), -8, 7) * step
        flat[j:] -= (flat[j] - rounded) / inverse[j, j] * inverse[j, j:]
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return flat.reshape(w.shape)[np.argsort(rows)][:, np.argsort(columns)]


def test_it_agrees_with_float64_on_the_kronecker_product():
    w, inputs, outputs = normal(12, 10), gram(correlated(99, 10)), gram(correlated(99, 12))
    q = nf.ptq.two_sided(w, inputs, outputs, nf.Scheme("int4"))
    np.testing.assert_allclose(nf.dequantize(q), entry_by_entry(w, inputs, outputs), atol=1e-4)


@pytest.mark.parametrize("name", ["nvfp4", "q4_k"])
def test_it_lowers_the_loss_and_with_no_correlation_is_gptq(name):
    w, x, g = normal(37, 80), correlated(400, 80), correlated(400, 37)
    one_sided = nf.dequantize(nf.ptq.gptq(w, gram(x), name))
    both, diagonal, unusable = (
        nf.dequantize(nf.ptq.two_sided(w, gram(x), outputs, name))
        for outputs in (gram(g), np.eye(37), np.full((37, 37), np.nan))
    )
    errors = [relative_error(g @ each @ x.T, g @ w @ x.T) for each in (both, one_sided)]
    assert errors[0] < 0.85 * errors[1]
    assert relative_error(diagonal, one_sided) < 0.01 > relative_error(unusable, one_sided)
    with pytest.raises(ValueError, match=r"output Hessian of \(37, 37\)"):
        nf.ptq.two_sided(w, gram(x), gram(x), name)


def test_damping_by_the_count_of_samples_helps_on_unseen_inputs():
    w, seen, unseen = normal(37, 80), normal(100, 80, seed=1), normal(400, 80, seed=2)
    errors = [
        relative_error(unseen @ nf.dequantize(q).T, unseen @ w.T)
        for damping in (float(shrinkage(gram(seen), 100)), 0.01)
        for q in [nf.ptq.gptq(w, gram(seen), "nvfp4", damping=damping)]
    ]
    assert errors[0] < 0.8 * errors[1]


def test_a_correction_undoes_what_can_be_predicted_and_leaves_noise():
    w, x = normal(8, 20), normal(2, 200, 20, seed=1)

    def moved(originals):
        folds = (
            Regression(gram(a), a.T @ (b - a) @ w.T) for a, b in zip(x, originals, strict=True)
        )
        return corrected(w, *folds, 1e-4)

    mixing = np.eye(20, dtype="f") + normal(20, 20, seed=2) / 20
    assert relative_error(moved(x @ mixing), w @ mixing.T) < 1e-3
    # Plain least squares would move them by a fifth.
    assert relative_error(moved(x + normal(2, 200, 20, seed=3)), w) < 0.06
