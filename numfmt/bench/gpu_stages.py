"""The stages of `make gpu`. Run as a module, this does one case of one stage."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from numfmt.autotune import table, tuning
from numfmt.autotune.predictions import product_on
from numfmt.autotune.trials import children_at_once
from numfmt.bench import gpu_peers
from numfmt.bench.children import Limits, Result
from numfmt.ops.gpu import checks
from numfmt.reporting import stages
from pallas_kernels import architectures

_REHEARSED_TEST = "tests/pallas_kernels/test_fp8.py::test_cast_of_every_bf16_pattern"


class Stage(NamedTuple):
    """Both functions also take whether this is a rehearsal."""

    cases: Callable[[bool], Iterable[str]]
    run: Callable[[str, bool], Result]
    limits: Limits


def _smoke_cases(rehearse: bool) -> list[str]:
    names = [*table.checked(architectures.target(rehearse))]
    return names[:1] if rehearse else names


def _smoke(name: str, rehearse: bool) -> Result:
    """Run a first-use check. The interpreter sums as no card does, so it matches fewer bits."""
    architecture = architectures.target(rehearse)
    found = checks.check(table.checked(architecture)[name], rehearse, product_on(architecture))
    return {"failures": [], **found._asdict()}


def test_cases(rehearse: bool) -> list[str]:
    """Only files that have GPU tests are imported. One that cannot be is a case, which fails."""
    files = sorted(
        str(path)
        for path in Path("tests").rglob("test_*.py")
        if re.search(rb"mark\.gpu|EVERYWHERE", path.read_bytes())
    )
    chosen = [_REHEARSED_TEST, "-m", "kernel"] if rehearse else [*files, "-m", "gpu"]
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *chosen]
    listed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    found = re.findall(r"^(tests/\S+::.*)|^ERROR (tests/\S+)", listed.stdout, re.MULTILINE)
    if not found:
        raise ValueError(f"pytest lists no tests: {(listed.stdout + listed.stderr)[-2000:]}")
    return [test or file for test, file in found]


def _test(name: str, rehearse: bool) -> Result:
    import pytest

    failures: list[str] = []

    class Listener:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if not report.passed:  # a skipped test has shown nothing
                failures.append(f"{report.outcome}: {report.longreprtext[-500:]}")

    status = int(
        pytest.main(
            [name, "-m", "kernel" if rehearse else "gpu", "-q", "-p", "no:cacheprovider"],
            plugins=[Listener()],
        )
    )
    return {"failures": failures or [f"pytest ended with status {status}"] * bool(status)}


def _tuning_cases(rehearse: bool) -> list[str]:
    names = [*table.tuned(architectures.target(rehearse))]
    return ["mxfp4", "fixed", "fp8_product", names[-1]] if rehearse else names


def _tuning(name: str, rehearse: bool) -> Result:
    kernel = table.tuned(architectures.target(rehearse))[name]
    return _with_failures(tuning.tuned(kernel, stages(None), rehearse))


def _benchmark(name: str, rehearse: bool) -> Result:
    return _with_failures(gpu_peers.timed(name, rehearse))


def _with_failures(cases: list[dict[str, Any]]) -> Result:
    return {"cases": cases, "failures": sorted({f for case in cases for f in case["failures"]})}


def _serving(model: str, rehearse: bool) -> Result:
    from numfmt.bench.serving_report import time_serving

    brief: Any = {"prompt": 8, "tokens": 2, "rounds": 1} if rehearse else {}
    return dict(time_serving(model, schemes=["nvfp4"], batches=[1], **brief), failures=[])


# Timed cases have the GPU to themselves.
STAGES = {
    "smoke": Stage(_smoke_cases, _smoke, Limits(60, 80, children_at_once())),
    "tests": Stage(test_cases, _test, Limits(150, 420, children_at_once())),
    "tuning": Stage(_tuning_cases, _tuning, Limits(400, 460, 1)),
    "benchmarks": Stage(gpu_peers.cases, _benchmark, Limits(300, 460, 1)),
    "serving": Stage(
        lambda rehearse: ["tiny" if rehearse else "1B"], _serving, Limits(400, 460, 1)
    ),
}


def command(stage: str, case: str, rehearse: bool) -> list[str]:
    return [sys.executable, "-m", __name__, stage, case, "rehearsal" if rehearse else "gpu"]


if __name__ == "__main__":
    stage, case, where, path = sys.argv[1:]
    result = STAGES[stage].run(case, where == "rehearsal")
    Path(path).write_text(json.dumps(result), encoding="utf-8")
