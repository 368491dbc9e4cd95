import math

import pytest

import numfmt as nf
from numfmt.bench.recipe_text import parsed
from numfmt.bench.training import lifts_at


def test_a_curve_lifts_only_if_it_stays_above():
    baseline = [2.0] * 100
    assert lifts_at([3.0] * 50 + [2.01] * 50, baseline) is None
    assert lifts_at([2.0] * 60 + [2.5] * 40, baseline) == 60
    assert lifts_at([2.0] * 70 + [math.nan] * 30, baseline) == 70


def test_a_recipe_is_read_by_name_or_as_it_is_spelled():
    noisy = nf.training.Cast(nf.get_scheme("mxfp4", scale="ceil"), rounding="stochastic")
    text = "nf.Recipe(weights=fp8, gradients=Cast(get_scheme('mxfp4', scale=ceil), "
    text += "rounding=stochastic), input_gradient={weights: None})"
    expected = nf.Recipe(weights="fp8", gradients=noisy, input_gradient={"weights": None})
    assert parsed(repr(nf.MXFP4Scaling(hadamard=16))) == nf.MXFP4Scaling(hadamard=16)
    assert parsed(text) == expected and parsed("INT8") == nf.INT8Scaling()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("print(1)", "print is none of"),
        ("Recipe(", "cannot read"),
        ("Recipe(size=3)", "size"),
        ("Cast('fp8')", "is a Cast, and not a recipe"),
    ],
)
def test_other_text_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parsed(text)
