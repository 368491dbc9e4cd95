import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from tests.support import assert_same_floats, normal

KINDS = ["bf16", "fp8-tensor", "fp8-block", "int8", "int4", "nvfp4", "mxfp6"]


@pytest.mark.parametrize("name", KINDS)
def test_stacks_scans_and_vmaps(name):
    w = normal(3, 37, 5) * np.float32([1, 100, 0.01])[:, None, None]
    parts = [nf.quantize(each, name, axis=0) for each in w]
    expected = np.stack([nf.dequantize(q) for q in parts])
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
    mapped = jax.vmap(lambda each: nf.quantize(each, name, axis=0))(w)
    assert stacked.shape == mapped.shape == w.shape and stacked.axis == -2
    assert_same_floats(nf.dequantize(stacked), expected)
    assert_same_floats(jax.lax.map(nf.dequantize, mapped), expected)
    assert_same_floats(nf.dequantize(stacked.mT), expected.mT)


def test_transposing_copies_nothing():
    q = nf.quantize(normal(2, 6, 40), "nvfp4")
    assert all(a is b for a, b in zip(jax.tree.leaves(q), jax.tree.leaves(q.T), strict=True))
    assert (q.T.shape, q.T.scale.shape, q.T.axis) == ((40, 6, 2), (3, 6, 2), -3)
    assert_same_floats(nf.dequantize(q.T), nf.dequantize(q).T)


@pytest.mark.parametrize(("name", "nbytes"), [("nvfp4", 3 * (18 + 3) + 4), ("mxfp6", 3 * (27 + 2))])
def test_bytes_are_real_and_known_without_computing(name, nbytes):
    assert nf.quantize(normal(3, 35), name).nbytes == nbytes
    abstract = jax.eval_shape(lambda w: nf.quantize(w, name), normal(3, 35))
    assert (abstract.shape, abstract.nbytes) == ((3, 35), nbytes)


@pytest.mark.parametrize("name", KINDS)
def test_from_codes_rebuilds_a_tensor_from_its_parts(name):
    q = nf.quantize(normal(37, 5), name, axis=0)
    parts = {"zero_point": q.zero_point, "tensor_scale": q.tensor_scale}
    rebuilt = nf.QArray.from_codes(q.codes, q.scale, name, axis=0, **parts)
    assert_same_floats(nf.dequantize(rebuilt), nf.dequantize(q))


def test_from_codes_keeps_a_scale_type_a_zero_point_and_a_permutation():
    order = np.roll(np.arange(16), 3)
    q = nf.QArray.from_codes(
        np.arange(16), np.float16([0.1]), "int4", zero_point=[2], permutation=order
    )
    assert q.scale.dtype == np.float16
    expected = (np.arange(16, dtype=np.float32) - 2) * np.float32(np.float16(0.1))
    assert_same_floats(nf.dequantize(q)[order], expected)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([16] * 16, np.uint8([56]), "nvfp4"), {}, "does not fit"),
        (([1] * 32, np.uint8([56]), "nvfp4"), {}, r"need \(2,\)"),
        (([1] * 16, [0.3], "nvfp4"), {}, "convert the float32 one first"),
        (([1] * 16, [1.0], "int4"), {}, "needs a zero_point"),
        (([1] * 16, [1.0], "int8"), {"tensor_scale": 2.0}, "two-level"),
        (([1, 2], [1.0], "int8"), {"permutation": [0, 0]}, "each index"),
    ],
)
def test_from_codes_refuses_parts_that_do_not_fit(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        nf.QArray.from_codes(*arguments, **options)
