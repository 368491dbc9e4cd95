"""A packed tensor whose leaves a user has mapped over gives the right result, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.quant.scheme import NAMED_SCHEMES
from tests.lossless.samples import weights
from tests.support import normal, relative_error

W, X = weights(32, 256), normal(3, 256, seed=1)
STORAGES = [*NAMED_SCHEMES, "q4_k", "q4_1", "fixed", "tiered"]


def stored(name):
    return nf.lossless.compress(W, name) if name in ("fixed", "tiered") else nf.quantize(W, name)


def floats_as(dtype, tree):
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
    )


def has_other_types(a, b):
    return any(jax.tree.leaves(jax.tree.map(lambda x, y: [x.dtype != y.dtype], a, b)))


@pytest.mark.parametrize("name", STORAGES)
def test_a_cast_weight_is_refused_by_every_product(name):
    w = stored(name).T
    refused = 0
    for form in w, *(jax.eval_shape(lambda w, i=i: nf.prepare(w, i), w) for i in (None, "xla")):
        for cast in (
            lambda tree: floats_as(jnp.bfloat16, tree),
            lambda tree: floats_as(jnp.float32, tree),
            lambda tree: jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), tree),
        ):
            if has_other_types(form, changed := jax.eval_shape(cast, form)):
                refused += 1
                with pytest.raises(TypeError, match=r"was cast from \w+ to (bfloat16|float32)"):
                    jax.eval_shape(nf.matmul, X, changed)
    assert refused >= 3


@pytest.mark.parametrize("name", ["nf4", "nvfp4", "mxfp4", "int8", "q4_k"])
def test_a_cast_tensor_is_refused_wherever_it_is_read(name, tmp_path):
    q = stored(name)
    cast = floats_as(jnp.bfloat16, q)
    for read in (
        nf.dequantize,
        np.asarray,
        lambda q: q.scale,
        lambda q: nf.prepare(q.T),
        lambda q: nf.error_report(W, q),
        lambda q: nf.matmul(q, stored("int8").T),
        lambda cast: nf.stack([q, cast]),
        lambda cast: nf.concatenate([q, cast]),
        lambda q: nf.dequantize(q[:2]),
        lambda q: nf.transform(lambda w, x: x @ w.T)(q, X),
        lambda q: nf.checkpoints.save(tmp_path / "q.safetensors", {"q": q}),
    ):
        with pytest.raises(TypeError, match="was cast from"):
            read(cast)
    assert not [*tmp_path.iterdir()]


def test_a_cast_lossless_tensor_is_not_decoded():
    with pytest.raises(TypeError, match="was cast from"):
        nf.lossless.decompress(jax.tree.map(jnp.float32, stored("fixed")))


@pytest.mark.parametrize("name", ["int4", "mxfp4", "fixed"])
def test_leaves_that_were_cut_are_refused(name):
    def halved(tree):
        largest = max(leaf.size for leaf in jax.tree.leaves(tree))
        return jax.tree.map(lambda a: a[: len(a) // 2] if a.size == largest else a, tree)

    for w in stored(name).T, nf.prepare(stored(name).T), nf.prepare(stored(name).T, "xla"):
        with pytest.raises(ValueError, match=r"has shape .* where the others call for"):
            nf.matmul(X, halved(w))


def test_a_cast_that_passes_over_packed_tensors_changes_nothing():
    def is_packed(node):
        return isinstance(node, nf.QArray | nf.Prepared)

    q = stored("nf4").T
    tree = {"stored": q, "prepared": nf.prepare(q), "bias": jnp.ones(32)}
    tree = jax.tree.map(
        lambda a: a if is_packed(a) else a.astype(jnp.bfloat16), tree, is_leaf=is_packed
    )
    for name in "stored", "prepared":
        assert relative_error(X @ tree[name], np.float64(X) @ np.float64(nf.dequantize(q))) < 1e-4
