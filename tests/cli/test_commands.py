import re
import subprocess
import sys

import numpy as np
import pytest

import numfmt as nf
from numfmt.cli import main

SHORT = ["--windows", 2, "--length", 16]


def test_inspect(run):
    printed, facts = run("inspect", "e4m3", 1.5)
    assert "0 0111 100" in printed and "2^(7 - 7) x (1 + 4/8) = 1.5" in printed
    assert (facts["max"], facts["smallest_positive"]) == (448, 2**-9)
    assert run("inspect", "int4", -3)[1]["code"] == "1101"
    assert "saturates" in run("inspect", "e2m1", 100)[0]


def test_compare(run, model, tmp_path):
    schemes = ["--scheme", "int8", "--scheme", "mxfp4", "--block", 16]
    printed, result = run("compare", model, *schemes, *SHORT, "--plot", tmp_path / "kl.svg")
    int8, mxfp4 = result["rows"]
    assert (mxfp4["scheme"], mxfp4["bits_per_weight"]) == ("mxfp4", 4.5)
    assert 0 < int8["kl"] < mxfp4["kl"] / 10 and int8["model_bytes"] > mxfp4["model_bytes"]
    assert int8["perplexity"] == pytest.approx(result["original"]["perplexity"], 0.03)
    assert f"samples from {model}" in printed and f"{mxfp4['kl']:.4f} ±" in printed
    backend = nf.choose_implementation(np.ones(32), nf.quantize(np.ones((32, 4)), "int8", 0))
    assert (
        int8["backend"] == result["backend"] == backend.implementation and backend.reason in printed
    )
    assert all(row["decode_tokens_per_second"] > 1 for row in (result["original"], int8, mxfp4))
    assert "mxfp4, 4.50 bits" in (tmp_path / "kl.svg").read_text()


def test_compare_counts_the_cost_of_int8_activations(run, model):
    exact, rounded = (
        run("compare", model, "--scheme", "int8", *more, *SHORT)[1]["rows"][0]["kl"]
        for more in ([], ["--activations", "int8"])
    )
    assert 1.2 * exact < rounded < 10 * exact


def test_compare_takes_an_element_format(run, model):
    five, three = run("compare", model, "--scheme", "E2M2, int3", *SHORT)[1]["rows"]
    assert (five["scheme"], five["block"], three["scheme"]) == ("e2m2", 32, "int3")
    assert 5.5 <= five["bits_per_weight"] < 5.6 and 0 < five["kl"] < three["kl"]


def test_eval_reads_text_however_it_was_saved(run, model, tmp_path):
    text, path, results = "a bad café\n" * 9, tmp_path / "text.txt", []
    for content in text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"):
        path.write_bytes(content)
        results.append(run("eval", model, "--reference", model, "--text", path, *SHORT)[1])
    assert results[0] == results[1]
    assert results[0]["kl"] == 0 and results[0]["perplexity"] > 1


