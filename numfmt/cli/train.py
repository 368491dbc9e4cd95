"""`nfmt bench train`."""

import dataclasses
import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

from numfmt.cli.options import (
    MOST_BATCH,
    MOST_TOKENS,
    Field,
    corpus_of,
    listed,
)
from numfmt.cli.output import (
    JsonFile,
    count,
    number,
    print_table,
    protect,
    say,
    write_json,
)
from numfmt.cli.plot import PlotFile, plot_training
from numfmt.cli.progress import progress


def train(
    recipe: Annotated[
        list[str] | None,
        listed("One or several. Default: delayed, current, row, block, mxfp8, nvfp4."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="As for nfmt eval; else synthetic data.")
    ] = None,
    field: Field = None,
    steps: Annotated[int, count("Steps in each run.", 10**7)] = 500,
    seeds: Annotated[int, count("bf16 runs, which show the spread between seeds.", 1000)] = 3,
    width: Annotated[int, count("The model's width; a multiple of 32.", 2**16, 32)] = 128,
    layers: Annotated[int, count("Decoder blocks.", 2**10)] = 2,
    batch: Annotated[int, count("Windows in a step.", MOST_BATCH)] = 16,
    length: Annotated[int, count("Bytes in a window.", MOST_TOKENS)] = 64,
    json_file: JsonFile = None,
    plot: PlotFile = None,
) -> None:
    """Train a small byte-level Llama in bf16 and under each recipe, and compare.

    Example: nfmt bench train --text book.txt --recipe delayed --plot loss.png
    """
    import jax

    from numfmt.bench import hardware, shocks
    from numfmt.bench import training as bench

    names = list(dict.fromkeys(name.lower() for name in recipe or bench.RECIPES))
    if unknown := [name for name in names if name not in bench.RECIPES]:
        raise ValueError(f"unknown recipe {unknown[0]!r}; use one of {', '.join(bench.RECIPES)}")
    if width % 32:
        raise ValueError(f"--width must be a multiple of 32, not {width}")
    protect([json_file, plot], text)
    setup = bench.Setup(steps, width, layers, batch, length)
    setup.check_fits(hardware.memory_bytes())
    data = bench.corpus(corpus_of(text, field, None))
    trainers = [bench.Trainer(name, setup, data) for name in (bench.BASELINE, *names, bench.FLAX)]
    with progress() as stage:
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
    _print_runs(result)
    _print_shocks(result["shocks"], shocks.HARM)
    write_json(json_file, result)
    if plot is not None:
        plot_training(plot, result)


def _print_runs(result: dict[str, Any]) -> None:
    say("Text: {text}; {steps} steps of {batch} x {length} bytes on {device}".format(**result))
    print_table(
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
        say(f"bf16 over {len(losses)} seeds: {low:.4f} to {high:.4f} ({high / low - 1:.2%})")


def _print_shocks(rows: list[dict[str, Any]], harm: float) -> None:
    say(
        "",
        f"Of {rows[0]['steps']} steps after a synthetic gradient changes size, those whose E5M2 "
        f"cast is off by over {harm:.0%} (and the worst error):",
    )
    print_table(
        ["Shock", *dict.fromkeys(row["scaling"] for row in rows)],
        (
            [shock, *("{harmed_steps} ({worst_error:.0%})".format(**row) for row in group)]
            for shock, group in itertools.groupby(rows, lambda row: row["shock"])
        ),
    )
