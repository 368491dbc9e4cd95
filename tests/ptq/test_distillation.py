import dataclasses

import chex
import numpy as np
import pytest

import numfmt as nf
from numfmt.ptq.distillation import divergence
from tests.support import normal

ORIGINAL = {"w": normal(10, 64) / 4, "norm": np.ones(64, "f"), "table": normal(4, 4)}
BATCHES = normal(44, 32, 64, seed=1)


def apply(params, x):
    return (x * params["norm"]) @ params["w"].T


def kl(params):
    x, params = normal(500, 64, seed=2), params | {"w": nf.dequantize(params["w"])}
    return divergence(apply(ORIGINAL, x), apply(params, x)).mean()


def test_it_finds_scales_that_were_spoiled_and_keeps_the_format():
    q = nf.quantize(ORIGINAL["w"], nf.get_scheme("int4", block=16))
    factors = np.exp(normal(10, 4) / 5)
    spoiled = dataclasses.replace(q, _scale=(q.scale * factors).astype(q.scale.dtype))
    before = ORIGINAL | {"w": spoiled}
    after = nf.ptq.distill(apply, ORIGINAL, before, BATCHES[4:], BATCHES[:4], learning_rate=0.03)
    assert kl(before) > 3 * kl(ORIGINAL | {"w": q}) > 2.5 * kl(after)
    assert kl(nf.ptq.distill(apply, ORIGINAL, before, BATCHES[4:], BATCHES[:4])) < kl(before)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    assert (after["w"].codes == q.codes).all() and after["table"] is before["table"]


def test_steps_that_harm_the_held_out_batches_are_dropped():
    before, steps = ORIGINAL | {"w": nf.quantize(ORIGINAL["w"], "int8")}, []
    options = {"learning_rate": 1, "progress": lambda _, done, __: steps.append(done)}
    after = nf.ptq.distill(apply, ORIGINAL, before, BATCHES[4:], BATCHES[:4], **options)
    assert kl(after) == kl(before) and max(steps) == 20


def test_a_call_with_nothing_to_do_is_refused():
    coarse = {"w": nf.quantize(ORIGINAL["w"], "mxfp4")}
    with pytest.raises(ValueError, match="nothing to tune"):
        nf.ptq.distill(apply, ORIGINAL, coarse, BATCHES, BATCHES)
    with pytest.raises(ValueError, match="at least one batch"):
        nf.ptq.distill(apply, ORIGINAL, coarse, BATCHES, [])
