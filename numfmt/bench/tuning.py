"""Tune every kernel on the GPU at hand, and write the admission record."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from numfmt.bench import weight_only
from numfmt.ops import admission

Stage = Callable[[str, int], Callable[..., None]]


def tune(stage: Stage, rehearse: bool = False) -> admission.Record:
    """A rehearsal uses the interpreter and tiny shapes, and its record is not saved."""
    obstacle = admission.why_no_interpreter() if rehearse else admission.why_no_kernels()
    if obstacle:
        raise ValueError(f"there is nothing to tune: {obstacle}")
    plan = weight_only.REHEARSAL if rehearse else weight_only.ON_GPU
    with tempfile.TemporaryDirectory() as folder:
        cases = weight_only.tune(plan, Path(folder), stage("Tuning", weight_only.trial_count(plan)))
    record = admission.identity() | {"cases": cases}
    if not rehearse:
        admission.save(record)
    return record
