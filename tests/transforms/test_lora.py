import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.testing import assert_bit_identical
from tests.support import normal, relative_error
from tests.tracing import models
from tests.tracing.models import MODELS, decoded

pytestmark = pytest.mark.filterwarnings("error:.*(decoded for|left alone)")
X = normal(4, 64, seed=1)


def served(apply):
    return nf.transform(apply, implementation="xla")


def linear(params, x):
    return x @ params["w"]


def trained(params, apply=linear, x=X):
    return models.seeded(nf.init_lora(params, 2, jax.random.key(0), like=(apply, x), alpha=1))


def change(adapter):
    return adapter.scale * (np.float64(adapter.a) * np.float64(adapter.b)).sum(-1)


@pytest.mark.parametrize("name", ["nnx_attention", "scanned_stack", "dense_experts"])
@pytest.mark.sampled(2)
def test_lora_is_the_base_plus_a_low_rank_change(name):
    apply, params, x = MODELS[name]()
    small = nf.quantize_tree(params, "nvfp4", like=(apply, x))
    adapters = nf.init_lora(small, 2, jax.random.key(0), like=(apply, x), alpha=1)
    assert not any(each.b.any() for each in adapters.values())

    def merged(adapters):
        def add(path, w):
            each = adapters.get(jax.tree_util.keystr(path, simple=True, separator="/"))
            return w if each is None else w + 0.5 * (each.a * each.b).sum(-1)

        return jnp.square(apply(jax.tree.map_with_path(add, base), x)).mean()

    def adapted(adapters):
        return jnp.square(served(apply)(nf.with_lora(small, adapters), x)).mean()

    base, adapters = decoded(small), models.seeded(adapters)
    found, expected = (jax.jit(jax.value_and_grad(f))(adapters) for f in (adapted, merged))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max() + 1e-12)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("nnx_attention", "int4"), ("scanned_stack", "nvfp4"), ("dense_experts", "fp8-tensor")],
)
def test_merged_weights_give_what_adapted_ones_do(name, scheme):
    apply, params, x = MODELS[name]()
    small = nf.quantize_tree(params, scheme, like=(apply, x))
    adapters = trained(small, apply, x)
    expected = jax.jit(served(apply))(nf.with_lora(small, adapters), x)
    dense = nf.merge_lora(small, adapters)
    assert relative_error(apply(dense, x), expected) < 1e-5
    assert relative_error(apply(decoded(small), x), expected) > 1e-2
    again = nf.quantize_tree(dense, scheme, like=(apply, x))
    assert_bit_identical(nf.merge_lora(small, adapters, requantize=True), again)


@pytest.mark.parametrize("pack", [lambda w: w, nf.lossless.compress])
def test_a_bf16_weight_is_rounded_once_to_bf16(pack):
    w = normal(64, 8).astype(jnp.bfloat16)
    params = {"w": pack(w), "bias": np.ones(8)}
    adapters = trained(params)
    merged = nf.merge_lora(params, adapters)
    assert merged["bias"] is params["bias"] and merged["w"].dtype == jnp.bfloat16
    exact = np.float64(w) + change(adapters["w"])
    np.testing.assert_allclose(np.float64(merged["w"]), exact, rtol=2**-8, atol=1e-6)


def test_a_calibrated_weight_keeps_its_basis():
    rng = np.random.default_rng(0)
    base = dataclasses.replace(
        nf.quantize(normal(64, 8), "int8", 0),
        permutation=jnp.asarray(rng.permutation(64), jnp.int32),
        rotation=16,
        channel_scale=jnp.asarray(rng.uniform(0.5, 2, 64), jnp.bfloat16),
    )
    adapters = trained({"w": base})
    merge = jax.jit(nf.merge_lora, static_argnames="requantize")
    merged = merge({"w": base}, adapters, requantize=True)["w"]
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    exact = np.float64(base) + change(adapters["w"])
    assert (
        relative_error(np.asarray(merged), exact) < 0.01 < relative_error(np.asarray(base), exact)
    )


def test_what_cannot_be_merged_is_refused():
    q = nf.quantize(normal(64, 8), "int8", 0)
    adapters = trained({"w": q})
    with pytest.raises(ValueError, match="adapter for w, but no such parameter"):
        nf.merge_lora({"v": q}, adapters)
    with pytest.raises(ValueError, match=r"w has shape \(64, 1\), but its adapter is for"):
        nf.merge_lora({"w": normal(64, 1)}, adapters)
    for params in {"w": nf.prepare(q, "xla")}, nf.with_lora({"w": q}, adapters):
        with pytest.raises(TypeError, match="prepared or already adapted"):
            nf.merge_lora(params, adapters)
