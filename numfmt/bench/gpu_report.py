"""`make gpu`: the GPU tests, tuning and benchmarks, in one JSON report. Run it in a checkout."""

import argparse
import datetime
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from numfmt.autotune import tuning
from numfmt.ops import tuning_record
from numfmt.reporting import stages

_REHEARSED_TEST = "tests/pallas_kernels/test_fp8.py::test_cast_of_every_bf16_pattern"
_TEST_SECONDS = 150
_SERVING_SECONDS = 150


def run_tests(rehearse: bool) -> dict[str, Any]:
    """Workers that crash are replaced, so one kernel's fault does not stop the other tests."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "tests.xml"
        workers = min(len(os.sched_getaffinity(0)), 12)
        chosen = [_REHEARSED_TEST, "-m", "kernel"] if rehearse else ["-m", "gpu", f"-n{workers}"]
        command = [sys.executable, "-m", "pytest", "-q", *chosen]
        command += [f"--junitxml={log}", f"--timeout={_TEST_SECONDS - 30}"]
        status = subprocess.run(command, timeout=_TEST_SECONDS, check=False).returncode
        return summary(log, status)


def summary(log: Path, status: int) -> dict[str, Any]:
    """A skipped test has shown nothing, so it is a failure."""
    cases = list(ElementTree.parse(log).iter("testcase"))
    faults = "failure", "error", "skipped"
    failures = [
        f"{case.get('classname')}.{case.get('name')}: {fault.get('message')}"[:500]
        for case in cases
        for fault in case
        if fault.tag in faults
    ]
    passed = sum(not {*faults} & {e.tag for e in case} for case in cases)
    return {
        "passed": passed,
        "skipped": sum(case.find("skipped") is not None for case in cases),
        "failures": failures or ([f"pytest ended with status {status}"] if status else []),
    }


def run_tuning(rehearse: bool) -> tuning_record.Record:
    return tuning.recorded(stages(None), rehearse)


def run_benchmarks(rehearse: bool) -> dict[str, Any]:
    return tuning.benchmark(stages(None), rehearse)


def run_serving(rehearse: bool) -> dict[str, Any]:
    """In a child process, under a time limit, as the kernels run here without a guard."""
    model = ["tiny", "--prompt", "8", "--tokens", "2", "--rounds", "1"] if rehearse else ["1B"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "serve.json"
        command = [sys.executable, "-m", "numfmt", "bench", "serve", *model, "--batch", "1"]
        command += ["--scheme", "nvfp4", "--json", str(path)]
        subprocess.run(command, timeout=_SERVING_SECONDS, check=True)
        return json.loads(path.read_bytes())


def write_report(path: Path, parts: Mapping[str, Callable[[bool], Any]], rehearse: bool) -> bool:
    """Run each part, whatever became of the last. True if nothing failed."""
    report: dict[str, Any] = tuning_record.identity() | {"date": str(datetime.date.today())}
    if rehearse:
        report["rehearsal"] = "run on the CPU interpreter; no time here is a GPU result"
    path.parent.mkdir(parents=True, exist_ok=True)
    failed = False
    for name, run in parts.items():
        start = time.monotonic()
        try:
            part = run(rehearse)
        except Exception as error:
            traceback.print_exc()
            part = {"failures": [f"{type(error).__name__}: {error}"[:500]]}
        report[name] = part | {"seconds": round(time.monotonic() - start)}
        failures = {f for each in [part, *part.get("cases", [])] for f in each.get("failures", [])}
        failed |= bool(failures)
        print(f"{name}: {report[name]['seconds']} s", *sorted(failures), sep="\n  ", flush=True)
        path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="use the CPU interpreter")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the GPU
    if options.rehearse:
        os.environ.setdefault("PJRT_NPROC", "8")  # the interpreter can hang with too few threads
    obstacle = (
        tuning_record.why_no_interpreter() if options.rehearse else tuning_record.why_no_kernels()
    )
    if obstacle:
        parser.exit(2, f"make gpu: {obstacle}\n")
    parts = {
        "tests": run_tests,
        "tuning": run_tuning,
        "benchmarks": run_benchmarks,
        "serving": run_serving,
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("NUMFMT_CACHE", cache)
        return 0 if write_report(options.report, parts, options.rehearse) else 1


if __name__ == "__main__":
    sys.exit(main())