def test_bench_ops(run):
    printed, result = run("bench", "ops", "--size", 128, "--rounds", 1, "--scheme", "nvfp4")
    assert {row["peer"].split()[0] for row in result["rows"]} >= {"ml_dtypes", "astype", "dense"}
    assert "nvfp4 matmul, 512 rows" in printed
    shares = {row["work"]: row["bandwidth_share"] for row in result["rows"]}
    assert shares["nvfp4 matmul, 1 row"] > 0 and shares["nvfp4 matmul, 16 rows"] is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare ./no/such/model", "./no/such/model is not a folder"),
        ("compare MODEL --scheme fp5", "unknown scheme 'fp5'"),
        ("compare MODEL --scheme fp8 --block 32", "--block does not apply"),
        ("compare MODEL --embeddings lossless", "not a lossless one"),
        ("compare MODEL --length 65", "over the 64 positions"),
        ("compare MODEL --windows 0", "--windows"),
        ("compare MODEL --windows 100000000", "65536"),
        ("compare MODEL --block 1000000000", "65536"),
        ("compare MODEL --field body", "--field needs --text"),
        ("quantize MODEL --scheme int8 --strength nan -o out", "strength"),
        ("bench serve tiny --batch 1,999999", "from 1 to 65536, not 999999"),
        ("bench train --width 65536 --layers 999", "the limit is this device's"),
        ("plan 8B --context 99999999999", "1073741824"),
        ("compare MODEL --json no/such/out.json", "no folder"),
        ("compare MODEL --plot kl.txt", "must end in"),
        ("eval MODEL --length 16 --text short.txt", "too short: it has 3 tokens"),
        ("eval MODEL --length 16 --text latin.txt", "not UTF-8"),
        ("eval MODEL --length 16 --text absent.txt", "absent.txt: No such file"),
        ("inspect e9m99", "not 9 and 99"),
        ("tune", "Ampere"),
        ("plan 8B --gpu P100", "unknown GPU"),
        ("plan 70", "such as 70B"),
        ("bench serve 405B", "GB in bf16"),
        ("eval MODEL --kv fp8-tensor", "KV cache cannot"),
        ("bench train --recipe fp4", "unknown recipe"),
        ("bench train --text short.txt", "too short"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, model, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("abc")
    (tmp_path / "latin.txt").write_text("café " * 99, encoding="latin-1")
    assert main([str(model) if word == "MODEL" else word for word in arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    "command",
    [
        "compare",
        "eval",
        "inspect",
        "quantize",
        "layout",
        "tune",
        "bench",
        "bench ops",
        "bench train",
        "bench serve",
        "bench kernels",
        "plan",
    ],
)
def test_help_has_an_example(command, capsys):
    for flag in "--help", "-h":
        assert main([*command.split(), flag]) == 0
        assert "Example: nfmt" in capsys.readouterr().out


def test_help_groups_the_options_and_names_their_values(capsys):
    assert main(["quantize", "--help"]) == 0
    printed = capsys.readouterr().out
    places = [printed.index(word) for word in ("Schemes", "--block", "Calibration", "--effort")]
    assert places == sorted(places)
    assert re.search(r"--scheme +SCHEME", printed) and re.search(r"--max-kl +NATS", printed)


def test_version(capsys):
    assert main(["--version"]) == 0 and capsys.readouterr().out == f"nfmt {nf.__version__}\n"


def test_the_core_loads_no_heavy_library():
    heavy = "flax.nnx", "jax.experimental.pallas", "matplotlib", "huggingface_hub"
    code = f"import sys; from numfmt import *; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.slow
@pytest.mark.thorough
def test_bench_train(run, tmp_path):
    small = ["--steps", 12, "--seeds", 2, "--width", 32, "--layers", 1, "--length", 16]
    printed, result = run(
        "bench", "train", "--recipe", "delayed", *small, "--plot", tmp_path / "a.svg"
    )
    names = ["bf16", "float32", "delayed", "flax-fp8", "qwix-int8"]
    assert [row["name"] for row in result["rows"]] == names
    assert {*result["blocks"][0]["step_ms"]} == {*names} - {"flax-fp8"}
    for row in result["rows"]:
        assert row["held_out_loss"] < row["losses"][0] - 1 and abs(row["over_bf16"]) < 0.05
        assert 0 < row["matmul_share"] < 1
        assert 0 < row["spread"] == max(row["losses_by_seed"]) - min(row["losses_by_seed"])
    delayed = result["rows"][2]
    assert delayed["range"][5] == max(delayed["amax"][:5])
    harm = {(row["shock"], row["scaling"]): row["harmed_steps"] for row in result["shocks"]}
    assert (harm["shift up 4x", "history 16"], harm["shift up 4x", "history 16, margin 2"]) == (
        1,
        0,
    )
    assert "over 2 seeds" in printed and "amax" in (tmp_path / "a.svg").read_text()


def test_bench_serve(run):
    small = ["--prompt", 4, "--tokens", 2, "--rounds", 2, "--scheme", "int8", "--kv", "int8"]
    batches = ["--batch", "1,9", "--batch", 999, "--memory", 0.0005]
    printed, result = run("bench", "serve", "tiny", *small, *batches)
    rows = [(row["scheme"], row["batch"], row["beyond_bf16"]) for row in result["rows"]]
    assert rows == [("bf16", 1, False), ("int8", 1, False), ("int8", 9, True)]
    dense, small, _ = result["rows"]
    assert small["linear_bytes"] < 0.52 * dense["linear_bytes"]
    assert small["kv_bytes"] < 0.3 * dense["kv_bytes"] and small["decode"]["tokens_per_second"] > 0
    assert "fit only in a smaller format" in printed and "Batch 999 does not fit" in printed
    assert "not measured" in printed and result["verdicts"][0]["buys"] in ("footprint", "both")


def test_eval_reports_the_cost_of_a_quantized_cache(run, model):
    assert 0 < run("eval", model, "--kv", "int8", *SHORT)[1]["kl"] < 0.01


def test_plan(run, model):
    printed, result = run("plan", "70B", "--gpu", "a100", "--batch", 8)
    assert "140.00" in printed and "35.00" in printed and "not measurements" in printed
    assert result["recommendation"] == "int4"
    (model / "model.safetensors").unlink()
    assert run("plan", model)[1]["parameters"] == 2 * (96 * 32 + 3 * 48 * 32) + 2 * 64 * 32
