import json
import os
import subprocess
import sys
import time

import pytest

from numfmt.autotune import table
from numfmt.bench import children, gpu_report, gpu_stages
from numfmt.bench.children import Limits

ANSWER = "import sys; open(sys.argv[1], 'w').write('{\"failures\": [], \"answer\": 42}')"
SCRIPTS = {
    "hangs": "import time; time.sleep(600)",
    "crashes": "import os; print('last words', flush=True); os._exit(3)",
    "works": ANSWER,
}
ABSENT = "platformdirs gguf zstandard gfloat qwix ijson zlib_ng"
# With these gone too, only JAX, Flax, pytest and what they need are left.
OTHERS = "chex filelock huggingface_hub hypothesis jinja2 matplotlib pyarrow safetensors tokenizers"


def python(script):
    return [sys.executable, "-c", script]


def test_a_hang_or_a_crash_costs_one_case():
    commands = {name: python(script) for name, script in SCRIPTS.items()}
    results = dict(children.results(commands, Limits(each=3, total=60, at_once=2)))
    assert results["hangs"]["failures"] == ["timed out"] and results["works"]["answer"] == 42
    assert results["crashes"]["failures"] == ["ended with status 3"]
    assert "last words" in results["crashes"]["output"]


def test_the_stages_limit_leaves_cases_for_later_and_no_process_behind(tmp_path):
    late = f"import time; time.sleep(2); open({str(tmp_path / 'alive')!r}, 'w')"
    parent = python(f"import subprocess; subprocess.run({python(late)!r})")
    assert not [*children.results({"slow": parent, "next": python(ANSWER)}, Limits(60, 0.5, 1))]
    time.sleep(2)
    assert not (tmp_path / "alive").exists()


def test_the_report_is_saved_after_each_case_and_a_second_run_resumes(monkeypatch, tmp_path):
    scripts, started, saved = {"crashes": SCRIPTS["crashes"], "works": ANSWER}, [], []
    stage = gpu_stages.Stage(lambda _: scripts, None, Limits(60, 60, 1))
    monkeypatch.setitem(gpu_stages.STAGES, "smoke", stage)
    monkeypatch.setattr(
        gpu_stages, "command", lambda _, case, __: started.append(case) or python(scripts[case])
    )
    path = tmp_path / "report.json"

    def run():
        report = gpu_report.opened(path, rehearse=False)

        def save():
            saved.append(list(report["smoke"]["left"]))
            path.write_text(json.dumps(report))

        return gpu_report.run_stage("smoke", report, save)

    assert not run() and saved == [["crashes", "works"], ["works"], []]
    scripts |= {"crashes": ANSWER, "new": ANSWER}
    assert run() and started == ["crashes", "works", "new", "crashes"]
    monkeypatch.setattr(gpu_report.tuning_record, "source_hash", lambda: "edited")
    assert "smoke" not in gpu_report.opened(path, rehearse=False)
    assert path.with_suffix(".previous.json").exists()


def test_every_stage_keeps_its_time_limit():
    limits = {name: stage.limits for name, stage in gpu_stages.STAGES.items()}
    assert limits["smoke"].total < 90 and all(
        each < total < 480 for each, total, _ in limits.values()
    )


@pytest.fixture
def without(tmp_path, monkeypatch, pytestconfig):
    """Makes packages look as if they were not installed, in every child process."""
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{pytestconfig.rootpath}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.chdir(pytestconfig.rootpath)

    def hide(names):
        script = f"import sys; sys.modules.update(dict.fromkeys({names.split()}))"
        (tmp_path / "sitecustomize.py").write_text(script)
        assert subprocess.run(python("import gguf"), capture_output=True).returncode

    return hide


def rehearsed(path, *stages):
    command = [sys.executable, "-m", "numfmt.bench.gpu_report", path, "--rehearse", *stages]
    subprocess.run(command, check=True)
    return json.loads(path.read_text())


@pytest.mark.kernel
@pytest.mark.slow
def test_it_starts_with_only_jax_flax_and_pytest(without, tmp_path, monkeypatch):
    monkeypatch.delenv("NUMFMT_CACHE")
    without(ABSENT)
    every = gpu_stages.test_cases(rehearse=False)
    assert len(every) > 80 and all("::" in case for case in every)
    without(f"{ABSENT} {OTHERS} typer")
    fewer = gpu_stages.test_cases(rehearse=False)
    assert {case for case in every if case.startswith("tests/pallas_kernels")} < {*fewer}
    assert "tests/quant/test_schemes.py" in fewer
    ((name, result),) = rehearsed(tmp_path / "report.json", "smoke")["smoke"]["results"].items()
    assert name == "nvfp4" and 0 < result["error"] < 2**-8 and result["as_predicted"] > 0.99


@pytest.mark.kernel
@pytest.mark.slow
@pytest.mark.thorough
def test_rehearsal_runs_every_stage(without, tmp_path, monkeypatch, private_cache):
    without(ABSENT)
    monkeypatch.delenv("PJRT_NPROC")
    monkeypatch.setenv("NPROC", "1")  # as on one core, where XLA's own pool is too small
    report = rehearsed(tmp_path / "report.json")
    assert "no time here is a GPU result" in report["rehearsal"] and report["tests"]["results"]
    tuned, timed = (
        [case for result in report[stage]["results"].values() for case in result["cases"]]
        for stage in ("tuning", "benchmarks")
    )
    assert tuned and all(case["kernel_us"] and case["xla_us"] for case in tuned)
    assert timed and all(case["speedup"]["cuBLAS bf16"] is not None for case in timed)
    assert report["serving"]["results"]["tiny"]["verdicts"]
    assert not [*private_cache.glob("*.json")]


@pytest.mark.kernel
@pytest.mark.thorough
@pytest.mark.usefixtures("no_race")
@pytest.mark.parametrize("name", table.checked(90))
def test_every_smoke_case_passes_on_the_interpreter(name):
    result = gpu_stages.STAGES["smoke"].run(name, True)
    assert result["failures"] == [] and ("cast" in name or result["as_predicted"] > 0.9)


def test_a_skipped_test_is_a_failure(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n@pytest.mark.gpu\ndef test_it(): pytest.skip('needs a GPU')"
    )
    script = (
        "import sys; from numfmt.bench.gpu_stages import _test; print(_test(sys.argv[1], False))"
    )
    printed = subprocess.check_output([*python(script), tmp_path / "test_it.py"], text=True)
    assert "skipped: " in printed and "needs a GPU" in printed.splitlines()[-1]
