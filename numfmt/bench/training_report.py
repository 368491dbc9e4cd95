"""A small model trained in bf16 and under each recipe."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from numfmt.bench import shocks
from numfmt.bench import training as bench
from numfmt.checkpoints.containers.folder import Source
from numfmt.defaults import TRAINING_RANGES, check_ranges
from numfmt.llm.memory import device_memory
from numfmt.pipeline.options import corpus_of
from numfmt.reporting import Parts, Progress, Report, Table, number, stages


class Training(Report):
    def _parts(self) -> Parts:
        yield from _runs(self)
        yield from _shocks(self.shocks, shocks.HARM)


def time_training(
    recipes: Sequence[str] | None = None,
    *,
    text: Source | None = None,
    field: str | None = None,
    steps: int = 500,
    seeds: int = 3,
    width: int = 128,
    layers: int = 2,
    batch: int = 16,
    length: int = 64,
    progress: Progress | None = None,
) -> Report:
    """What `nfmt bench train` does.

    Returns:
      `rows`, with each recipe's losses and step time, and `shocks`.

    Raises:
      ValueError: if a recipe is unknown, or the sizes cannot fit.
    """
    sizes = {"width": width, "layers": layers, "batch": batch, "length": length}
    check_ranges(TRAINING_RANGES, steps=steps, seeds=seeds, **sizes)
    stage = stages(progress)
    names = list(dict.fromkeys(name.lower() for name in recipes or bench.RECIPES))
    if unknown := [name for name in names if name not in bench.RECIPES]:
        raise ValueError(f"unknown recipe {unknown[0]!r}; use one of {', '.join(bench.RECIPES)}")
    if width % 32:
        raise ValueError(f"--width must be a multiple of 32, not {width}")
    setup = bench.Setup(steps, width, layers, batch, length)
    setup.check_fits(device_memory())
    data = bench.corpus(corpus_of(text, field, None))
    trainers = [bench.Trainer(name, setup, data) for name in (bench.BASELINE, *names, bench.FLAX)]
    runs = [each.run(0, stage(f"Training {each.name}", steps)) for each in trainers]
    others = [trainers[0].run(s, stage(f"Seed {s}", steps)) for s in range(1, seeds)]
    advance = stage("Timing", 1)
    times = bench.step_times(trainers, rounds=min(steps, 15))
    advance()

    rows = [
        dataclasses.asdict(run)
        | times[run.name]
        | {
            "over_bf16": run.held_out_loss / runs[0].held_out_loss - 1,
            "lifts_at": bench.lifts_at(run.losses, runs[0].losses),
        }
        for run in runs
    ]
    result: dict[str, Any] = dataclasses.asdict(setup) | {
        "text": "seeded synthetic words" if text is None else str(text),
        "device": jax.devices()[0].device_kind,
        "bf16_losses_by_seed": [run.held_out_loss for run in (runs[0], *others)],
        "rows": rows,
        "shocks": shocks.harm_table(),
    }
    return Training(result)


def _runs(result: dict[str, Any]) -> Parts:
    yield "Text: {text}; {steps} steps of {batch} x {length} bytes on {device}".format(**result)
    yield Table(
        ["Recipe", "Held-out loss", "Over bf16", "Step ms", "In matmuls", "Curve"],
        (
            [
                row["name"],
                number(row["held_out_loss"], ".4f"),
                number(row["over_bf16"], "+.2%"),
                number(row["step_ms"], ".1f"),
                number(row["matmul_share"], ".0%"),
                "level" if row["lifts_at"] is None else f"LIFTS from step {row['lifts_at']}",
            ]
            for row in result["rows"]
        ),
    )
    if len(losses := result["bf16_losses_by_seed"]) > 1:
        low, high = min(losses), max(losses)
        yield f"bf16 over {len(losses)} seeds: {low:.4f} to {high:.4f} ({high / low - 1:.2%})"


def _shocks(rows: list[dict[str, Any]], harm: float) -> Parts:
    yield ""
    yield (
        f"Of {rows[0]['steps']} steps after a synthetic gradient changes size, those whose E5M2 "
        f"cast is off by over {harm:.0%} (and the worst error):"
    )
    yield Table(
        ["Shock", *dict.fromkeys(row["scaling"] for row in rows)],
        (
            [shock, *("{harmed_steps} ({worst_error:.0%})".format(**row) for row in group)]
            for shock, group in itertools.groupby(rows, lambda row: row["shock"])
        ),
    )
