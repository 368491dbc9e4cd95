"""`make gpu`: smoke checks, tests, tuning and benchmarks, in one JSON report.

Run it in a checkout. A second run goes on where the first stopped, and then retries what failed.
"""

import argparse
import datetime
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numfmt.autotune import tuning
from numfmt.bench import children, gpu_stages
from numfmt.bench.gpu_stages import STAGES
from numfmt.ops.gpu import cards, tuning_record

Report = dict[str, Any]


def opened(path: Path, rehearse: bool) -> Report:
    """The report so far, unless it is of other code or another GPU."""
    new: Report = tuning_record.identity()
    new["rehearsal"] = rehearse and "run on the CPU interpreter; no time here is a GPU result"
    old = json.loads(path.read_bytes()) if path.exists() else {}
    if old and any(old.get(key) != value for key, value in new.items()):
        path.replace(path.with_suffix(".previous.json"))
        old = {}
    return old | new | {"date": str(datetime.date.today())}


def run_stage(name: str, report: Report, save: Callable[[], None]) -> bool:
    """True if every case has now passed."""
    stage, rehearse, start = STAGES[name], bool(report["rehearsal"]), time.monotonic()
    part = report.setdefault(name, {"results": {}})
    results = part["results"]
    try:
        cases = list(stage.cases(rehearse))
        part.pop("failure", None)
    except Exception as error:  # the other stages still get their turn
        cases, part["failure"] = [], f"{type(error).__name__}: {error}"
        print(f"{name}: {part['failure']}", flush=True)
    failed = [case for case in cases if results.get(case, {}).get("failures")]
    part["left"] = [case for case in cases if case not in results]
    save()
    commands = {case: gpu_stages.command(name, case, rehearse) for case in part["left"] + failed}
    limits = stage.limits._replace(total=stage.limits.total - (time.monotonic() - start))
    for case, result in children.results(commands, limits):
        results[case] = result
        part["left"] = [each for each in part["left"] if each != case]
        save()
        print(
            f"{name} {case}, {result['seconds']} s:",
            *result["failures"] or [_passed(result)],
            flush=True,
        )
    if part["left"]:
        print(f"{name}: {len(part['left'])} cases are left; run it again to go on", flush=True)
    return bool(cases) and not part["left"] and not any(results[c]["failures"] for c in cases)


def _passed(result: dict[str, Any]) -> str:
    words = ["ok"]
    if "error" in result:
        words.append(f"off by {result['error']:.1e}")
    if (share := result.get("as_predicted")) is not None:
        words.append(
            "every bit as predicted" if share == 1 else f"{1 - share:.2%} not as predicted"
        )
    return ", ".join(words)


def keep_record(report: Report, folder: Path) -> None:
    """What has been tuned so far: for the later stages, and beside the report to be shipped."""
    tuned = report.get("tuning", {}).get("results", {}).values()
    cases = [case for result in tuned for case in result.get("cases", [])]
    if cases and not report["rehearsal"]:
        tuning.saved(cases, [])
        saved = tuning_record.cache_path()
        (folder / saved.name).write_bytes(saved.read_bytes())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU interpreter")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.exit(2, f"make gpu: {unknown[0]} is no stage; use {', '.join(STAGES)}\n")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the GPU
    os.environ.setdefault("NUMFMT_CACHE", str(Path(".cache").absolute()))
    if options.rehearse:
        os.environ.setdefault("PJRT_NPROC", "8")  # the interpreter can hang with too few threads
    obstacle = (
        tuning_record.why_no_interpreter() if options.rehearse else tuning_record.why_no_kernels()
    )
    if not obstacle and not cards.can_be_shared(cards.in_use()):
        obstacle = "each case needs a process of its own, and this GPU admits no second one"
    if obstacle:
        parser.exit(2, f"make gpu: {obstacle}\n")
    path, report = options.report, opened(options.report, options.rehearse)
    path.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
        keep_record(report, path.parent)

    passed = [run_stage(name, report, save) for name in options.stages or STAGES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
