import numpy as np
import pytest

import numfmt as nf
from tests.support import normal, relative_error
from tests.tracing import models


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
