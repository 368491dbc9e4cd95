"""`nfmt bench serve`."""

from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    RUNNING,
    SCHEMES,
    WORKLOAD,
    Activations,
    Embeddings,
    KvScheme,
    listed,
    ranged,
)
from numfmt.cli.output import JsonFile, protect, show
from numfmt.cli.progress import progress
from numfmt.defaults import (
    MODEL,
    SERVED_SCHEMES,
)


def serve(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A hub name or folder; or tiny, 1B, 3B, 8B or 70B for random weights.",
        ),
    ] = MODEL,
    scheme: Annotated[
        list[str] | None,
        listed(f"One or several. Default: {', '.join(SERVED_SCHEMES)}.", "SCHEME", SCHEMES),
    ] = None,
    activations: Activations = None,
    embeddings: Embeddings = None,
    batch: Annotated[
        list[str] | None, listed("One or several. Default: 1 and 8.", "SIZE", WORKLOAD)
    ] = None,
    prompt: Annotated[int, ranged("prompt", "Tokens to prefill.", "COUNT", WORKLOAD)] = 128,
    tokens: Annotated[int, ranged("tokens", "Tokens to decode.", "COUNT", WORKLOAD)] = 32,
    rounds: Annotated[
        int, ranged("rounds", "Timed turns that each variant gets.", "COUNT", WORKLOAD)
    ] = 5,
    kv: KvScheme = None,
    memory: Annotated[
        float | None,
        ranged("memory", "The memory to fit in. Default: the device's.", "GB", RUNNING),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time prefill and decode in bf16 and in each scheme, and say what each buys here.

    A quantized checkpoint is timed as it is stored, against its own weights in bf16.

    Example: nfmt bench serve 1B --scheme nvfp4 --batch 1,16
    """
    protect([json_file], model)
    for size in batch or ():
        if not size.isdecimal():
            raise ValueError(f"--batch takes whole numbers, not {size}")
    with progress() as report:
        result = nf.bench.time_serving(
            model,
            scheme,
            batches=[*map(int, batch or (1, 8))],
            prompt=prompt,
            tokens=tokens,
            rounds=rounds,
            activations=activations,
            embeddings=embeddings,
            kv=kv,
            memory=memory,
            progress=report,
        )
    show(result, json_file)
