"""Tune every kernel on the GPU at hand, and time the result against its peers."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from numfmt.autotune import fp8, lossless, sweeps, weight_only
from numfmt.ops import tuning_record
from numfmt.reporting import Parts, Progress, Report, Stage, Table, number, stages

# Each has workloads ON_GPU and REHEARSAL, and sweeps `for_tuning` and `against_peers`.
FAMILIES = weight_only, fp8, lossless


class Tuning(Report):
    def _parts(self) -> Parts:
        yield Table(
            ["Kernel", "Weight", "Rows", "Kernel µs", "XLA µs", "Enabled"],
            (
                [
                    case["kernel"],
                    "{inputs}x{outputs}".format(**case),
                    str(case["rows"]),
                    number(case["kernel_us"], ".1f"),
                    number(case["xla_us"], ".1f"),
                    "yes" if case["enabled"] else "no",
                ]
                for case in self.cases
            ),
        )
        for failure in sorted({f for part in [self, *self.cases] for f in part["failures"]}):
            yield f"Failed: {failure}"
        yield f"Saved for {self.device} in {tuning_record.cache_path()}"


def tune(*, progress: Progress | None = None) -> Report:
    """Check and time each kernel setting on this GPU, and enable those that beat XLA.

    Returns:
      The record that was saved. Its `cases` have one entry for each kernel and shape.

    Raises:
      ValueError: if no kernel runs here, or the cache folder cannot be written.
    """
    record = recorded(stages(progress))
    cases = [case | {"admitted": case["enabled"]} for case in record["cases"]]  # 0.2.0's key
    return Tuning(record, cases=cases)


def tune_if_needed(dtype: str, stage: Stage) -> None:
    """Tune on a GPU that has no record, if a model in `dtype` could use a kernel."""
    if dtype != "bfloat16" or tuning_record.why_no_kernels() or tuning_record.load() is not None:
        return
    if obstacle := tuning_record.why_not_writable():
        warnings.warn(f"this GPU stays untuned: {obstacle}", stacklevel=2)
    else:
        recorded(stage)


def recorded(stage: Stage, rehearse: bool = False) -> tuning_record.Record:
    """A rehearsal uses the interpreter and tiny shapes, and its record is not saved."""
    obstacle = tuning_record.why_no_interpreter() if rehearse else tuning_record.why_no_kernels()
    if obstacle:
        raise ValueError(f"there is nothing to tune: {obstacle}")
    if not rehearse and (obstacle := tuning_record.why_not_writable()):
        raise ValueError(obstacle)
    record = tuning_record.identity() | _run_all("for_tuning", sweeps.verdict, stage, rehearse)
    if not rehearse:
        tuning_record.save(record)
    return record


def benchmark(stage: Stage, rehearse: bool = False) -> dict[str, Any]:
    return _run_all("against_peers", sweeps.speedups, stage, rehearse)


def _run_all(purpose: str, judge: Any, stage: Stage, rehearse: bool) -> dict[str, Any]:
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
            advance = stage(f"Tuning {name}", sweeps.trial_count(held))
            cases += sweeps.run(held, judge, 1 if rehearse else 3, advance)
    return {"cases": cases, "failures": failures}
