import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.llm.evaluation import evaluate
from numfmt.llm.model import likeliest
from numfmt.llm.packing import packed
from numfmt.quant.qarray import leaf_bytes
from tests.llm.tiny import BASE, TOKENS, VARIANTS, save_model
from tests.support import normal, relative_error

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_bytes())


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(name, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path, **VARIANTS[name]))
    np.testing.assert_allclose(model(TOKENS)[0, -1, :8], GOLDEN[name], atol=2e-5)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_cache_gives_the_logits_of_a_whole_pass(name, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path, **VARIANTS[name]))
    cache, parts = model.init_cache(1, 20), []
    for tokens in np.split(TOKENS, [18, 19], 1):
        logits, cache = model.extend(tokens, cache)
        parts.append(logits)
    np.testing.assert_allclose(np.hstack(parts), model(TOKENS), atol=2e-5)
    with pytest.raises(ValueError, match="room for 20 positions"):
        model.extend(TOKENS[:, :1], cache)


@pytest.mark.compiler
def test_generate(tmp_path):
    model = nf.nn.quantize_model(nf.llm.load_model(save_model(tmp_path)), "int8")
    prompt = TOKENS[:, :8].reshape(2, 4)
    greedy = np.asarray(nf.llm.generate(model, prompt, 6))
    best = model(np.hstack([prompt, greedy])).argmax(-1)
    np.testing.assert_array_equal(greedy, best[:, 3:-1])
    stopped = nf.llm.generate(model, prompt, 6, stop_tokens=[greedy[0, 1]])
    assert (stopped[0, 1:] == greedy[0, 1]).all()
    first, again, other = (
        nf.llm.generate(model, prompt, 6, temperature=2.0, key=jax.random.key(seed))
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    with pytest.raises(ValueError, match="and a key"):
        nf.llm.generate(model, prompt, 6, temperature=1.0)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_generation_packs_16_bit_weights_and_changes_no_logit(name, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path, **VARIANTS[name]))
    model = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), model)
    fast = packed(model)
    assert fast.layers[0].mlp.paired is not None and type(model.layers[0].mlp.up_proj) is nnx.Linear
    assert isinstance(fast.embed_tokens, nf.nn.QuantizedEmbed) == (model.lm_head is None)
    assert leaf_bytes(fast) < 1.4 * leaf_bytes(model)  # padding, and no float32 copy
    np.testing.assert_allclose(fast(TOKENS), model(TOKENS), atol=2e-5)


def test_the_likeliest_token_is_the_first_maximum():
    scores = normal(3, 700)
    scores[0, [300, 10, 699]], scores[1, 699] = 9, 9
    np.testing.assert_array_equal(likeliest(scores), scores.argmax(-1))


def test_scores_match_float64(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    other, windows = nf.nn.quantize_model(model, "mxfp4"), TOKENS.reshape(2, 10)
    p, q = (np.asarray(jax.nn.log_softmax(m(windows)), np.float64)[:, :-1] for m in (model, other))
    kl = (np.exp(p) * (p - q)).sum(-1).mean(-1)
    _, score = evaluate(model, [other], windows)
    loss = -np.take_along_axis(q, windows[:, 1:, None], -1).mean()
    assert score.perplexity == pytest.approx(np.exp(loss), 1e-5)
    assert (score.kl, score.kl_standard_error) == pytest.approx((kl.mean(), np.ptp(kl) / 2), 1e-3)
    assert score.top1_agreement == pytest.approx((p.argmax(-1) == q.argmax(-1)).mean())


def test_mistakes_in_scoring_and_sampling_name_their_cause(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    for windows, cause in ([], "no window"), ([1, 2], "a row of two"), ([[1, -1]], "token -1"):
        with pytest.raises(ValueError, match=cause):
            evaluate(model, [], windows)
    with pytest.raises(ValueError, match=r"lengths \[1, 2\]"):
        nf.llm.generate(model, [[1], [1, 2]], 2)


def test_shards_load_and_a_missing_one_is_named(tmp_path):
    expected = nf.llm.load_model(save_model(tmp_path))(TOKENS)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file(
            {name: tensors[name] for name in tensors if places[name] == shard}, tmp_path / shard
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    np.testing.assert_array_equal(nf.llm.load_model(tmp_path)(TOKENS), expected)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors"):
        nf.llm.load_model(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "falcon"}, "'falcon' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "32"}, "hidden_size must be a positive integer"),
        ({"intermediate_size": 50}, "but the config implies"),
        ({"num_hidden_layers": 3}, "lacks 9 tensors"),
        ({"num_hidden_layers": 1}, "has no place"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, cause, tmp_path):
    (save_model(tmp_path) / "config.json").write_text(json.dumps(BASE | options))
    with pytest.raises(ValueError, match=cause):
        nf.llm.load_model(tmp_path)


def test_paired_projections_give_the_same_logits(tmp_path):
    model = nf.nn.quantize_model(
        nf.llm.load_model(save_model(tmp_path, **VARIANTS["llama"])), "nvfp4"
    )
    paired = nf.llm.pair_projections(model)
    assert paired.layers[0].mlp.paired.out_features == 96 and model.layers[0].mlp.paired is None
    assert paired.layers[1].self_attn.q_proj is None
    np.testing.assert_allclose(paired(TOKENS), model(TOKENS), atol=1e-4)


@pytest.mark.parametrize("kv", ["fp8", "int8"])
def test_a_quantized_cache(kv, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    whole, _ = model.extend(TOKENS, model.init_cache(1, 20, kv))
    _, cache = model.extend(TOKENS[:, :12], model.init_cache(1, 20, kv))
    assert cache.layers[0][0].nbytes == 2 * 20 * (8 + 4)
    np.testing.assert_allclose(model.extend(TOKENS[:, 12:], cache)[0], whole[:, 12:], atol=1e-3)
    assert 1e-4 < relative_error(whole, model(TOKENS)) < 0.2
    assert nf.llm.generate(model, TOKENS, 2, kv=kv)[0, 0] == whole[0, -1].argmax()
    with pytest.raises(ValueError, match="shares a scale between positions"):
        model.init_cache(1, 20, "fp8-tensor")


@pytest.mark.parametrize("kv", ["int4", "nvfp4"])
def test_a_narrow_cache_is_not_drowned_by_large_channels(kv, tmp_path):
    model = nf.llm.load_model(save_model(tmp_path, head_dim=32))
    plain = model(TOKENS)
    usual = relative_error(model.extend(TOKENS, model.init_cache(1, 20, kv))[0], plain)
    # One pair of channels grows in each key and shrinks in each query, which keeps the scores.
    gain = np.where(np.arange(32) % 16 == 3, 64, 1).astype(np.float32)
    for layer in model.layers:
        for linear, factor in (layer.self_attn.k_proj, gain), (layer.self_attn.q_proj, 1 / gain):
            linear.kernel[...] *= np.resize(factor, linear.kernel.shape)
    assert relative_error(model(TOKENS), plain) < 1e-4

    whole, _ = model.extend(TOKENS, model.init_cache(1, 20, kv))
    _, cache = model.extend(TOKENS[:, :12], model.init_cache(1, 20, kv))
    assert cache.layers[0][0].nbytes < 2 * 20 * 32 * 5 / 8
    np.testing.assert_allclose(model.extend(TOKENS[:, 12:], cache)[0], whole[:, 12:], atol=1e-3)
    assert 1e-4 < relative_error(whole, plain) < 1.2 * usual < 0.3
    assert nf.llm.generate(model, TOKENS, 2, kv=kv)[0, 0] == whole[0, -1].argmax()
