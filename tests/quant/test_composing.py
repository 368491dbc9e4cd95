"""A QArray under indexing, reshaping and joining, against NumPy on its decoded values."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import s_

import numfmt as nf
from tests.support import assert_same_floats, normal, relative_error

SCHEMES = {
    "bf16": "bf16",
    "tensor": "fp8-tensor",
    "tile": nf.get_scheme("fp8-block", block=(4, 16)),
    "channel": nf.get_scheme("int8", symmetric=False),
    "3 bits": nf.get_scheme("int4", element="uint3", block=16),
    "nvfp4": "nvfp4",
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def stacked(scheme):
    """[3, 10, 40], with a size of its own for each matrix."""
    return nf.stack([nf.quantize(normal(10, 40, seed=i) * 9**i, scheme) for i in range(3)])


def check(q, expected):
    assert isinstance(q, nf.QArray) and q.shape == expected.shape
    assert_same_floats(np.asarray(q), expected)
    if q.ndim == 2 and q.size:  # the layouts read the scales in their own way
        w = q if q.axis == -2 else q.T
        x = normal(1, w.shape[0])
        assert relative_error(nf.matmul(x, w, "xla"), x @ np.float64(np.asarray(w))) < 1e-5


@each_scheme
@pytest.mark.sampled(3)
def test_indexing(scheme):
    q = stacked(scheme)
    values = np.asarray(q)
    picks = np.array([[9, 0], [4, 4]])
    for index in s_[-1], s_[:, 5], s_[1, 4:9, 16:35], s_[0, 7:0:-3], s_[None, 1:, picks], s_[2, :0]:
        check(q[index], values[index])
    check(q.mT[1, 32:, 2:], values.mT[1, 32:, 2:])
    check(q.T[:, 3], values.T[:, 3])
    check(jax.jit(lambda q, i: q[i])(q, 2), values[2])
    assert [each.shape for each in q] == [(10, 40)] * 3 == [q[0].shape] * len(q)


@each_scheme
@pytest.mark.sampled(3)
def test_reshaping(scheme):
    q = stacked(scheme)
    for tensor, shape in (q, (-1, 40)), (q, (3, 2, 5, 40, 1)), (q.T, (40, 30)), (q[0], (5, 2, 40)):
        check(tensor.reshape(shape), np.asarray(tensor).reshape(shape))
    assert q[0].reshape(1, 10, 40).nbytes == q[0].nbytes


@each_scheme
@pytest.mark.sampled(3)
def test_joining(scheme):
    q = stacked(scheme)
    values = np.asarray(q)
    check(
        nf.concatenate([q[0], q[1, :4], q[2]]),
        np.concatenate([values[0], values[1, :4], values[2]]),
    )
    check(nf.concatenate([q[0].T, q[1].T], 1), np.concatenate([values[0].T, values[1].T], 1))
    check(nf.stack([q[0], q[2]], -1), np.stack([values[0], values[2]], -1))
    for axis, parts in (
        (0, (q[:1], q[1:])),
        (1, (q[:, :4], q[:, 4:])),
        (2, (q[..., :16], q[..., 16:])),
    ):
        check(whole := nf.concatenate(parts, axis), values)
        assert whole.nbytes == q.nbytes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q: q[:, 8:], "starts at a multiple of 16"),
        (lambda q: q[0, 3], "dequantize it first"),
        (lambda q: q[4], "outside an axis of length 4"),
        (lambda q: q[np.ones(4, bool)], "not bool"),
        (lambda q: q.reshape(8, 20), "must stay whole"),
        (lambda q: nf.concatenate([q, q], 1), "whole blocks of 16"),
        (
            lambda q: nf.concatenate([q[:, :16], nf.quantize(normal(4, 16), "nvfp4")], 1),
            "tensor sca",
        ),
        (lambda q: nf.stack([q, q[:2]]), "shapes and quantized axes must match"),
        (
            lambda q: nf.stack([q, nf.quantize(normal(4, 40), nf.get_scheme("nvfp4", block=32))]),
            "block is 16 in nvfp4 and 32 in nvfp4",
        ),
    ],
)
def test_what_would_round_again_is_refused(change, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        change(nf.quantize(normal(4, 40), "nvfp4"))


def test_a_permutation_follows_its_rows():
    codes, order = np.arange(32).reshape(2, 16) % 16, np.roll(np.arange(16), 3)
    scheme, scale = nf.get_scheme("int4", block=8, symmetric=True), np.float32([[1, 2], [3, 4]])
    a = nf.QArray.from_codes(codes, scale, scheme, permutation=order)
    b = nf.QArray.from_codes(codes, scale, scheme)
    assert_same_floats(nf.stack([a, b])[0, 1], np.asarray(a)[1])
    assert_same_floats(nf.concatenate([a, b]), np.concatenate([a, b]))
    with pytest.raises(ValueError, match="permuted"):
        a[:, 8:]


def test_the_scale_rule_is_no_part_of_the_type():
    searched = nf.get_scheme("nvfp4", scale="search")
    a, b = nf.quantize(normal(8, 32), "nvfp4"), nf.quantize(normal(8, 32, seed=1), searched)
    assert jax.tree.structure(a) == jax.tree.structure(b) and b.scheme == searched
    assert jax.tree.structure(nf.prepare(a.T)) == jax.tree.structure(nf.prepare(b.T))
    assert_same_floats(jax.lax.cond(False, lambda: a, lambda: b), b)
    x = normal(2, 32)
    assert relative_error(x @ np.concatenate([a, b]).T, nf.matmul(x, nf.prepare([a.T, b.T]))) < 1e-3


def test_a_name_is_kept_and_drives_nothing(tmp_path):
    w, hessian = normal(4, 32), np.eye(32)
    mine = nf.get_scheme("fp8", name="mine")
    for make in lambda s: nf.quantize(w, s), lambda s: nf.ptq.gptq(w, hessian, s):
        nf.checkpoints.save(tmp_path / "a", {"a": make("fp8"), "b": make(mine)}, force=True)
        assert [q.scheme.name for q in nf.checkpoints.load(tmp_path / "a").values()] == [
            "fp8",
            "mine",
        ]
    assert nf.get_scheme("E2M2") == nf.Scheme("e2m2", block=32, scale_format="bf16")


def test_the_matmul_operator():
    w, x = normal(8, 32), jnp.asarray(normal(3, 32))
    q, c = nf.quantize(w, "int8"), nf.lossless.compress(w.astype(jnp.bfloat16))
    assert (q.dtype, c.dtype) == (jnp.float32, jnp.bfloat16)
    for each in q, c:
        expected = x @ np.float32(each).T
        assert_same_floats(x @ each.T, nf.matmul(x, each.T))
        assert relative_error(x @ nf.prepare(each.T), expected) < 1e-3
        assert relative_error(each @ x.T, expected.T) < 1e-3
        assert relative_error(each @ x[0], expected[0]) < 1e-3
    assert nf.quantize_tree({"c": c, "q": q}, "int4") == {"c": c, "q": q}


@pytest.mark.parametrize(
    "where", [lambda name: name == "a", {"a"}.__contains__, re.compile("a").match]
)
def test_every_where_takes_the_same_forms(where, tmp_path):
    from flax import nnx

    tree = {"a": normal(4, 4), "b": normal(4, 4)}
    assert [type(leaf) for leaf in nf.quantize_tree(tree, "int8", where=where).values()] == [
        nf.QArray,
        np.ndarray,
    ]
    nf.checkpoints.save(tmp_path / "f", tree)
    assert [*nf.checkpoints.load(tmp_path / "f", where=where)] == ["a"]
    model = nnx.Dict({name: nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for name in tree})
    small = nf.nn.quantize_model(model, "int8", where=where)
    assert (type(small["a"]), type(small["b"])) == (nf.nn.QuantizedLinear, nnx.Linear)


def test_a_where_that_needs_more_than_a_name_is_refused():
    with pytest.raises(TypeError, match="collect the names first"):
        nf.quantize_tree({"a": normal(4, 4)}, "int8", where=lambda name, leaf: leaf.ndim == 2)


def test_a_tensor_works_with_no_other_import():
    code = """
import sys
import numfmt
assert "flax" not in sys.modules
import numpy as np
finders = list(sys.meta_path)
from numfmt.quant import quantize
assert not [f for f in sys.meta_path if f not in finders and "numfmt" in type(f).__module__]
assert "numfmt.ops" not in sys.modules
q = quantize(np.full((2, 32), 3.0), "mxfp4", implementation="xla")
assert (np.asarray(q[0]) == 3).all() and (np.ones(32, np.float32) @ q.T == 96).all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
