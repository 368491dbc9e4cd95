import itertools
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import numfmt as nf
from numfmt.calibration import Distillation, methods
from numfmt.calibration.methods import passes_of
from numfmt.pipeline.resuming import FileStore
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


@pytest.mark.thorough
def test_calibration_beats_plain_rounding_on_unseen_text(run, model, text, tmp_path):
    command = "quantize", model, "--scheme", "int4", *text, "-o", tmp_path / "out", "--force"
    plain = run(*command, "--method", "rtn")[1]
    printed, result = run(*command)
    assert result["method"] == "standard" and result["kl"] < 0.5 * plain["kl"]
    assert result["model_bytes"] == plain["model_bytes"] and result["scored_windows"] == 4
    assert f"{result['kl']:.4f}" in printed and result["worst_layers"][0]["layer"] in printed
    assert result["convention"] == "compressed-tensors" and not result["rotated"]
    assert result["kl"] < run(*command, "--method", "auto")[1]["kl"] < 0.6 * plain["kl"]
    assert run(*command, "--method", "awq")[1]["kl"] < plain["kl"]


def test_compare_draws_calibrated_plain_and_stored_models(run, model, text, tmp_path):
    stored, plot = tmp_path / "_$x_$", tmp_path / "kl.svg"
    run("quantize", model, "--scheme", "int4", "--method", "rtn", "--no-score", "-o", stored)
    options = "--block", 32, "--effort", "standard", "--beside", stored, "--plot", plot
    result = run("compare", model, "--scheme", "int4", *text, *options)[1]
    (calibrated,), (other, plain) = result["rows"], result["others"]
    assert other["kl"] == pytest.approx(plain["kl"], rel=1e-3) and calibrated["kl"] < plain["kl"]
    assert plain["model_bytes"] == calibrated["model_bytes"]
    assert "int4, plain" in plot.read_text() and "_$x_$" in plot.read_text()


def test_an_interrupted_run_resumes_to_the_same_bytes(model, tmp_path, monkeypatch):
    passes, put = [*passes_of("best", None), Distillation()], FileStore.put

    def quantized(name, method=passes):
        options = {"windows": 6, "length": 32, "score": False}
        return nf.quantize_checkpoint(model, tmp_path / name, "int4", method=method, **options)

    losses = quantized("whole").distillation

    def interrupted_at(wanted, skipped=0):
        def interrupted(self, name, tensors):
            if name == wanted and next(calls) == skipped:
                raise KeyboardInterrupt
            put(self, name, tensors)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            calls = itertools.count()
            patch.setattr(FileStore, "put", interrupted)
            quantized("parts")

    interrupted_at("block1")
    assert not (tmp_path / "parts").exists()
    kept = shutil.copytree(tmp_path / ".parts.nfmt-resume", tmp_path / ".other.nfmt-resume")
    other = quantized("other", "standard")
    assert other["resumed_blocks"] == 0 and not kept.exists()
    interrupted_at("descent", 2)
    resumed = quantized("parts")
    assert resumed["resumed_blocks"] == 2 and resumed["distillation"] == losses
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


def test_rotations_are_written_as_transforms_and_read_again(run, refusal, model, text, tmp_path):
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][:, ::16] *= 8  # so that a rotation pays
    save_file(tensors, model / "model.safetensors")
    command, out = ("quantize", model, "--scheme", "int4", *text, "--force"), tmp_path / "out"
    plain = run(*command, "-o", out)[1]
    printed, result = run(*command, "--rotate", "-o", out)
    assert result["rotated"]["model.layers.0.mlp.down_proj.weight"] == 64
    assert result["kl"] < plain["kl"] and "transformers 5.27 does not" in printed
    stored = nf.checkpoints.load(out)
    assert stored.keys() == tensors.keys()
    assert {n: q.rotation for n, q in stored.items() if getattr(q, "rotation", 1) > 1} == result[
        "rotated"
    ]
    original = (out / "config.json").read_text()
    for old, new, cause in [
        ('"randomize": false', '"randomize": true', "randomize=True is not supported"),
        ('"location": "input"', '"location": "output"', "location='output' is not supported"),
        ('"type": "hadamard"', '"type": "random-matrix"', "type='random-matrix'"),
        ('"head_dim": 64', '"head_dim": 32', "not Sylvester's matrix of size 32"),
        ('"model.layers.0.mlp.down_proj"', '"lm_head"', "of a dense layer"),
    ]:
        (out / "config.json").write_text(original.replace(old, new))
        assert cause in refusal("eval", out, *text)


def test_bits_and_max_kl_need_no_schemes(run, model, text, tmp_path, monkeypatch):
    # Each scheme compiles its own programs, so this quick case has only two to choose from.
    two = nf.get_scheme("int4", block=32), nf.get_scheme("int8")
    monkeypatch.setattr(methods, "BUDGET_SCHEMES", two)
    values = sum(w.size for w in load_file(model / "model.safetensors").values())
    command = "quantize", model, *text, "--no-rotate", "--force", "-o", tmp_path / "out"
    coarse = run(*command, "--bits", 6)[1]
    size = sum(w.nbytes for w in nf.checkpoints.load(tmp_path / "out").values())
    assert 5.5 < 8 * size / values == coarse["bits_per_parameter"] <= 6
    assert {"model.embed_tokens.weight", "lm_head.weight"} <= {*coarse["quantized"]}
    fine = run(*command, "--max-kl", coarse["kl"] / 2)[1]
    assert fine["kl"] <= coarse["kl"] / 2 and fine["model_bytes"] > size
    assert {*fine["quantized"].values()} == {"int4", "int8"}


@pytest.mark.thorough
@pytest.mark.parametrize("tied", [False, True])
def test_bits_and_max_kl_count_the_whole_model(tied, run, text, tmp_path):
    model = save_model(tmp_path / "model", intermediate_size=64, tie_word_embeddings=tied)
    values = sum(w.size for w in load_file(model / "model.safetensors").values())
    command = "quantize", model, *text, "--force", "-o", tmp_path / "out"
    result = run(*command, "--bits", 5)[1]
    size = sum(w.nbytes for w in nf.checkpoints.load(tmp_path / "out").values())
    assert 4.8 < 8 * size / values == result["bits_per_parameter"] <= 5
    assert "model.embed_tokens.weight" in result["quantized"]
    finer = run(*command, "--max-kl", result["kl"] / 3)[1]
    assert result["kl"] / 9 < finer["kl"] <= result["kl"] / 3 and finer["model_bytes"] > size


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
        ("--bits 2", "that the smallest of these schemes takes: int2"),
        ("--bits 4 --max-kl 0.1", "not both"),
        ("--max-kl 0", "a number over 0"),
        ("--scheme int4 --effort best --method gptq", "give only one"),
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
