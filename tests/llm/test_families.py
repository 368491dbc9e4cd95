"""Each family of architectures, in each job."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import numfmt as nf
from numfmt.checkpoints.reading import Checkpoint
from numfmt.llm.models import ARCHITECTURES
from numfmt.pipeline import streaming
from tests.llm.tiny import FAMILIES, FAMILIES_FILE, TOKENS, save_family, save_model
from tests.support import normal, relative_error

SHORT = {"windows": 2, "length": 20}


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(np.random.default_rng(0).choice([*"abcdefgh "], 200)))
    return path


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, tmp_path):
    model = nf.llm.load_model(save_family(tmp_path, name))
    expected = json.loads(FAMILIES_FILE.read_bytes())[name]["logits"]
    np.testing.assert_allclose(model(TOKENS)[0, -1, :8], expected, atol=2e-5)


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text"])
def test_the_cache_gives_the_logits_of_a_whole_pass(name, tmp_path):
    model = nf.llm.load_model(save_family(tmp_path, name))
    _, cache = model.extend(TOKENS[:, :-1], model.init_cache(1, 20))
    last = model.extend(TOKENS[:, -1:], cache)[0]
    np.testing.assert_allclose(last, model(TOKENS)[:, -1:], atol=2e-5)


@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe"])
@pytest.mark.sampled(1)
def test_a_calibrated_copy_is_close_and_packed(name, text, tmp_path):
    source, out = save_family(tmp_path / "a", name), tmp_path / "b"
    report = nf.quantize_checkpoint(source, out, "int4", text=text, **SHORT)
    assert 0 < report.kl < 0.2
    mlp = nf.llm.load_model(out).layers[1].mlp
    assert isinstance(getattr(mlp, "experts", mlp).up_proj, nf.nn.QuantizedLinear)
    assert any("symmetric" in note for note in report.notes) == (name == "qwen3_moe")
    assert not any(weight.endswith("mlp.gate.weight") for weight in report.quantized)


@pytest.mark.parametrize("name", FAMILIES)
def test_gguf_gives_the_model_back(name, tmp_path):
    source, out = save_family(tmp_path / "a", name), tmp_path / "b.gguf"
    config = json.loads((source / "config.json").read_bytes())
    held = {"query_pre_attn_scalar": 16, "norm_topk_prob": True}  # llama.cpp has only these values
    config |= {key: value for key, value in held.items() if key in config}
    config.pop("layer_types", None)
    config.pop("_sliding_window_pattern", None)
    config.pop("mlp_only_layers", None)
    if name == "qwen3_moe":  # with a dense first block, which llama.cpp lacks
        with pytest.raises(ValueError, match="GGUF has no place"):
            nf.quantize_checkpoint(source, out, "fp16", method="rtn")
        return
    (source / "config.json").write_text(json.dumps(config))
    nf.quantize_checkpoint(source, out, "fp16", method="rtn", score=False)
    original, written = (nf.llm.load_model(each)(TOKENS) for each in (source, out))
    assert relative_error(written, original) < 3e-3
    assert nf.llm.load_tokenizer(out).encode("a bé").ids == [2, 1, 3, 10]


def test_a_calibrated_gguf_falls_back_and_is_scored(text, tmp_path):
    source, out = save_model(tmp_path / "a", intermediate_size=256), tmp_path / "b.gguf"
    report = nf.quantize_checkpoint(source, out, "q4_k", method="gptq", text=text, **SHORT)
    assert any("q4_k does not divide a width of 32" in note for note in report.notes)
    assert dict(Checkpoint(out).tensors())["blk.0.ffn_down.weight"].scheme == nf.get_scheme("q4_k")
    assert 0 < report.kl < 0.1


def test_a_streamed_model_gives_the_same_file(text, tmp_path, monkeypatch):
    source = save_model(tmp_path / "a")
    held = nf.quantize_checkpoint(source, tmp_path / "b", "int4", text=text, **SHORT)
    monkeypatch.setattr(streaming, "device_memory", lambda: 1)
    monkeypatch.setattr(streaming, "return_freed_memory", int)  # it would slow the other tests
    streamed = nf.quantize_checkpoint(source, tmp_path / "c", "int4", text=text, **SHORT)
    assert streamed.kl == pytest.approx(held.kl, rel=1e-4)
    files = ((tmp_path / each / "model.safetensors").read_bytes() for each in "bc")
    assert next(files) == next(files)


def test_calibration_and_scoring_are_spread_over_devices(text, tmp_path):
    code = """
