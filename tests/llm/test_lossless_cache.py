import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numfmt as nf
from numfmt.lossless import appending
from tests.llm.tiny import TOKENS, save_model


@pytest.fixture
def model(tmp_path):
    """Some channels of its values are so small that they need the side list."""
    model = nf.llm.load_model(save_model(tmp_path), dtype=jnp.bfloat16)
    kernel = model.layers[1].self_attn.v_proj.kernel
    kernel[...] = kernel[...].at[:, 3].multiply(1e-9)
    return model


def test_every_pattern_comes_back():
    bits = np.random.default_rng(0).permutation(2**16).astype(np.uint16).reshape(2, 512, 64)
    stored = appending.empty(bits.shape)
    for start in 0, 256:
        new = jnp.asarray(bits[:, start : start + 256].view(jnp.bfloat16))
        stored = appending.grown(stored, int(appending.shortfall(stored, new)))
        stored = appending.appended(stored, new, start, True)
    np.testing.assert_array_equal(appending.decoded_bits(stored), bits)


def test_an_append_that_does_not_fit_changes_nothing(model):
    extend, empty = (
        jax.jit(lambda cache: model.extend(TOKENS, cache)),
        model.init_cache(1, 20, "lossless"),
    )
    logits, refused = extend(empty)
    assert refused.shortfall > 0 and np.isnan(logits).all()
    chex.assert_trees_all_equal(jax.tree.leaves(refused[:2]), jax.tree.leaves(empty[:2]))
    logits, cache = extend(refused.grown())
    assert (cache.length, cache.shortfall) == (20, 0)
    np.testing.assert_array_equal(logits, extend(model.init_cache(1, 20))[0])


@pytest.mark.parametrize("prompt", [1, 6])
@pytest.mark.sampled(1)
def test_generation_grows_the_list_and_gives_the_same_tokens(model, prompt):
    options = {"temperature": 1.0, "key": jax.random.key(0)}
    plain, lossless = (
        nf.llm.generate(model, TOKENS[:, :prompt], 8, kv=kv, **options) for kv in (None, "lossless")
    )
    np.testing.assert_array_equal(lossless, plain)


def test_it_holds_only_bf16(tmp_path):
    with pytest.raises(ValueError, match="computes in float32"):
        nf.llm.load_model(save_model(tmp_path)).init_cache(1, 4, "lossless")
