"""`nfmt plan`."""

import dataclasses
from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.output import JsonFile, count, protect, say, write_json


def plan(
    model: Annotated[
        str, typer.Argument(help="A hub name or folder (only its config is read), or a size: 70B.")
    ],
    gpu: Annotated[
        str, typer.Option(metavar="NAME", help="Such as T4, A100, H100, B200.")
    ] = "H100",
    batch: Annotated[int, count("Sequences served together.", 2**24)] = 1,
    context: Annotated[int, count("Tokens in each.", 2**30)] = 4096,
    gpus: Annotated[int, count("GPUs available.", 2**24)] = 1,
    kv: Annotated[str, typer.Option(metavar="NAME", help="The KV cache's scheme.")] = "bf16",
    outliers: Annotated[bool, typer.Option("--outliers", help="Activations have them.")] = False,
    exact: Annotated[bool, typer.Option("--exact", help="The answers must not change.")] = False,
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