import json, sys, jax, numfmt as nf
jax.config.update("jax_num_cpu_devices", 2)
from numfmt.llm import devices
sharded, spread = devices._sharded, set()
def noted(function, mesh):
    spread.add(getattr(function, "func", function).__module__)
    return sharded(function, mesh)
devices._sharded = noted
model, output, text = sys.argv[1:]
options = {"method": "gptq", "text": text, "windows": 3, "length": 16}
report = nf.quantize_checkpoint(model, output, "int4", **options)
print(json.dumps(report | {"spread": [*spread]}))
"""
    source = save_model(tmp_path / "a", intermediate_size=64)
    command = [sys.executable, "-c", code, source, tmp_path / "two", text]
    on_two = json.loads(subprocess.check_output(command))
    assert {"numfmt.calibration.recording", "numfmt.llm.evaluation"} <= {*on_two["spread"]}
    options = {"method": "gptq", "text": text, "windows": 3, "length": 16}  # 3 leave one idle
    on_one = nf.quantize_checkpoint(source, tmp_path / "one", "int4", **options)
    assert on_two["original_perplexity"] == pytest.approx(on_one.original_perplexity, rel=1e-5)
    assert on_two["kl"] == pytest.approx(on_one.kl, rel=1e-2)


def test_an_architecture_can_be_registered(tmp_path):
    mine = dataclasses.replace(ARCHITECTURES["llama"], model_type="mine", gguf=None)
    source = save_model(tmp_path / "a", model_type="mine")
    assert "'mine' is not supported" in str(nf.compare(source, ["int8"]))
    nf.llm.register(mine)
    nf.llm.register(mine)  # the same one again changes nothing
    expected = nf.llm.load_model(save_model(tmp_path / "b"))(TOKENS)
    np.testing.assert_array_equal(nf.llm.load_model(source)(TOKENS), expected)
    with pytest.raises(ValueError, match="already registered"):
        nf.llm.register(dataclasses.replace(mine))


def test_a_registered_architecture_is_quantized_along_its_inputs(tmp_path):
    mine = dataclasses.replace(ARCHITECTURES["llama"], model_type="mine", transposed=True)
    nf.llm.register(mine)
    source = save_model(tmp_path / "a", model_type="mine")  # only its shapes' order matters here
    nf.quantize_checkpoint(source, tmp_path / "b", "int8", method="rtn", score=False)
    assert nf.checkpoints.load(tmp_path / "b")["model.layers.0.mlp.up_proj.weight"].axis == -2


@pytest.mark.parametrize("shape,axis", [((3, 32, 64), 1), ((3, 64, 32), 2), ((3, 32, 32), None)])
def test_plain_rounding_finds_the_contracted_axis_of_experts(shape, axis, tmp_path):
    source, name = tmp_path / "a", "layers.0.mlp.experts.gate_up_proj"
    source.mkdir()
    (source / "config.json").write_text('{"model_type": "other", "hidden_size": 32}')
    save_file({name: normal(*shape)}, source / "model.safetensors")
    if axis is None:
        with pytest.raises(ValueError, match="which axis of the experts"):
            nf.quantize_checkpoint(source, tmp_path / "b", "mxfp4")
        return
    nf.quantize_checkpoint(source, tmp_path / "b", "mxfp4")
    expected = nf.quantize(normal(*shape), "mxfp4", axis=axis)
    np.testing.assert_array_equal(dict(Checkpoint(tmp_path / "b").tensors())[name], expected)


def test_generate_applies_the_template_and_streams(tmp_path):
    source, pieces = save_model(tmp_path, vocab_size=11, eos_token_id=None), []
    template = "a{{ messages[0].content }}{% if add_generation_prompt %}b{% endif %}"
    (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    reply = nf.generate(source, "cd", tokens=5, on_text=pieces.append)
    expected = nf.llm.generate(nf.llm.load_model(source), [[2, 4, 5, 3]], 5)[0].tolist()
    assert reply.tokens == expected == nf.generate(source, "acdb", raw=True, tokens=5).tokens
    assert "".join(pieces) == reply.text and "tokens a second" in str(reply)
    with pytest.raises(ValueError, match="the prompt has 70 tokens"):
        nf.generate(source, "a" * 70, raw=True)
