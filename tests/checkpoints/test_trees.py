"""Saving and loading whole pytrees."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import numfmt as nf
from numfmt.checkpoints import load, save
from tests.support import normal

X = normal(3, 32)


class Layer(NamedTuple):
    w: jax.Array
    b: jax.Array | None


def apply(params, x):
    for layer in params["layers"]:
        x = jnp.tanh(x @ layer.w)
    return x


@pytest.fixture
def params():
    return {"layers": [Layer(normal(32, 64), normal(64)), Layer(normal(64, 8), None)]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def assert_same(found, expected):
    """The structure holds the classes, the schemes and the adapters' scales."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def test_a_quantized_tree_loads_like_its_dense_parameters(params, path):
    small = nf.quantize_tree(params, "int4", like=(apply, X))
    save(path, small)
    assert_same(load(path, like=params), small)
    assert_same(load(path, like=jax.eval_shape(lambda: params)), small)
    assert_same(load(path), {"layers": [layer._asdict() for layer in small["layers"]]})
    assert [*load(path, where=lambda name: name.endswith("1/w"))] == ["layers/1/w"]


def test_containers_come_back_with_no_template(path):
    exact = nf.lossless.compress(jnp.bfloat16(normal(8, 256)), "fixed")
    tree = {"a": ([], {}, None, {3: exact, 10: np.int64(2**40)}), "b": [nf.quantize(X, "nvfp4")]}
    for each in tree, tree["b"][0], [X]:
        save(path, each, force=True)
        assert_same(load(path), each)


def test_adapters_keep_their_scale(params, path):
    small = nf.quantize_tree(params, "int8", like=(apply, X))
    fresh = nf.init_lora(small, 2, jax.random.key(0), like=(apply, X))
    scaled = nf.init_lora(small, 2, jax.random.key(1), like=(apply, X), alpha=np.float32(1.5))
    trained = jax.tree.map(lambda leaf: leaf + 0.1, scaled)
    save(path, trained)
    assert load(path)["layers/0/w"].scale == 0.75
    assert_same(load(path, like=fresh), trained)
    with pytest.raises(ValueError, match=r"layers/0/w is an adapter of shapes \(32, 1, 2\)"):
        load(path, like=nf.init_lora(small, 4, jax.random.key(0), like=(apply, X)))

    for base in small, params:
        adapted = nf.with_lora(base, trained)
        save(path, adapted, force=True)
        assert_same(load(path, like=params), adapted)


def test_a_training_state_loads_into_its_classes(path):
    def state(seed):
        model = nnx.state(nnx.Linear(4, 2, rngs=nnx.Rngs(seed)))
        return {"model": model, "optimizer": optax.adam(0.1).init(model)}

    save(path, state(0) | {"key": jax.random.key(7, impl="rbg"), "step": 3})
    found = load(path, like=state(1) | {"key": jax.random.key(0), "step": 0})
    assert found.pop("key") == jax.random.key(7, impl="rbg") and found.pop("step") == 3
    assert_same(found, state(0))


def test_each_mismatch_is_named(params, path):
    save(path, params)
    other = {"layers": [Layer(normal(32, 16), None), Layer(normal(64, 8), normal(8))]}
    with pytest.raises(ValueError) as refusal:
        load(path, like=other)
    assert str(refusal.value).endswith(
        "it lacks layers/1/b; it also has layers/0/b; "
        "its layers/0/w is of shape (32, 64), and not of shape (32, 16)"
    )


def test_a_tree_that_cannot_be_stored_is_refused(path):
    with pytest.raises(ValueError, match="both be named a/b"):
        save(path, {"a/b": X, "a": {"b": X}})
    with pytest.raises(TypeError, match="a/0 is a Prepared"):
        save(path, {"a": [nf.prepare(nf.quantize(X, "int8").T)]})
    assert not path.exists()
