"""What real checkpoints hold beside the tensors that their config implies."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import numfmt as nf
from tests.checkpoints.files import save_folder
from tests.llm.tiny import TOKENS, save_model
from tests.support import normal, relative_error

STATIC = {"type": "float", "num_bits": 8, "strategy": "tensor"}


def edited(folder, changes, config=None, **options):
    tensors = load_file(save_model(folder, **options) / "model.safetensors") | changes
    return save_folder(folder, {k: t for k, t in tensors.items() if t is not None}, config)


def logits(folder):
    return nf.llm.load_model(folder)(TOKENS)


def test_biases_that_the_config_does_not_mention(tmp_path):
    stated = save_model(tmp_path / "a", attention_bias=True, mlp_bias=True)
    biases = {k: t for k, t in load_file(stated / "model.safetensors").items() if "bias" in k}
    np.testing.assert_array_equal(logits(edited(tmp_path / "b", biases)), logits(stated))
    zeros = edited(tmp_path / "c", {name: 0 * bias for name, bias in biases.items()})
    np.testing.assert_array_equal(logits(zeros), logits(save_model(tmp_path / "d")))


def test_a_stored_head_wins_over_tying(tmp_path):
    untied, tied = save_model(tmp_path / "a"), {"tie_word_embeddings": True}
    tensors = load_file(untied / "model.safetensors")
    with pytest.warns(UserWarning, match="the stored head is used"):
        found = logits(edited(tmp_path / "b", tensors, **tied))
    np.testing.assert_array_equal(found, logits(untied))
    expected = logits(save_model(tmp_path / "c", **tied))
    same = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    for changes in same, same | {"model.embed_tokens.weight": None}:
        np.testing.assert_array_equal(logits(edited(tmp_path / "d", changes, **tied)), expected)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("{}_scale", {"quant_method": "compressed-tensors", "kv_cache_scheme": STATIC}),
        ("{0}_proj.{0}_scale", {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}),
    ],
)
def test_the_caches_scales_are_applied(name, config, tmp_path):
    scales = {"k": np.float32(2**-3), "v": np.float32(2**-8)}
    stored = {"model.layers.0.self_attn." + name.format(x): scale for x, scale in scales.items()}
    rounded = nf.llm.load_model(edited(tmp_path / "a", stored, config))
    plain = nf.llm.load_model(save_model(tmp_path / "b"))
    caches = [model.extend(TOKENS, model.init_cache(1, 20))[1] for model in (rounded, plain)]
    for found, exact, scale in zip(*(c.layers[0] for c in caches), scales.values(), strict=True):
        codes = np.clip(np.asarray(exact) / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        assert relative_error(found, codes.astype(np.float32) * scale) < 1e-6
    dense = nf.llm.load_model(tmp_path / "a", dense=True)
    np.testing.assert_array_equal(dense(TOKENS), plain(TOKENS))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_cache_scheme": STATIC | {"num_bits": 4}}, "kv_cache_scheme, the setting num_bits=4"),
        ({"config_groups": {"a": {"input_activations": STATIC}}}, "input_activations"),
        ({"config_groups": {"a": {"output_activations": STATIC}}}, "output_activations"),
    ],
)
def test_rounding_that_cannot_run_is_named(settings, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        logits(edited(tmp_path, {}, {"quant_method": "compressed-tensors"} | settings))


def test_a_tensor_with_no_place_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"q_scale, for which its config has no place"):
        logits(edited(tmp_path, {"model.layers.0.self_attn.q_scale": normal(1)}))


def test_going_past_the_models_positions_is_reported(tmp_path):
    model = nf.llm.load_model(save_model(tmp_path))
    with pytest.warns(UserWarning, match="64.*max_position_embeddings"):
        nf.llm.generate(model, TOKENS.repeat(3, 1), 20)
    with pytest.warns(UserWarning, match="64.*max_position_embeddings"):
        nf.llm.evaluate(model, [], TOKENS.repeat(4, 1))
