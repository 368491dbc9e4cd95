import jax
import jax.numpy as jnp
import pytest
from jax import lax

import numfmt as nf
from tests.support import normal
from tests.tracing import models

pytestmark = pytest.mark.compiler


def listed(model):
    return [(row.name, row.kind) for row in nf.products(*model())]


def test_names_are_paths_or_else_scopes():
    attention = "params/MultiHeadDotProductAttention_0"
    assert listed(models.linen_attention) == [
        ("params/Conv_0/kernel", "conv"),
        ("params/ConvTranspose_0/kernel", "conv"),
        *((f"{attention}/{name}/kernel", "dot") for name in ("query", "key", "value")),
        *((f"Model/MultiHeadDotProductAttention_0/dot_{i}", "dot") for i in (0, 1)),
        (f"{attention}/out/kernel", "dot"),
    ]
    names = ["loop", "stack/0", "fused/0:32", "fused/32:64", "stack/1", "rule"]
    assert listed(models.control_flow) == [(name, "dot") for name in names]
    assert listed(models.nnx_attention)[0] == ("embed/embedding/value", "gather")


def test_flops():
    rows = nf.products(*models.scanned_stack())
    assert [row.flops for row in rows] == [3 * 2 * 8 * 32 * n for n in (48, 48, 32)]
    assert "layers/up" in repr(rows) and "73,728" in repr(rows)
    conv = nf.products(*models.linen_attention())[0]
    assert conv.flops == 2 * (8 * 2 * 3 * 32) * (3 * 2 * 4)
    assert nf.products(*models.mixture("ragged"))[1].flops == 2 * 24 * 32 * 16


def test_a_weight_that_is_computed_keeps_its_name():
    def apply(params, x):
        return x @ (params["v"] / jnp.linalg.norm(params["v"], axis=0))

    assert nf.products(apply, models.tree(v=(4, 4)), normal(2, 4))[0].parameter == "v"


def test_a_product_that_cannot_be_rewritten_is_named():
    def loss(w, x):
        return lax.while_loop(lambda x: (x @ w).sum() < 0, jnp.abs, x).sum()

    with pytest.raises(ValueError, match="product params: it is in the condition of a while"):
        nf.training.transform(loss, nf.CurrentScaling()).init(normal(4, 4), normal(2, 4))
    mapped = jax.custom_batching.custom_vmap(lambda w, x: x @ w)
    mapped.def_vmap(lambda *_: None)
    with pytest.raises(ValueError, match="product params: it is inside custom_vmap_call"):
        nf.transform(mapped)(nf.quantize(normal(4, 4), "int8", 0), normal(2, 4))
