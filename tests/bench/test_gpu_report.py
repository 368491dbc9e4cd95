import json
import subprocess
import sys

import pytest

from numfmt.bench.gpu_report import summary, write_report


@pytest.mark.kernel
@pytest.mark.slow
@pytest.mark.thorough
def test_rehearsal_runs_every_part(tmp_path, pytestconfig, monkeypatch, private_cache):
    monkeypatch.delenv("PJRT_NPROC")
    monkeypatch.setenv("NPROC", "1")  # as on one core, where XLA's own pool is too small
    path = tmp_path / "report.json"
    command = [sys.executable, "-m", "numfmt.bench.gpu_report", "--rehearse", path]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    report = json.loads(path.read_text())
    assert "no time here is a GPU result" in report["rehearsal"]
    assert report["tests"]["passed"] > 0 == report["tests"]["skipped"]
    assert all(case["config"] and case["xla_us"] for case in report["tuning"]["cases"])
    assert all(case["speedup"]["cuBLAS bf16"] is not None for case in report["benchmarks"]["cases"])
    assert report["serving"]["verdicts"]
    assert not [*private_cache.glob("*.json")]


def test_one_failure_does_not_stop_the_rest(tmp_path):
    parts = {"first": lambda _: 1 / 0, "second": lambda _: {"answer": 42}}
    assert not write_report(tmp_path / "report.json", parts, rehearse=False)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["first"]["failures"] == ["ZeroDivisionError: division by zero"]
    assert report["second"]["answer"] == 42


def test_a_skipped_test_is_a_failure(tmp_path):
    (tmp_path / "log.xml").write_text(
        '<r><testcase classname="a" name="b"><skipped message="needs a GPU"/></testcase>'
        '<testcase classname="a" name="c"/></r>'
    )
    assert summary(tmp_path / "log.xml", 0) == {
        "passed": 1,
        "skipped": 1,
        "failures": ["a.b: needs a GPU"],
    }
