"""A quantized KV cache beside large channels, and caches that do not fit their model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from tests.llm.tiny import TOKENS, save_model

SLOW = [6, 7, 14, 15]  # of a head's 16 channels, the pairs that RoPE turns most slowly
WINDOW = np.random.default_rng(1).integers(0, 64, (1, 64))


def model_with(folder, changes, **options):
    tensors = load_file(save_model(folder, head_dim=16, **options) / "model.safetensors")
    for name, tensor in tensors.items():
        for ending, change in changes.items():
            if name.endswith(ending):
                heads = tensor.reshape(-1, 16)
                heads[:, SLOW] = change(heads[:, SLOW])
    save_file(tensors, folder / "model.safetensors")
    return nf.llm.load_model(folder)


def kl_of_cache(model, kv):
    exact = jax.nn.log_softmax(model(WINDOW))
    first, cache = model.extend(WINDOW[:, :32], model.init_cache(1, 64, kv))
    rounded = jax.nn.log_softmax(
        jnp.concatenate([first, model.extend(WINDOW[:, 32:], cache)[0]], 1)
    )
    return float((jnp.exp(exact) * (exact - rounded)).sum(-1).mean())


# Each is the model's settings, and what is done to the slow channels of some tensors.
LARGE_CHANNELS = {
    "key bias": ({"model_type": "qwen2"}, {"k_proj.bias": lambda b: 150}),
    "value bias": (
        {"model_type": "qwen2"},
        {"v_proj.bias": lambda b: 150, "o_proj.weight": lambda w: 0},
    ),
    "key gain": (
        {"model_type": "qwen3"},
        {"k_norm.weight": lambda g: g * 100, "q_norm.weight": lambda g: g / 100},
    ),
}


@pytest.mark.parametrize("case", LARGE_CHANNELS)
def test_large_channels_do_not_drown_the_others(case, tmp_path):
    options, changes = LARGE_CHANNELS[case]
    model = model_with(tmp_path, changes, **options)
    assert kl_of_cache(model, "int8") < 1e-3
    assert kl_of_cache(model, "fp8") < 1e-2


def test_paired_projections_keep_their_biases_out_of_the_cache(tmp_path):
    options, changes = LARGE_CHANNELS["key bias"]
    model = nf.nn.quantize_model(model_with(tmp_path, changes, **options), "int8")
    assert kl_of_cache(nf.llm.pair_projections(model), "int8") < 1e-3


@pytest.mark.parametrize("kv", [None, "int8", "lossless"])
def test_a_cache_that_was_cast_or_is_for_another_batch_is_refused(kv, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path), dtype=jnp.bfloat16)
    cache = model.init_cache(1, 20, kv)
    cast = cache._replace(layers=jax.tree.map(lambda leaf: leaf.astype(jnp.float16), cache.layers))
    with pytest.raises(TypeError, match="was cast"):
        model.extend(TOKENS, cast)
    with pytest.raises(ValueError, match=r"shape \(2, 2, 20, 8\), but these tokens need \(1,"):
        model.extend(TOKENS, model.init_cache(2, 20, kv))
