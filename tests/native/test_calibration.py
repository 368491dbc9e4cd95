"""Calibration's kernels against float64, and against their JAX forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.ptq import products, trials, triangular
from tests.support import forget_traces, normal, relative_error

pytestmark = pytest.mark.usefixtures("native")
ROWS, COLUMNS, SUMMED = 53, 71, 2100  # more than a strip of each, and than a span of the sum


def run_small():
    """For another build of the kernels."""
    test_products_are_within_their_bound((True, False), jnp.float32)
    test_products_are_within_their_bound((False, True), jnp.bfloat16)
    test_a_gram_matrix_is_symmetric_and_adds_to_its_total()
    test_factors_and_solutions_match_float64()
    test_the_best_grid_is_found("int4")
    test_the_best_grid_is_found("nf4")


def norms(a, b):
    return np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))


@pytest.mark.parametrize(
    ("transposed", "dtype"),
    [((True, False), jnp.float32), ((False, True), jnp.bfloat16), ((False, False), jnp.float32)],
)
def test_products_are_within_their_bound(transposed, dtype):
    a = normal(ROWS, SUMMED) * np.float32(2.0 ** np.arange(-26, 27))[:, None]
    b = normal(COLUMNS, SUMMED, seed=1)
    a[:, 7] *= 1e4
    a[3] = 0
    a[4], b[4] = 1, 1  # the largest sums
    a, b = a.astype(dtype), b.astype(dtype)
    found = products.in_int16(
        a.T if transposed[0] else a, b.T if transposed[1] else b, transposed, None
    )
    a, b = a.astype(float), b.astype(float)
    assert (np.abs(found - a @ b.T) <= 3e-4 * norms(a, b)).all()
    assert relative_error(found[5:], a[5:] @ b.T) < 5e-4


def test_a_gram_matrix_is_symmetric_and_adds_to_its_total():
    x = normal(300, COLUMNS)
    exact = np.float64(x).T @ x
    total = np.ones((COLUMNS, COLUMNS), np.float32)
    found = np.asarray(products.in_int16(x, None, (True, True), total))
    np.testing.assert_array_equal(found, found.T)
    assert np.abs(found - 1 - exact).max() < 1e-4 * exact.max()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_row_alone(fault):
    a = normal(ROWS, 300)
    a[5, 299] = fault
    found = products.in_int16(a, normal(COLUMNS, 300), (False, False), None)
    np.testing.assert_array_equal(
        ~np.isfinite(found), np.tile(np.arange(ROWS) == 5, (COLUMNS, 1)).T
    )


def test_a_linear_layer_has_the_gradients_of_a_product():
    x, w, dy = normal(130, 140), normal(150, 140, seed=1), normal(130, 150, seed=2)
    y, pull_back = jax.vjp(jax.jit(products.linear), x, w)
    expected = np.float64(x) @ w.T, np.float64(dy) @ w, np.float64(dy).T @ x
    for ours, exact in zip((y, *pull_back(dy)), expected, strict=True):
        assert relative_error(ours, exact) < 4e-4


def test_factors_and_solutions_match_float64():
    x, b = normal(300, 141), normal(141, COLUMNS, seed=1)
    b[:70, :64] = 0  # The kernel skips leading zeros.
    matrix = x.T @ x
    r = np.linalg.cholesky(np.float64(matrix)).T
    assert relative_error(triangular.cholesky(matrix), r) < 1e-6
    assert (
        relative_error(triangular.forward_solve(np.float32(r), b), np.linalg.solve(r.T, b)) < 1e-6
    )
    solution = np.linalg.solve(np.float64(matrix), b)
    assert relative_error(triangular.positive_definite_solve(matrix, b), solution) < 1e-5


def test_a_matrix_that_is_not_positive_definite_ends_in_nan():
    matrix = np.eye(100, dtype=np.float32)
    matrix[3, 3] = -1
    assert np.isnan(triangular.cholesky(matrix)[-1, -1])


@pytest.mark.parametrize("name", ["int4", "e2m1", "e4m3", "nf4"])
def test_the_best_grid_is_found(name):
    element = nf.get_format(name)
    values = np.unique(np.float64(nf.decode(np.arange(2**element.bits, dtype=np.uint8), element)))
    values = values[np.isfinite(values)]
    w, shift = normal(16, 37), normal(16, 37, seed=1) / 10
    own = trials.Factor(np.tril(normal(16, 16, seed=2), -1) / 8, np.exp(normal(16, seed=3)), 0)
    steps = np.float32(np.linspace(0.6, 1.1, 9)[:, None] * np.abs(w).max(0) / values[-1])

    errors, targets = np.zeros((2, 16, *steps.shape))
    losses = np.zeros(steps.shape)
    for j in range(16):
        targets[j] = w[j] + shift[j] + np.tensordot(own.feedback[j], errors, 1)
        rounded = values[np.abs((targets[j] / steps)[..., None] - values).argmin(-1)] * steps
        errors[j] = w[j] - rounded
        losses += own.costs[j] * (targets[j] - rounded) ** 2

    best, found = trials.best_trial(w, shift, own, trials.Grids(steps, 0, 0), element)
    np.testing.assert_array_equal(best, losses.argmin(0))
    np.testing.assert_allclose(found, targets[:, np.asarray(best), np.arange(37)], atol=1e-5)


@pytest.mark.parametrize("scheme", ["int4", "q4_k"])
def test_gptq_gives_the_codes_of_its_jax_form(scheme, monkeypatch):
    w, x = normal(24, 256), normal(400, 256, seed=1)
    scheme = nf.get_scheme(scheme, scale="search")
    native = nf.dequantize(nf.ptq.gptq(w, x.T @ x, scheme))
    monkeypatch.setattr(trials, "takes", lambda element: False)
    forget_traces()
    reference = nf.dequantize(nf.ptq.gptq(w, x.T @ x, scheme))
    forget_traces()
    # The sums differ in their order, so a row may meet a tie and then go its own way.
    assert (native == reference).all(1).mean() > 0.8
