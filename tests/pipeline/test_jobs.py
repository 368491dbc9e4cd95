"""The commands' jobs as Python calls."""

import json

import pytest

import numfmt as nf
from numfmt.pipeline import AWQ, GPTQ, Clipping, ScaleSearch, TokenWeights
from tests.llm.tiny import save_model

SHORT = {"windows": 2, "length": 16}


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "<b>$a$", intermediate_size=64)


def test_compare_gives_rows_that_print_as_a_table(model):
    calls = []
    named_oddly = nf.get_scheme("int4", block=32, name="lossless")
    rows = nf.compare(model, ["int8", named_oddly], **SHORT, progress=lambda *a: calls.append(a))
    assert [row.scheme for row in rows] == ["int8", "lossless"] and rows.original.kl == 0
    assert 0 < rows[0]["kl"] < rows[1].kl and rows[1].bits_per_weight < 5
    assert f"{rows[0].kl:.4f}" in repr(rows) and json.loads(json.dumps(rows))[0]["kl"] == rows[0].kl
    page = rows._repr_html_()
    assert page.count("<tr>") == 4 and "&lt;b&gt;" in page and "<b>" not in page
    assert ("Scoring", 0, 6) in calls and ("Scoring", 6, 6) in calls
    assert nf.compare(nf.llm.load_model(model), "int8", **SHORT)[0].kl == rows[0].kl


def test_a_method_is_its_list_of_passes(model, tmp_path):
    def written(name, method):
        nf.quantize_checkpoint(model, tmp_path / name, "int4", method=method, score=False, **SHORT)
        return (tmp_path / name / "model.safetensors").read_bytes()

    passes = [ScaleSearch(), GPTQ()]
    auto = written("a", "auto")
    assert auto == written("b", [TokenWeights(), *passes]) != written("c", passes)
    with pytest.raises(ValueError, match="only one of"):
        written("d", [AWQ(), GPTQ(), Clipping()])


def test_files_make_a_round_trip(model, tmp_path):
    result = nf.quantize_checkpoint(model, tmp_path / "q", "int8", method="rtn", score=False)
    assert "Weights: 14 in int8" in str(result)
    assert len(nf.inspect_checkpoint(tmp_path / "q").quantized) == 14
    assert 0 < nf.evaluate_checkpoint(tmp_path / "q", model, **SHORT).kl < 0.01
    small = nf.compress_checkpoint(model, tmp_path / "z")
    assert (
        nf.decompress_checkpoint(tmp_path / "z", tmp_path / "b").output_bytes == small.source_bytes
    )
    assert nf.plan is nf.bench.plan and "<table>" in nf.plan("8B")._repr_html_()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"windows": 0}, "windows is from 1"),
        ({"method": "finest"}, "unknown method"),
        ({"schemes": []}, "at least one scheme"),
        ({"schemes": "lossless"}, "hold bfloat16, not float32"),
    ],
)
def test_a_mistake_is_named(options, cause, model):
    with pytest.raises(ValueError, match=cause):
        nf.compare(model, **SHORT | options)
