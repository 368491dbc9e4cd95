import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.cli import main
from numfmt.pipeline.calibration.resuming import Kept
from tests.llm.tiny import TOKENS, save_model
from tests.support import relative_error

SHORT = "--windows", 6, "--length", 32


@pytest.fixture
def text(tmp_path):
    letters = np.random.default_rng(0).choice([*" abcdefgh"], 400)
    (tmp_path / "text.txt").write_text("".join(letters))
    return "--text", tmp_path / "text.txt", *SHORT


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "a model", intermediate_size=64)


def test_calibration_beats_plain_rounding_on_unseen_text(run, model, text, tmp_path):
    command = "quantize", model, "--scheme", "int4", *text, "-o", tmp_path / "out", "--force"
    plain = run(*command, "--method", "rtn")[1]
    printed, auto = run(*command)
    assert auto["method"] == "auto" and auto["kl"] < 0.6 * plain["kl"]
    assert auto["model_bytes"] == plain["model_bytes"] and auto["scored_windows"] == 4
    assert f"{auto['kl']:.4f}" in printed and auto["worst_layers"][0]["layer"] in printed
    assert run(*command, "--method", "awq")[1]["kl"] < plain["kl"]
    rows = [
        run("compare", model, "--scheme", "int4", "--block", 32, *text, "--method", method)[1]
        for method in ("rtn", "gptq")
    ]
    assert rows[1]["rows"][0]["kl"] < rows[0]["rows"][0]["kl"]


def test_an_interrupted_run_resumes_to_the_same_bytes(run, model, tmp_path, monkeypatch):
    command = "quantize", model, "--scheme", "int4", *SHORT, "--no-score", "-o"
    run(*command, tmp_path / "whole")
    put = Kept.put

    def interrupted(self, name, tensors):
        if name == "block1":
            raise KeyboardInterrupt
        put(self, name, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(Kept, "put", interrupted)
        assert main([*map(str, command), str(tmp_path / "parts")]) == 130
    assert not (tmp_path / "parts").exists()
    kept = shutil.copytree(tmp_path / ".parts.nfmt-resume", tmp_path / ".other.nfmt-resume")
    assert (
        run(*command, tmp_path / "other", "--method", "rtn", "--static", "--activations", "fp8")[1][
            "resumed_blocks"
        ]
        == 0
        and not kept.exists()
    )
    assert run(*command, tmp_path / "parts")[1]["resumed_blocks"] == 1
    whole, parts = (tmp_path / name / "model.safetensors" for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes() and not [*tmp_path.glob(".*")]


def test_static_activations_are_stored_and_applied(run, model, text, tmp_path):
    out, options = tmp_path / "out", ["--method", "smoothquant", "--static", "--no-score"]
    run("quantize", model, "--scheme", "int8", *options, *text, "-o", out)
    config = json.loads((out / "config.json").read_bytes())["quantization_config"]
    inputs = config["config_groups"]["group_0"]["input_activations"]
    assert (inputs["strategy"], inputs["dynamic"]) == ("tensor", False)
    small, stored = nf.llm.load_model(out), load_file(out / "model.safetensors")
    scale = small.layers[1].mlp.down_proj.input_scale[...]
    assert scale == stored["model.layers.1.mlp.down_proj.input_scale"]
    assert 1e-3 < relative_error(small(TOKENS % 10), nf.llm.load_model(model)(TOKENS % 10)) < 0.2


def test_a_size_budget_is_met(run, refusal, model, text, tmp_path):
    command = "quantize", model, "--scheme", "int4", "--scheme", "int8", *text, "--no-score"
    result = run(*command, "--bits", 6.5, "-o", tmp_path / "out")[1]
    assert 6 < result["bits_per_weight"] <= 6.5
    stored = nf.checkpoints.load(tmp_path / "out")
    assert {name: stored[name].scheme.name for name in result["quantized"]} == result["quantized"]
    assert {*result["quantized"].values()} == {"int4", "int8"}
    assert "under the 4.73" in refusal(*command, "--bits", 4, "-o", tmp_path / "other")


def test_a_layer_with_no_inputs_is_reported(run, model, text, tmp_path):
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.gate_proj.weight"] *= 0
    save_file(tensors, model / "model.safetensors")
    options = "--scheme", "int4", *text, "--no-score"
    printed, result = run("quantize", model, *options, "-o", tmp_path / "out")
    assert [*result["fell_back"]] == ["model.layers.1.mlp.down_proj.weight"]
    assert "down_proj.weight: the Hessian is zero" in printed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give one --scheme"),
        ("--scheme int4 --bits 5", "twice or more"),
        ("--scheme int4 --static", "needs --activations"),
        ("--scheme int4 --method smoothquant", "needs --activations"),
        ("--scheme int4 --strength 0.5", "--strength is for"),
        ("--scheme fp8 --activations mxfp8 --static", "--static is for"),
        ("--scheme int4 --length 65", "over the 64 positions"),
        ("--scheme lossless", "nfmt compress"),
    ],
)
def test_a_mistake_is_refused_before_any_work(arguments, cause, refusal, model, tmp_path):
    assert cause in refusal("quantize", model, *arguments.split(), "-o", tmp_path / "out")
    assert [*tmp_path.iterdir()] == [model]
