"""`nfmt plan`."""

import dataclasses
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    WORKLOAD,
    option,
    ranged,
)
from numfmt.cli.output import JsonFile, protect, say, write_json
from numfmt.defaults import (
    PLAN_RANGES,
)

_HARDWARE = "Hardware"


def plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub name or folder (only its config is read), or a size: 70B."
        ),
    ],
    gpu: Annotated[str, option("Such as T4, A100, H100, B200.", "NAME", _HARDWARE)] = "H100",
    gpus: Annotated[int, ranged("gpus", "GPUs available.", "COUNT", _HARDWARE, PLAN_RANGES)] = 1,
    batch: Annotated[
        int, ranged("batch", "Sequences served together.", "SIZE", WORKLOAD, PLAN_RANGES)
    ] = 1,
    context: Annotated[
        int, ranged("context", "Tokens in each sequence.", "TOKENS", WORKLOAD, PLAN_RANGES)
    ] = 4096,
    kv: Annotated[str, option("The KV cache's scheme.", "SCHEME", WORKLOAD)] = "bf16",
    outliers: Annotated[
        bool, option("The activations have outliers.", None, WORKLOAD, "--outliers")
    ] = False,
    exact: Annotated[
        bool, option("The answers must not change.", None, WORKLOAD, "--exact")
    ] = False,
    json_file: JsonFile = None,
) -> None:
    """Show each format's memory and speed bounds on a GPU, and recommend one.

    Example: nfmt plan 70B --gpu H100 --batch 8 --context 8192
    """
    protect([json_file], model)
    result = nf.plan(
        model, gpu, batch=batch, context=context, gpus=gpus, kv=kv, outliers=outliers, exact=exact
    )
    say(f"{model}: {result.parameters / 1e9:.3g}B parameters, {batch} x {context} tokens")
    print(result)
    write_json(json_file, dataclasses.asdict(result) | {"batch": batch, "context": context})
