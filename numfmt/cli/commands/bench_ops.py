"""`nfmt bench ops`."""

from typing import Annotated

import numfmt as nf
from numfmt.cli.options import (
    SCHEMES,
    WORKLOAD,
    listed,
    option,
    ranged,
)
from numfmt.cli.output import JsonFile, show
from numfmt.cli.progress import progress
from numfmt.defaults import (
    TIMED_LAYOUTS,
    TIMED_SCHEMES,
)


def ops(
    scheme: Annotated[
        list[str] | None,
        listed(
            f"One or several. Default: {', '.join(TIMED_SCHEMES + TIMED_LAYOUTS)}.",
            "SCHEME",
            SCHEMES,
        ),
    ] = None,
    size: Annotated[
        int, ranged("size", "Rows and columns of the weight.", "LENGTH", WORKLOAD)
    ] = 4096,
    rounds: Annotated[int, ranged("rounds", "Turns that each form gets.", "COUNT", WORKLOAD)] = 9,
    model: Annotated[
        bool | None,
        option(
            "Time a whole model against llama.cpp. Default: if no --scheme is given.",
            None,
            WORKLOAD,
        ),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time encoding, quantizing and matmul against dense products and the peers that are installed.

    Example: nfmt bench ops --scheme nvfp4
    """
    with progress() as report:
        result = nf.bench.time_ops(scheme, size=size, rounds=rounds, model=model, progress=report)
    show(result, json_file)
