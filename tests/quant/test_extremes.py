"""Inputs at the edges of the scales' range, checked against the input itself."""

import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.quant.division import corrected
from numfmt.quant.scheme import NAMED_SCHEMES
from tests.support import assert_same_floats, normal, relative_error

SCHEMES = [*NAMED_SCHEMES.values()]
SCHEMES += [nf.get_scheme(name, scale="search") for name in ("int4", "nvfp4", "mxfp4", "fp8")]
every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: f"{s.name}-{s.scale}")


@pytest.mark.parametrize("value", [0.005, 1e4])
def test_a_constant_nvfp4_block_comes_back(value):
    np.testing.assert_allclose(nf.fake_quantize(np.full(16, value), "nvfp4"), value, rtol=1e-3)


def test_a_zero_block_beside_a_small_one():
    w = np.float32([0, 1e-3]).repeat(16)
    q = nf.quantize(w, "nvfp4")
    assert np.isfinite(np.asarray(q.scale).astype(np.float32)).all()
    np.testing.assert_allclose(nf.dequantize(q), w, rtol=1e-3, atol=0)


@pytest.mark.compiler
def test_a_tiny_tensor_keeps_a_normal_scale():
    q = nf.quantize(np.float32([0, 1e-37]), "fp8-tensor")
    assert 2.0**-126 <= q.scale.item() < 1
    np.testing.assert_allclose(nf.dequantize(q), [0, 1e-37], rtol=0.07)


@pytest.mark.compiler
def test_nan_gives_an_mx_block_the_nan_scale():
    q = nf.quantize(np.float32([np.nan] + [1] * 63), "mxfp8")
    assert np.asarray(q.scale).view(np.uint8)[0] == 255
    assert_same_floats(nf.dequantize(q), [np.nan] * 32 + [1] * 32)


@every_scheme
def test_zeros_non_finite_values_and_extreme_sizes(scheme):
    w = normal(2, 256)
    np.testing.assert_array_equal(nf.fake_quantize(0 * w, scheme), 0)
    for bad in np.nan, np.inf, -np.inf:
        spoiled = w.copy()
        spoiled[0, 3] = bad
        values = np.asarray(nf.fake_quantize(spoiled, scheme))
        assert not np.isfinite(values[0, 3])
        if scheme.name not in ("fp8-tensor", "fp8-block"):  # where the rows share a scale
            assert relative_error(values[1], w[1]) < 0.15
    for size in [] if scheme.name == "fp16" else [1e-30, 3.3e38 / np.abs(w).max()]:
        scaled = w * np.float32(size)
        assert relative_error(nf.fake_quantize(scaled, scheme), scaled) < 0.15


@pytest.mark.parametrize("name", ["bf16", "fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("shape", [(), (0, 4), (4, 0)])
def test_scalars_and_empty_tensors(name, shape):
    q = nf.quantize(np.full(shape, 1.5), name)
    assert q.shape == nf.dequantize(q).shape == shape
    np.testing.assert_allclose(nf.dequantize(q), np.full(shape, 1.5), rtol=0.01)


@pytest.mark.compiler
def test_an_inexact_quotient_is_repaired():
    a, b = normal(10_000) * 100, np.abs(normal(10_000, seed=1))
    for error in range(-2, 3):
        estimate = ((a / b).view(np.int32) + error).view(np.float32)
        assert_same_floats(corrected(estimate, a, b), a / b)


LOPSIDED = nf.TableFormat((-0.25, -0.125, 0.25, 0.875))  # with no zero, and a range under 1
LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("scheme", "w"),
    [
        ("int4", [LARGEST, 1]),
        ("int4", [-LARGEST, 1]),
        (nf.get_scheme("int8", symmetric=False), [LARGEST, 1]),
        (nf.Scheme(LOPSIDED), [0, 0]),
        (nf.Scheme(LOPSIDED, scale_format="e4m3", two_level=True), [0, 0]),
        (nf.Scheme(nf.TableFormat((-0.125, 0.125)), scale_format="e4m3", two_level=True), [1e-36]),
        (nf.Scheme(LOPSIDED, scale_format="e8m0", scale="ceil"), [1.4e38, 0]),
    ],
)
def test_grids_that_lack_zero_or_reach_past_float32(scheme, w):
    w = np.float32(w)
    values = nf.fake_quantize(w, scheme)
    nf.testing.assert_within_scheme_bound(values, w, scheme)
    np.testing.assert_allclose(values[0], w[0], rtol=0.5, atol=1e-37)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    "scheme", ["int4", "bf16", "e2m2", nf.get_scheme("mxfp4", scale="ceil")], ids=str
)
def test_the_largest_16_bit_values_stay_finite(scheme, dtype):
    w = (float(jnp.finfo(dtype).max) * np.linspace(-1, 1, 256)).astype(dtype)
    for rounded in nf.fake_quantize(w, scheme), nf.dequantize(nf.quantize(w, scheme), dtype):
        assert rounded.dtype == dtype
        np.testing.assert_allclose(np.float64(rounded)[[0, -1]], np.float64(w)[[0, -1]], 0.26)


def test_values_that_a_type_never_held_still_overflow_it():
    assert float(nf.fake_quantize(jnp.bfloat16(1e5), "fp16")) == 65280
    for scheme in "int8", "bf16":
        assert np.isinf(nf.dequantize(nf.quantize(jnp.full(4, 7e4), scheme), jnp.float16)).all()
