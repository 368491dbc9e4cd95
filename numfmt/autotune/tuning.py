"""Tune every kernel on the GPU at hand, and time the result against its peers."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from numfmt.autotune import lossless, sweeps, training, weight_only
from numfmt.ops import tuning_record
from numfmt.ops.backends.pallas import why_not_on
from numfmt.reporting import Parts, Progress, Report, Stage, Table, number, stages
from pallas_kernels import architectures

# Each has workloads ON_GPU and REHEARSAL, and sweeps `for_tuning` and `against_peers`.
FAMILIES = weight_only, training, lossless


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
    if obstacle := tuning_record.why_no_kernels():
        raise ValueError(f"there is nothing to tune: {obstacle}")
    if obstacle := tuning_record.why_not_writable():
        raise ValueError(obstacle)
    stage, cases, failures = stages(progress), [], []
    for kernel in kernels():
        try:
            cases += tuned(kernel, stage)
        except Exception as error:  # the other kernels still get their turn
            failures.append(f"{kernel}: {type(error).__name__}: {error}"[:500])
    record = tuning_record.identity() | {"cases": cases, "failures": failures}
    tuning_record.save(record)
    return Tuning(record)


def kernels(rehearse: bool = False) -> dict[str, tuple[Any, sweeps.Workload]]:
    """Those that this GPU runs, each with its family. A rehearsal has the interpreter's few."""
    workloads = ((each, each.REHEARSAL if rehearse else each.ON_GPU) for each in FAMILIES)
    return {
        kind: (family, dataclasses.replace(workload, kinds=(kind,)))
        for family, workload in workloads
        for kind in workload.kinds
        if not why_not_on(architectures.target(rehearse), kind)
    }


def tuned(kernel: str, stage: Stage, rehearse: bool = False) -> list[dict[str, Any]]:
    """The kernel's cases for the record."""
    return _cases(kernel, "for_tuning", sweeps.verdict, stage, rehearse)


def against_peers(kernel: str, stage: Stage, rehearse: bool = False) -> list[dict[str, Any]]:
    return _cases(kernel, "against_peers", sweeps.speedups, stage, rehearse)


def _cases(kernel: str, purpose: str, judge: Any, stage: Stage, rehearse: bool) -> list[Any]:
    family, workload = kernels(rehearse)[kernel]
    with tempfile.TemporaryDirectory() as folder:
        held = getattr(family, purpose)(workload, Path(folder))
        advance = stage(f"Tuning {kernel}", sweeps.trial_count(held))
        return sweeps.run(held, judge, 1 if rehearse else 3, advance)
