"""A user's own pass is run by the engine, for any function and for a language model."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.calibration import GPTQ, Clipping, InputTransform, Needs, Pass, ScaleSearch
from numfmt.testing import assert_bit_identical
from tests.llm.tiny import save_model
from tests.support import normal

W, X = normal(32, 16), normal(64, 32, seed=1)


@dataclasses.dataclass(frozen=True)
class Custom(Pass):
    """It does what it is given."""

    on_apply: object = None
    on_transform: object = None
    needs: Needs = Needs()

    def apply(self, layers):
        return layers if self.on_apply is None else self.on_apply(layers)

    def transform(self, layers):
        return None if self.on_transform is None else self.on_transform(layers)


def calibrated(*passes):
    return nf.ptq.calibrate(lambda w, x: x @ w, W, [X], "int8", passes)


def without_first_input(layers):
    return layers._replace(w=layers.w.at[:, 0].set(0))


def test_a_pass_sees_the_statistics_and_changes_the_weights():
    def check(layers):
        np.testing.assert_allclose(layers.statistics.hessian, X.T @ X, atol=1e-4)
        assert layers.samples == 64 and {*map(tuple, np.array(layers.sample))} <= {*map(tuple, X)}
        return without_first_input(layers)

    values = np.asarray(calibrated(Custom(check, needs=Needs(sample=True))))
    np.testing.assert_allclose(values, W * (np.arange(32) > 0)[:, None], atol=0.02)


def test_the_same_pass_runs_on_a_language_model(tmp_path):
    options = {"method": [Custom(without_first_input)], "windows": 1, "length": 8, "score": False}
    nf.quantize_checkpoint(save_model(tmp_path / "model"), tmp_path / "out", "int8", **options)
    stored = nf.checkpoints.load(tmp_path / "out").values()
    weights = [np.asarray(q) for q in stored if isinstance(q, nf.QArray)]
    assert len(weights) == 14 and all(w[:, 1].any() and not w[:, 0].any() for w in weights)


def test_the_rounding_pass_runs_last_wherever_it_stands():
    def quantized(*passes):
        return nf.ptq.calibrate(lambda w, x: x @ w, W, [X], "int4", passes)

    assert_bit_identical(quantized(GPTQ(), ScaleSearch()), quantized(ScaleSearch(), GPTQ()))


def test_of_alternatives_the_best_is_kept():
    def coarse_or_fine(layers):
        return [layers._replace(scheme=nf.get_scheme(name)) for name in ("int3", "int6", "int4")]

    assert calibrated(Custom(coarse_or_fine)).scheme.name == "int6"


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ([GPTQ(), Clipping()], "only one of"),
        ([Custom(lambda a: a.rounded(nf.quantize(a.w, "int8")))], "needs must set `rounding`"),
        ([Custom(needs=Needs(rounding="nearest"))], r"must return layers.rounded\(q\)"),
        ([Custom(lambda a: a._replace(w=a.w.T))], r"changed weights of \(16, 32\) to \(32, 16\)"),
        ([Custom(lambda a: a.w)], "must return Layers"),
        ([Custom(None, lambda a: InputTransform(jnp.zeros(32)))], "32 finite, positive scales"),
    ],
)
def test_a_pass_that_breaks_the_protocol_is_named(passes, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        calibrated(*passes)
