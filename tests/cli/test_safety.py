"""A command removes nothing that it should not, and hides no damage."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from numfmt.cli import main
from numfmt.llm.calibration import network
from tests.llm.tiny import save_model
from tests.support import normal

SHORT = "--windows", 2, "--length", 16
WRITERS = [("quantize", "--scheme", "int8", "--method", "rtn", "--no-score"), ("compress",)]


@pytest.mark.parametrize("command", WRITERS, ids=lambda command: command[0])
def test_force_replaces_only_a_model(command, run, refusal, model, tmp_path):
    (out := tmp_path / "out").mkdir()
    (model / "notes.txt").write_text("copied with the model")
    command = *command, model, "-o", out
    run(*command)
    assert "--force" in refusal(*command)
    run(*command, "--force")
    for name in "thesis.txt", "drafts/config.json", "notes.txt":
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
        assert f"holds {name}" in refusal(*command, "--force")
        assert (out / name).read_text() == "mine"
        (out / name).unlink()
    for weights in out.glob("model.*"):
        weights.unlink()
    (out / "config.json").write_text("with no weights beside it, this is no model's")
    assert "holds config.json" in refusal(*command, "--force")


def test_force_spares_a_file_that_holds_no_tensors(run, refusal, model, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    command = "compress", model / "model.safetensors", "--force", "-o"
    assert "not a model's file" in refusal(*command, tmp_path / "thesis.txt")
    for _ in range(2):
        run(*command, tmp_path / "small")
        run("decompress", tmp_path / "small", "--force", "-o", tmp_path / "back")


def test_the_current_folder_is_filled_and_not_replaced(run, model, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    before = out.stat().st_ino
    for force in (), ("--force",):
        run(*WRITERS[0], model, "-o", ".", *force)
    assert out.stat().st_ino == before
    assert {path.name for path in out.iterdir()} == {path.name for path in model.iterdir()}


@pytest.mark.parametrize(
    "arguments",
    [
        "inspect m --json m/config.json",
        "inspect m --json link.json",
        "inspect m --json m/quantize_config.json",
        "inspect m/model.safetensors --json m/model.safetensors",
        "inspect m --json a.png --plot a.png",
        "plan m --json m/config.json",
        "eval other --reference m --json m/tokenizer.json",
        "compare m --text m/a.txt --json m/a.txt",
        "bench train --text m/a.txt --json m/a.txt",
        "bench serve m --json m/config.json",
        "compress m -o out --json m/a.txt",
        "compress m/model.safetensors -o out --json out",
        "decompress m -o out --json m/a.txt",
        "layout m/model.safetensors m/a.txt --json m/a.txt",
        "quantize other --scheme int8 -o m --force --json m/config.json",
    ],
)
def test_a_report_overwrites_no_input(arguments, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (save_model(tmp_path / "m") / "a.txt").write_text("abc")
    (tmp_path / "link.json").symlink_to("m/config.json")
    before = {path: path.read_bytes() for path in tmp_path.glob("m/*")}
    assert "this command also uses" in refusal(*arguments.split())
    assert {path: path.read_bytes() for path in tmp_path.glob("m/*")} == before


def test_a_report_may_lie_beside_a_model(model):
    for _ in range(2):
        assert main(["plan", str(model), "--json", str(model / "plan.json")]) == 0


def test_sizes_past_the_limits_are_refused(refusal, model, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "host_memory", lambda: 10**9)
    command = "quantize", model, "--scheme", "int4", "-o", tmp_path / "out"
    assert "65536 windows of 64 needs 3 GB" in refusal(*command, "--windows", 65536)
    config = json.loads((model / "config.json").read_bytes())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 10**9}))
    for name in "compare", "eval", "plan":
        assert "num_hidden_layers is 1000000000, and the limit is 4096" in refusal(name, model)


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_nan_weight_is_named(name, run, refusal, model, tmp_path):
    tensors = load_file(model / "model.safetensors")
    tensors[name].flat[3] = np.nan
    halves = {key: tensor.astype(ml_dtypes.bfloat16) for key, tensor in tensors.items()}
    save_file(halves, file := model / "model.safetensors")
    out = "-o", tmp_path / "out"
    for command in [
        ("compare", model, *SHORT),
        ("eval", model, *SHORT),
        ("inspect", model),
        (*WRITERS[0], model, *out),
        ("quantize", model, "--scheme", "int4", *SHORT, *out),
        ("bench", "serve", model, "--prompt", 4, "--tokens", 2),
        ("layout", file, file, "--prefix", name, "--name", name),
    ]:
        assert f"{name} holds NaN" in refusal(*command)
    assert not (tmp_path / "out").exists()


def test_compress_keeps_a_nan_and_says_so(capsys, tmp_path):
    save_file({"a.weight": np.float16([1, np.nan])}, tmp_path / "a.safetensors")
    assert main(["compress", str(tmp_path / "a.safetensors"), "-o", str(tmp_path / "b")]) == 0
    assert "a.weight holds NaN or infinity, which is kept" in capsys.readouterr().err


def test_control_characters_are_printed_as_text(run, refusal, tmp_path):
    name, shown = "\x1b]0;a\x07\x9b\n\u202e.weight", r"\x1b]0;a\x07\x9b\n\u202e.weight"
    file = tmp_path / "\x1b[2J.safetensors"
    save_file({name: np.float16([1]), "b.weight": normal(4, 16)}, file)
    printed, result = run("inspect", file, "--plot", tmp_path / "a.svg")
    assert shown in printed and name in [row["name"] for row in result["tensors"]]
    assert "\x1b" not in (tmp_path / "a.svg").read_text()
    assert shown in run(*WRITERS[0], file, "-o", tmp_path / "out")[0]
    save_file({name: np.float16([np.nan])}, file)
    assert r"\x1b]0;a\x07" in refusal("inspect", file)


def test_inspect_holds_little_more_than_the_tensor(run, tmp_path):
    w = np.tile(normal(64, 1024).astype(ml_dtypes.bfloat16), (512, 1))
    save_file({"w": w}, tmp_path / "a.safetensors")
    tracemalloc.start()
    try:
        (row,) = run("inspect", tmp_path / "a.safetensors")[1]["tensors"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < w.nbytes + 150e6 and 10.5 < row["tiered"] < 11 < row["fixed"] < 12.1
