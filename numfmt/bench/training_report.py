"""A small model trained in bf16 and under each recipe."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from numfmt.bench import recipe_text, shocks, training_step
from numfmt.bench import training as bench
from numfmt.bench.comparisons import has
from numfmt.checkpoints.containers.folder import Source
from numfmt.defaults import TRAINING_RANGES, check_ranges
from numfmt.llm.memory import device_memory
from numfmt.pipeline.options import corpus_of
from numfmt.reporting import Parts, Progress, Report, Table, number, stages
from numfmt.training import Recipe


class Training(Report):
    def _parts(self) -> Parts:
        yield from _runs(self)
        yield from _blocks(self.blocks)
        yield from _shocks(self.shocks, shocks.HARM)


def time_training(
    recipes: Sequence[str | Recipe] | None = None,
    *,
    text: Source | None = None,
    field: str | None = None,
    steps: int = 500,
    seeds: int = 3,
    width: int = 128,
    layers: int = 2,
    batch: int = 16,
    length: int = 64,
    block_widths: Sequence[int] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Train a small Llama under each recipe, and time a step of one wide MLP block.

    This is what `nfmt bench train` does. float32, bf16, Flax's FP8 and, if it is installed, qwix's
    INT8 run beside the recipes.

    Args:
      recipes: recipes, short names such as `"nvfp4"`, or calls as text; by default the named ones.
      text: a file to train on; by default seeded synthetic words.
      field: the field that holds the text, in a file of records.
      steps: the steps in each run.
      seeds: the runs of each recipe.
      width: the Llama's width.
      layers: its number of blocks.
      batch: the windows in a step.
      length: the bytes in a window.
      block_widths: the widths at which the MLP block is timed; by default 8 times `width`.
      progress: what is told of each stage.

    Returns:
      `rows`, with each recipe's losses and step time; `blocks`, with the block's step times at
      each width; and `shocks`.

    Raises:
      ValueError: if a recipe is unknown, or the sizes cannot fit.
    """
    sizes = {"width": width, "layers": layers, "batch": batch, "length": length}
    check_ranges(TRAINING_RANGES, steps=steps, seeds=seeds, **sizes)
    stage = stages(progress)
    chosen = dict(map(_named, recipes or recipe_text.NAMED))
    if width % 32:
        raise ValueError(f"--width must be a multiple of 32, not {width}")
    setup = bench.Setup(steps, width, layers, batch, length)
    setup.check_fits(device_memory())
    block_widths = block_widths or [8 * width]
    for each in block_widths:
        training_step.check_fits(each, device_memory())
    data = bench.corpus(corpus_of(text, field, None))
    peers = [bench.FLAX, bench.QWIX] if has("qwix") else [bench.FLAX]
    names = bench.BASELINE, bench.FLOAT32, *chosen, *peers
    trainers = [bench.Trainer(name, setup, data, chosen.get(name)) for name in names]
    runs = [
        [
            each.run(seed, stage(f"Training {each.name}, seed {seed}", steps))
            for seed in range(seeds)
        ]
        for each in trainers
    ]

    advance = stage("Timing", 1 + len(block_widths))
    rounds = min(steps, 15)
    times = bench.step_times(trainers, rounds)
    advance()
    blocks = []
    for each in block_widths:
        blocks.append({"width": each, "step_ms": training_step.block_times(chosen, each, rounds)})
        advance()
    result: dict[str, Any] = dataclasses.asdict(setup) | {
        "text": "seeded synthetic words" if text is None else str(text),
        "device": jax.devices()[0].device_kind,
        "bf16_losses_by_seed": [run.held_out_loss for run in runs[0]],
        "rows": [_row(each, runs[0]) | times[each[0].name] for each in runs],
        "blocks": blocks,
        "shocks": shocks.harm_table(),
    }
    return Training(result)


def _named(given: str | Recipe) -> tuple[str, Recipe]:
    if isinstance(given, Recipe):
        return repr(given), given
    return given if "(" in given else given.lower(), recipe_text.parsed(given)


def _row(runs: list[bench.Run], baseline: list[bench.Run]) -> dict[str, Any]:
    """Describe one variant. Its curves are those of the first seed."""
    losses = np.array([run.held_out_loss for run in runs])
    gaps = losses / [run.held_out_loss for run in baseline] - 1
    return dataclasses.asdict(runs[0]) | {
        "held_out_loss": float(losses.mean()),
        "losses_by_seed": losses.tolist(),
        "spread": float(np.ptp(losses)),
        "over_bf16": float(gaps.mean()),
        "over_bf16_by_seed": gaps.tolist(),
        "lifts_at": bench.lifts_at(runs[0].losses, baseline[0].losses),
    }


def _runs(result: dict[str, Any]) -> Parts:
    yield "Text: {text}; {steps} steps of {batch} x {length} bytes on {device}".format(**result)
    yield Table(
        ["Recipe", "Held-out loss", "Spread", "Over bf16", "Step ms", "In matmuls", "Curve"],
        (
            [
                row["name"],
                number(row["held_out_loss"], ".4f"),
                number(row["spread"], ".4f"),
                number(row["over_bf16"], "+.2%"),
                number(row["step_ms"], ".1f"),
                number(row["matmul_share"], ".0%"),
                "level" if row["lifts_at"] is None else f"LIFTS from step {row['lifts_at']}",
            ]
            for row in result["rows"]
        ),
    )
    seeds = len(result["bf16_losses_by_seed"])
    yield f"Losses are means over {seeds} seed{'s' * (seeds > 1)}, and the spread is their range."


def _blocks(blocks: list[dict[str, Any]]) -> Parts:
    def cell(times: dict[str, float], name: str) -> str:
        return f"{times[name]:.1f} ({times[bench.FLOAT32] / times[name]:.2f}x)"

    yield ""
    yield (
        f"Milliseconds for a step of a gated MLP block on {training_step.TOKENS:,} tokens "
        "(and its speed over float32's):"
    )
    yield Table(
        ["Recipe", *(f"Width {each['width']}" for each in blocks)],
        (
            [name, *(cell(each["step_ms"], name) for each in blocks)]
            for name in blocks[0]["step_ms"]
        ),
    )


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
