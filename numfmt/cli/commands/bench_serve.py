"""`nfmt bench serve`."""

from typing import Annotated

import typer

import numfmt as nf
from numfmt.cli.options import (
    Embeddings,
    KvScheme,
    listed,
    real,
)
from numfmt.cli.output import JsonFile, count, protect, show
from numfmt.cli.progress import progress
from numfmt.defaults import (
    MODEL,
    MOST_BATCH,
    MOST_ROUNDS,
    MOST_TOKENS,
    SERVED_SCHEMES,
)


def serve(
    model: Annotated[
        str,
        typer.Argument(help="A hub name or folder; or tiny, 1B, 3B, 8B or 70B for random weights."),
    ] = MODEL,
    scheme: Annotated[
        list[str] | None,
        listed(f"One or several. Default: {', '.join(SERVED_SCHEMES)}."),
    ] = None,
    batch: Annotated[list[str] | None, listed("One or several. Default: 1 and 8.", "N")] = None,
    prompt: Annotated[int, count("Tokens to prefill.", MOST_TOKENS)] = 128,
    tokens: Annotated[int, count("Tokens to decode.", MOST_TOKENS)] = 32,
    rounds: Annotated[int, count("Timed turns that each variant gets.", MOST_ROUNDS)] = 5,
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Quantize activations too: fp8 or int8.")
    ] = None,
    embeddings: Embeddings = None,
    kv: KvScheme = None,
    memory: Annotated[
        float | None,
        real("What must fit. Default: the device's.", 10**6, "GB"),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time prefill and decode in bf16 and in each scheme, and say what each buys here.

    A quantized checkpoint is timed as it is stored, against its own weights in bf16.

    Example: nfmt bench serve 1B --scheme nvfp4 --batch 1,16
    """
    protect([json_file], model)
    if odd := [n for n in batch or () if not (n.isdecimal() and 1 <= int(n) <= MOST_BATCH)]:
        raise ValueError(f"--batch is from 1 to {MOST_BATCH}, not {odd[0]}")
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
