"""Each assertion fails where it should, and the strategies reach the cases that they promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import find, settings

import numfmt as nf
from numfmt import testing
from numfmt.quant.scheme import NAMED_SCHEMES
from tests.support import normal

W = normal(4, 256)
NANS = np.uint32([0x7FC0_0000, 0x7FC0_0001]).view(np.float32)


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        (np.float32([1, 0]), np.float32([1, -0.0]), r"1 of 2 values, first at \[1\].*0x80000000"),
        (NANS[:1], NANS[1:], "0x7fc00001"),
        (np.float32(1), np.float16(1), "float32 .*not float16"),
        (np.zeros(2), np.zeros((1, 2)), r"not float64 \(1, 2\)"),
        ({"a": np.zeros(2)}, {"b": np.zeros(2)}, "structs"),
        ({"a": jax.random.key(0)}, {"a": jax.random.key(1)}, r"actual\['a'\] differs"),
        (nf.quantize(W, "int4"), nf.quantize(2 * W, "int4"), "_scale differs"),
    ],
)
def test_bit_identity(actual, expected, cause):
    testing.assert_bit_identical(actual, actual)
    with pytest.raises(AssertionError, match=cause):
        testing.assert_bit_identical(actual, expected)


def test_any_nan_matches_only_nan():
    testing.assert_bit_identical(NANS[0], NANS[1], any_nan=True)
    with pytest.raises(AssertionError):
        testing.assert_bit_identical(NANS[0], np.float32(1), any_nan=True)


@pytest.mark.parametrize("name", ["e4m3", "e2m1", "bf16", "int4", "nf4"])
def test_the_format_bound_tells_truncation_from_rounding(name):
    truncated = nf.round_to(W, name, "toward_zero")
    testing.assert_within_format_bound(truncated, W, name, "toward_zero")
    with pytest.raises(AssertionError, match=f"past {name}'s bound"):
        testing.assert_within_format_bound(truncated, W, name)


@pytest.mark.parametrize("name", NAMED_SCHEMES)
def test_the_scheme_bound_tells_truncation_and_a_wrong_scale_from_rounding(name):
    w = jnp.asarray(W, jnp.bfloat16)
    testing.assert_within_scheme_bound(nf.fake_quantize(w, name), w, name)
    right, truncated = (nf.fake_quantize(W, name, rounding=m) for m in ("nearest_even", "down"))
    for wrong in 2 * right, truncated:
        with pytest.raises(AssertionError, match="bound"):
            testing.assert_within_scheme_bound(wrong, W, name)


@pytest.mark.parametrize(("actual", "original"), [(0, np.nan), (np.nan, 1), (np.inf, 1)])
def test_nan_neither_appears_nor_vanishes(actual, original):
    for check in testing.assert_within_format_bound, testing.assert_within_scheme_bound:
        with pytest.raises(AssertionError, match="became"):
            check(np.float32([actual]), np.float32([original]), "int8")


@pytest.mark.parametrize(
    ("strategy", "wanted"),
    [
        (testing.tensors(), lambda x: x.size == 0),
        (testing.tensors(), lambda x: x.ndim == 0 and 0 < abs(x) < 2**-126),
        (testing.tensors((4,), jnp.bfloat16, finite=False), lambda x: np.isnan(x).any()),
        (testing.formats(5), lambda f: isinstance(f, nf.TableFormat) and f.name != "nf4"),
        (testing.float_formats(5), lambda f: f.bits == 5 and f.specials == "fnuz"),
        (testing.schemes(), lambda s: s.scale == "search" and not s.symmetric),
    ],
)
def test_the_strategies_reach_awkward_cases(strategy, wanted):
    assert wanted(find(strategy, wanted, settings=settings(max_examples=2000, phases=["generate"])))


MODES = "nearest_even", "nearest_away", "toward_zero", "up", "down"


@pytest.mark.parametrize("name", ["e4m3", "e2m1", "bf16", "int4", "nf4", "e3m0"])
def test_the_format_bound_fails_on_a_quantizer_that_does_not_round(name):
    for mode in *MODES, "stochastic":
        with pytest.raises(AssertionError, match=f"0.3000000.* but {mode} gives"):
            testing.assert_within_format_bound(np.float32(0.3), np.float32(0.3), name, mode)


@pytest.mark.parametrize("name", ["e2m1", "int4", "e3m0", nf.TableFormat((-4, -1, 0.5, 2))])
def test_the_format_bound_tells_each_mode_from_the_others(name):
    x = np.arange(-64, 65, dtype=np.float32) / 8  # with ties
    for used in MODES:
        rounded = nf.round_to(x, name, used)
        testing.assert_within_format_bound(rounded, x, name, used)
        testing.assert_within_format_bound(rounded, x, name, "stochastic")
        for claimed in set(MODES) - {used}:
            with pytest.raises(AssertionError, match=f"but {claimed} gives"):
                testing.assert_within_format_bound(rounded, x, name, claimed)


def test_a_result_in_the_formats_own_dtype_gets_no_allowance():
    truncated = nf.round_to(W, "e4m3", "toward_zero").astype(jnp.float8_e4m3fn)
    with pytest.raises(AssertionError, match="nearest_even gives"):
        testing.assert_within_format_bound(truncated, W, "e4m3")


@pytest.mark.parametrize("name", NAMED_SCHEMES)
def test_the_scheme_bound_fails_on_broken_quantizers(name):
    right = nf.fake_quantize(W, name)
    one_left_out = np.where(np.arange(256) == np.abs(W[0]).argsort()[128], W, right)
    for wrong in W, (W + right) / 2, one_left_out:
        with pytest.raises(AssertionError, match=r"not in the scheme|nearest_even gives"):
            testing.assert_within_scheme_bound(wrong, W, name)
    for used, claimed in ("down", "up"), ("nearest_even", "toward_zero"):
        rounded = nf.quantize(W, name, rounding=used)
        testing.assert_within_scheme_bound(rounded, W, name, rounding=used)
        with pytest.raises(AssertionError, match=f"{claimed} gives"):
            testing.assert_within_scheme_bound(rounded, W, name, rounding=claimed)


@pytest.mark.parametrize("name", ["nvfp4", "int4", "mxfp4"])
def test_the_scheme_bound_fails_on_scales_that_were_not_rounded(name):
    exact_scales = nf.get_scheme(name, scale_format="fp32", two_level=False)
    with pytest.raises(AssertionError, match="no scale of"):
        testing.assert_within_scheme_bound(nf.fake_quantize(W, exact_scales), W, name)
