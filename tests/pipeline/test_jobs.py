"""The commands' jobs as Python calls."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest

import numfmt as nf
from numfmt.checkpoints.containers import safetensors_file
from numfmt.pipeline import AWQ, GPTQ, Clipping, ScaleSearch, TokenWeights, streaming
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
    assert "<table>" in nf.plan("8B")._repr_html_()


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


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(np.random.default_rng(0).choice([*" abcdefgh"], 400)))
    return path


@pytest.fixture
def reads(monkeypatch):
    """Counts how often each JSON file and each safetensors header is read."""
    counts = collections.Counter()
    read_bytes, read_header = Path.read_bytes, safetensors_file.read_header

    def counted(read):
        return lambda path, *more: counts.update([path]) or read(path, *more)

    monkeypatch.setattr(Path, "read_bytes", counted(read_bytes))
    monkeypatch.setattr(safetensors_file, "read_header", counted(read_header))
    return counts


JOBS = {
    "rounding": lambda model, text, out: nf.quantize_checkpoint(
        model, out, "int8", method="rtn", text=text, **SHORT
    ),
    "calibration": lambda model, text, out: nf.quantize_checkpoint(
        model, out, "int4", method="gptq", text=text, **SHORT
    ),
    "gguf": lambda model, text, out: nf.quantize_checkpoint(
        model, out.with_suffix(".gguf"), "q8_0", method="rtn", score=False
    ),
    "compare": lambda model, text, out: nf.compare(model, "int8", text=text, **SHORT),
    "eval": lambda model, text, out: nf.evaluate_checkpoint(model, model, text=text, **SHORT),
    "generate": lambda model, text, out: nf.generate(model, "abc", tokens=2),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_reads_the_config_the_tokenizer_and_the_header_once(job, model, text, reads):
    JOBS[job](model, text, model.parent / "out")
    of_source = {path.name: count for path, count in reads.items() if path.parent == model}
    assert of_source == {"config.json": 1, "tokenizer.json": 1, "model.safetensors": 1}


def test_a_streamed_model_does_not_read_its_header_for_each_block(model, reads):
    nf.llm.load_model(model, streamed=True)(np.arange(4)[None])
    assert reads[model / "model.safetensors"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gptq", "embeddings": "int8"},
        {"method": "gptq", "activations": "nvfp4"},
    ],
    ids=["embeddings", "static activations"],
)
@pytest.mark.sampled(1)
def test_compare_scores_what_quantize_writes(options, model, text, tmp_path):
    # `compare` scores the text's first windows, and calibrates on those that follow.
    rest, out = tmp_path / "rest.txt", tmp_path / "out"
    text.write_text(text.read_text()[: 4 * 16])
    rest.write_text(text.read_text()[2 * 16 :])
    written = nf.quantize_checkpoint(model, out, "int4", text=rest, score=False, **SHORT, **options)
    rows = nf.compare(model, "int4", beside=[out], text=text, **SHORT, **options)
    assert rows[0].block == written.schemes[0]["block"] == (128 if "embeddings" in options else 32)
    assert rows[0].kl == pytest.approx(rows.others[0].kl, rel=1e-3)


def test_compare_keeps_a_chosen_block_that_a_folder_would_refuse(model, tmp_path):
    with pytest.raises(ValueError, match="128 does not divide"):
        nf.quantize_checkpoint(model, tmp_path / "out", "int4", block=128, method="rtn")
    (model / "config.json").write_text('{"model_type": "other"}')  # so that nothing is run
    assert [nf.compare(model, "int4", block=each)[0].block for each in (128, None)] == [128, 32]


def test_compare_gives_the_same_scores_when_it_streams(model, text, monkeypatch):
    options = {"method": "gptq", "text": text, **SHORT}
    (held,) = nf.compare(model, "int4", **options)
    monkeypatch.setattr(streaming, "device_memory", lambda: 1)
    monkeypatch.setattr(streaming, "return_freed_memory", int)  # it would slow the other tests
    (streamed,) = nf.compare(model, "int4", **options)
    assert streamed.kl == pytest.approx(held.kl, rel=1e-3)
    assert streamed.model_bytes == held.model_bytes and streamed.decode_tokens_per_second is None
