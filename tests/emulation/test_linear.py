"""Recipes, transforms and comparisons that sum as a card does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.emulation import linear, matmul
from tests.llm.tiny import save_model
from tests.support import assert_same_floats, normal, relative_error
from tests.training.test_dot import step

X, W = abs(normal(8, 1024)), abs(normal(1024, 16, seed=1))


def elements(q):
    return nf.decode(q.codes, q.scheme.element)


def exact(a, b):
    return np.float64(np.asarray(a)) @ np.float64(np.asarray(b))


def test_scales_follow_the_cards_sum_of_each_block():
    a, b = nf.quantize(X, "fp8"), nf.quantize(W, "fp8", 0)
    sums = matmul(elements(a), elements(b), inputs="e4m3", accumulator="H100")
    assert relative_error(linear.product(a, b, "H100"), sums * a.scale * b.scale) < 2e-7

    a, b = nf.quantize(X, nf.get_scheme("fp8", block=128)), nf.quantize(W, "fp8-block", 0)
    expected = 0
    for block in range(8):
        run = slice(128 * block, 128 * block + 128)
        sums = matmul(elements(a)[:, run], elements(b)[run], inputs="e4m3", accumulator="H100")
        expected += np.asarray(sums) * np.asarray(a.scale)[:, block, None] * b.scale[block].item()
    assert relative_error(linear.product(a, b, "H100"), expected) < 2e-7


@pytest.mark.parametrize(
    ("left", "right", "accumulator", "bound"),
    [
        ("nvfp4", "nvfp4", "B200", 1e-6),
        ("int8", "int8", "A100", 1e-6),
        ("fp8", "int4", "fp32", 1e-5),
        (None, "int4", "A100", 1e-4),
    ],
)
def test_other_operands_meet_as_a_kernel_would_take_them(left, right, accumulator, bound):
    a = jnp.asarray(X) if left is None else nf.quantize(X, left)
    b = nf.quantize(W, right, 0)
    assert relative_error(linear.product(a, b, accumulator), exact(a, b)) < bound


def test_a_recipe_sums_all_three_products_as_the_card_does():
    x, w, dy = (abs(normal(256, 256, seed=seed)) for seed in range(3))
    expected, _ = step(x, w, dy, nf.CurrentScaling().init_dot())
    results, _ = step(x, w, dy, nf.CurrentScaling(accumulator="H100").init_dot())
    for result, wanted in zip(results, expected, strict=True):
        assert (result < wanted).all() and 1e-4 < relative_error(result, wanted) < 1e-2
    with pytest.raises(ValueError, match=r"^activations and weights in the output product: .*H100"):
        nf.NVFP4Scaling(accumulator="H100")


def test_a_transform_sums_as_the_card_does():
    def apply(w, x):
        return x @ w

    small = nf.quantize_tree(W, "fp8", like=(apply, X))
    served = nf.transform(apply, activations="fp8", accumulator="H100")
    expected = linear.product(nf.quantize(X, "fp8"), small, "H100")
    assert_same_floats(jax.jit(served)(served.prepare(small, X), X), expected)
    gradient = jax.grad(lambda x: served(small, x).sum())(X)
    assert relative_error(gradient[0], np.asarray(small).sum(1)) < 1e-6
    with pytest.raises(ValueError, match="no product takes a packed weight"):
        served(W, X)


def test_compare_takes_an_accumulator(tmp_path):
    model = save_model(tmp_path / "model")
    options = {"activations": "fp8", "windows": 1, "length": 8}
    coarse = nf.Accumulator(group=32, bits=2)
    rows = nf.compare(model, ["fp8"], accumulator=coarse, **options)
    assert "Accumulator: " in str(rows) and rows[0].decode_tokens_per_second is None
    assert rows[0].kl > 3 * nf.compare(model, ["fp8"], accumulator="H100", **options)[0].kl
    with pytest.raises(ValueError, match=r"cannot sum fp8 by fp8 inputs: .*A100"):
        nf.compare(model, ["fp8"], accumulator="A100", **options)
