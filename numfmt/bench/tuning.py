"""Tune every kernel on the GPU at hand, and time the result against its peers."""

import tempfile
from pathlib import Path
from typing import Any

from numfmt.bench import contests, fp8, lossless, weight_only
from numfmt.llm.quantizing import Stage
from numfmt.ops import admission

# Each has workloads ON_GPU and REHEARSAL, and contests `for_admission` and `against_peers`.
FAMILIES = weight_only, fp8, lossless


def tune(stage: Stage, rehearse: bool = False) -> admission.Record:
    """A rehearsal uses the interpreter and tiny shapes, and its record is not saved."""
    obstacle = admission.why_no_interpreter() if rehearse else admission.why_no_kernels()
    if obstacle:
        raise ValueError(f"there is nothing to tune: {obstacle}")
    if not rehearse and (obstacle := admission.why_not_writable()):
        raise ValueError(obstacle)
    record = admission.identity() | _hold_all("for_admission", contests.verdict, stage, rehearse)
    if not rehearse:
        admission.save(record)
    return record


def benchmark(stage: Stage, rehearse: bool = False) -> dict[str, Any]:
    return _hold_all("against_peers", contests.speedups, stage, rehearse)


def _hold_all(purpose: str, judge: Any, stage: Stage, rehearse: bool) -> dict[str, Any]:
    cases, failures = [], []
    for family in FAMILIES:
        name = family.__name__.rpartition(".")[2]
        workload = family.REHEARSAL if rehearse else family.ON_GPU
        with tempfile.TemporaryDirectory() as folder:
            try:
                held = getattr(family, purpose)(workload, Path(folder))
            except Exception as error:  # the other families still get their turn
                failures.append(f"{name}: {type(error).__name__}: {error}"[:500])
                continue
            advance = stage(f"Timing {name}", contests.trial_count(held))
            cases += contests.hold(held, judge, 1 if rehearse else 3, advance)
    return {"cases": cases, "failures": failures}
