"""Tune every kernel on the GPU at hand."""

import contextlib
import functools
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from numfmt.autotune import sweeps, table
from numfmt.autotune.sweeps import PROOF, Sweep
from numfmt.autotune.trials import Trial, save_problem
from numfmt.ops.gpu import tuning_record
from numfmt.ops.gpu.kernel import Kernel, Workload
from numfmt.reporting import Parts, Progress, Report, Stage, Table, number, stages
from pallas_kernels import architectures

REHEARSAL = Workload(256, 128, rows=(8,), calls=1)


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
    cases, failures = [], []
    for name, kernel in table.tuned(architectures.target()).items():
        try:
            cases += tuned(kernel, stages(progress))
        except Exception as error:  # the other kernels still get their turn
            failures.append(f"{name}: {type(error).__name__}: {error}"[:500])
    return Tuning(saved(cases, failures))


def saved(cases: list[dict[str, Any]], failures: list[str]) -> tuning_record.Record:
    """Save the cases that reached a verdict, in place of those for the same kernel and shape."""

    def place(case: dict[str, Any]) -> tuple:
        return case["kernel"], case["rows"], case["inputs"], case["outputs"]

    earlier = []
    with contextlib.suppress(ValueError):  # A damaged record is replaced.
        earlier = (tuning_record.load() or {}).get("cases", [])
    judged = [case for case in cases if not case.get("lacked_memory")]
    unjudged = [
        "{kernel} at {rows} rows of {inputs}x{outputs} ran out of memory, so has no verdict".format(
            **case
        )
        for case in cases
        if case.get("lacked_memory")
    ]
    by_place = {place(case): case for case in (*earlier, *judged)}
    record = tuning_record.identity() | {
        "cases": [*by_place.values()],
        "failures": failures + unjudged,
    }
    tuning_record.save(record)
    return record


def tuned(kernel: Kernel, stage: Stage, rehearse: bool = False) -> list[dict[str, Any]]:
    """Return the kernel's cases for the record. A rehearsal has one, on the interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        true = save_problem(Path(folder, "proof"), [np.float32(1)], np.float32(1), [np.float32(1)])
        proof = kernel.proof(rehearse)
        shared = {PROOF: Trial(functools.partial(_proved, proof), true, 0, 1)} if proof else {}
        held = [
            _sweep(kernel, workload, shared, Path(folder, str(index)), rehearse)
            for index, workload in enumerate([REHEARSAL] if rehearse else kernel.workloads)
        ]
        advance = stage(f"Tuning {kernel.name}", sweeps.trial_count(held))
        return sweeps.run(held, sweeps.verdict, 1 if rehearse else 3, advance)


def fresh_problem(kernel: Kernel, workload: Workload) -> tuple[list[Any], Any, list[Any]]:
    """Draw an `x` for each count of rows and one `w`, and compute the right results."""
    shape = workload.inputs, workload.outputs
    key = jax.random.key(secrets.randbits(31))
    w = kernel.operands((1, *shape), key)[1]
    xs = [kernel.operands((rows, workload.inputs, 1), key)[0] for rows in workload.rows]
    return xs, w, [kernel.reference(x, w) for x in xs]


def _sweep(
    kernel: Kernel, workload: Workload, shared: dict[Any, Trial], folder: Path, interpret: bool
) -> Sweep:
    folder.mkdir()
    xs, w, expected = fresh_problem(kernel, workload)
    shape = workload.inputs, workload.outputs
    configs = kernel.candidates((min(workload.rows), *shape), architectures.target(interpret))
    # Most settings share a layout, and a weight is too large to write once for each.
    problems: dict[Any, Path] = {}
    trials = dict(shared)
    for config in None, *configs:
        lay_out = jax.jit(functools.partial(kernel.laid_out, config=config))
        layout = jax.tree.structure(lay_out.eval_shape(w))
        if layout not in problems:
            problems[layout] = save_problem(folder / str(len(problems)), xs, lay_out(w), expected)
        trials[config] = Trial(
            functools.partial(kernel.run, config=config, interpret=interpret),
            problems[layout],
            kernel.tolerance,
            workload.calls if config else min(workload.calls, 2),
            config and kernel.twin(config, interpret),
        )
    return Sweep(kernel.name, shape, workload.rows, trials)


def _proved(proof: Callable[[], jax.Array], *_: Any) -> jax.Array:
    return proof()
