import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.checkpoints import Layout, Packing, exporting, load, to_buffers
from tests.checkpoints.files import save_folder
from tests.llm.tiny import save_model
from tests.support import normal

RTN = "--method", "rtn", "--no-score"
SCHEMES = ["fp8", "fp8-tensor", "fp8-block", "int8", "int5", "int4", "nf4", "nvfp4"]
SCHEMES += ["mxfp4", "mxfp6", "mxfp8"]
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_folder_holds_what_quantize_gives(scheme, run, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 10_000)
    model, out = save_model(tmp_path / "a", intermediate_size=64), tmp_path / "b"
    printed, result = run("quantize", model, "--scheme", scheme, *RTN, "-o", out)
    original, tensors = load_file(model / "model.safetensors"), load(out)
    assert tensors.keys() == original.keys() and len(result["quantized"]) == 14
    expected = nf.fake_quantize(
        original[DOWN], nf.get_scheme(scheme, block=result["schemes"][0]["block"])
    )
    np.testing.assert_allclose(nf.dequantize(tensors[DOWN]), expected, rtol=3e-7)
    np.testing.assert_array_equal(tensors["lm_head.weight"], original["lm_head.weight"])
    assert "lm_head.weight: an output head" in printed and "embed_tokens.weight: an emb" in printed
    assert ("128 does not divide" in printed) == (scheme == "int4")
    config = json.loads((out / "config.json").read_bytes())["quantization_config"]
    assert config.get("quant_method") == (None if scheme == "nf4" else "compressed-tensors")
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    assert len([*out.glob("model-0000?-of-*.safetensors")]) > 1
    fused = [tensors[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"]
    if scheme == "nvfp4":
        assert len({float(q.tensor_scale) for q in fused}) == 1
    if scheme == "fp8-tensor":
        largest = max(
            abs(original[f"model.layers.0.self_attn.{x}_proj.weight"]).max() for x in "qkv"
        )
        assert {q.scale.item() for q in fused} == {largest / np.float32(448)}


def test_a_quantized_folder_is_scored_timed_and_described(run, refusal, model, tmp_path):
    out, short = tmp_path / "out", ["--windows", 2, "--length", 16]
    run("quantize", model, "--scheme", "int8", *RTN, "-o", out)
    expected = run("compare", model, "--scheme", "int8", *short)[1]["rows"][0]["kl"]
    assert run("eval", out, "--reference", model, *short)[1]["kl"] == pytest.approx(expected, 0.01)
    small = ["--prompt", 4, "--tokens", 2, "--rounds", 1, "--batch", 1]
    dense, stored = run("bench", "serve", out, *small)[1]["rows"]
    assert stored["scheme"] == "stored" and stored["linear_bytes"] < 0.7 * dense["linear_bytes"]
    printed, result = run("inspect", out)
    assert len(result["quantized"]) == 14 and "compressed-tensors pack-quantized" in printed
    assert "already quantized" in refusal("compare", out, *short)
    assert "already quantized" in refusal(
        "quantize", out, "--scheme", "fp8", *RTN, "-o", out.parent / "c"
    )


@pytest.mark.parametrize(("tied", "method"), [(True, "rtn"), (False, "gptq")])
@pytest.mark.sampled(1)
def test_embeddings_are_quantized_stored_and_run_packed(tied, method, run, tmp_path):
    model, out = save_model(tmp_path / "a", tie_word_embeddings=tied), tmp_path / "b"
    options, short = ["--scheme", "int8", "--embeddings", "nvfp4"], ["--windows", 2, "--length", 16]
    printed, result = run("quantize", model, *options, *short, "--method", method, "-o", out)
    assert "only numfmt reads this" in printed and len(result["quantized"]) == 16 - tied
    table = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    looked_up = nf.llm.load_model(out).embed_tokens(np.arange(64))
    np.testing.assert_array_equal(looked_up, nf.fake_quantize(table, "nvfp4"))
    if tied:
        (row,) = run("compare", model, *options, *short)[1]["rows"]
        assert row["model_bytes"] == result["model_bytes"]
        assert run("eval", out, "--reference", model, *short)[1]["kl"] == pytest.approx(
            row["kl"], 0.01
        )
        small = ["--prompt", 4, "--tokens", 2, "--rounds", 1, "--batch", 1]
        assert (
            run("bench", "serve", model, *options, *small)[1]["rows"][1]["weight_bytes"]
            == row["model_bytes"]
        )


def test_any_architecture_is_rounded(run, tmp_path):
    tensors = {"h.0.mlp.c_fc.weight": normal(32, 5), "wpe.weight": normal(9, 32)}
    tensors |= {"h.0.conv.weight": normal(2, 2, 32), "h.0.ids.weight": np.ones((2, 32), np.int64)}
    (tmp_path / "a").mkdir()
    (tmp_path / "a/config.json").write_text('{"model_type": "gpt2"}')
    source, out = save_folder(tmp_path / "a", tensors, None), tmp_path / "b"
    _, result = run("quantize", source, "--scheme", "int8", *RTN, "-o", out)
    assert [*result["quantized"]] == ["h.0.mlp.c_fc.weight"] and len(result["left_alone"]) == 3
    assert load(out)["h.0.mlp.c_fc.weight"].axis == -2


def test_quantize_loses_nothing(run, refusal, model, tmp_path):
    out = tmp_path / "out"
    command = "quantize", model, "--scheme", "int4", *RTN
    assert "32 does not divide the 48" in refusal(*command, "--block", 32, "-o", out)
    assert "overlap" in refusal(*command, "-o", model, "--force")
    run(*command, "-o", out)
    before = (out / "model.safetensors").read_bytes()
    assert "--force" in refusal(*command, "-o", out)
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {DOWN: tensors[DOWN] * np.inf}, model / "model.safetensors")
    assert f"{DOWN} holds NaN or infinity" in refusal(*command, "-o", out, "--force")
    assert (out / "model.safetensors").read_bytes() == before
    assert not [*tmp_path.glob(".nfmt*")]


def test_layout(run, refusal, tmp_path):
    w = normal(32, 64)
    layout = Layout("mxfp4", Packing("halves", high_first=True), scales="after")
    to_buffers(layout, nf.quantize(w, "mxfp4"))["codes"].tofile(tmp_path / "[b]lob")
    np.savez(tmp_path / "known.npz", w=w, other=w[::-1])
    command = "layout", tmp_path / "[b]lob", tmp_path / "known.npz"
    printed, result = run(*command, "--name", "w")
    assert result["certain"] and result["description"] == str(layout)
    assert "| w0,16 w0,0 " in printed and "| s0,0 " in printed and "codes is [b]lob" in printed
    assert "Not certain" in run(*command, "--name", "other")[0]
    assert "--name must pick" in refusal(*command)


@pytest.mark.parametrize("activations", [(), ("--activations", "int8")])
def test_int8_is_stored_as_vllm_takes_it(activations, run, model, tmp_path):
    run("quantize", model, "--scheme", "int8", *activations, *RTN, "-o", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_bytes())["quantization_config"]
    assert config["format"] == ("int-quantized" if activations else "pack-quantized")
    stored = load_file(tmp_path / "out/model.safetensors")
    codes = nf.quantize(load_file(model / "model.safetensors")[DOWN], "int8").codes
    found = stored[DOWN] if activations else stored[DOWN + "_packed"].view(np.uint8) ^ 128
    np.testing.assert_array_equal(found.view(np.uint8), codes)
    assert load(tmp_path / "out")[DOWN].scheme == nf.get_scheme("int8")


def test_experts_that_a_server_joins_share_a_tensor_scale(run, tmp_path):
    moe = "model.layers.0.block_sparse_moe."
    names = [f"{moe}experts.{expert}.w{n}.weight" for expert in (0, 1) for n in (1, 3, 2)]
    tensors = {name: normal(16, 32, seed=i) for i, name in enumerate([*names, moe + "gate.weight"])}
    source, out = save_folder(tmp_path / "a", tensors, None), tmp_path / "b"
    result = run("quantize", source, "--scheme", "nvfp4", *RTN, "-o", out)[1]
    assert result["left_alone"] == {moe + "gate.weight": "a router"}
    scales = [float(load(out)[name].tensor_scale) for name in names]
    assert scales[0] == scales[1] and scales[3] == scales[4] and len({*scales}) == 4
